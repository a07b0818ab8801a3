"""Reads a YAML file as people save it, and remembers where each value stood."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from aviary.errors import SetupError
from aviary.files import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Counted after aliases are expanded.

KeyPath = tuple[str | int, ...]

# YAML 1.2's scalars. PyYAML follows 1.1, where 1e3 is text, 010 is eight and "no" is false.
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_COMMON_MISTAKES = {"'\\t'": "a tab; indent with spaces", "'`'": "a backtick; remove the code fence"}
_PASTED_INDENT = re.compile("^[ \u00a0]+|(?<=:)\u00a0", re.MULTILINE)


class Repeat(NamedTuple):
    keys: KeyPath
    first_line: int
    line: int


@dataclass
class Document:
    """A parsed YAML file, with the line of each key, for error messages."""

    name: str
    is_secret: bool  # Messages then quote nothing from it: a secret may have been put where a key goes.
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    # The source text of unquoted scalars, which may have been parsed as numbers or booleans.
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)  # Keys given twice. `data` has the last value.
    origins: dict[KeyPath, KeyPath] = field(default_factory=dict)  # The original path of each moved value.

    def as_written(self, keys: KeyPath) -> KeyPath:
        """Return the key path at which the user wrote the value that is now at `keys`.

        They differ once another tool's config has been translated to Aviary's keys.
        """
        for length in range(len(keys), 0, -1):
            if origin := self.origins.get(keys[:length]):
                return origin + keys[length:]
        return keys

    def record_move(self, old: KeyPath, new: KeyPath) -> None:
        """Note that a value has moved, so that errors still point to where it was written."""
        self.origins[new] = self.as_written(old)
        for keys in [keys for keys in self.spellings if keys[: len(old)] == old]:
            self.spellings[new + keys[len(old) :]] = self.spellings.pop(keys)

    def refuse_repeats(self) -> None:
        """Raise SetupError if the file has a duplicate key."""
        for keys, first_line, line in self.repeats:
            key = "this key" if self.is_secret else repr(keys[-1])
            raise SetupError(f"{self.name}:{line}: {key} is already on line {first_line}; keep one")

    def place(self, keys: KeyPath) -> str:
        """Return "FILE:LINE" for `keys` or the nearest section around them, or "FILE" if it has no lines."""
        keys = self.as_written(keys)
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.name}:{self.lines[keys]}" if self.lines else self.name


def read_document(path: Path, *, is_secret: bool = False) -> Document:
    """Read a YAML file, and refuse duplicate keys. With `is_secret`, errors quote nothing from it."""
    document = parse_document(read_text(path, MAX_BYTES), str(path), is_secret=is_secret)
    document.refuse_repeats()
    return document


def parse_document(text: str, name: str, *, is_secret: bool = False) -> Document:
    """Parse YAML 1.2 text into a Document, which knows each key's line. Errors cite the file as `name`.

    Repeated keys are listed in `repeats`, and not refused. With `is_secret`, errors quote nothing from the
    text.
    """
    if len(text) > MAX_BYTES:
        raise SetupError(f"{name}: larger than the limit of {MAX_BYTES >> 20} MiB")
    text = _PASTED_INDENT.sub(lambda spaces: " " * len(spaces[0]), text)
    document = Document(name, is_secret)
    try:
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.value != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        known = (fix for sign, fix in _COMMON_MISTAKES.items() if sign in str(error.problem))
        problem = next(known, "check its quotes, brackets and indentation" if is_secret else error.problem)
        raise SetupError(f"{name}:{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SetupError(f"{name}:{line}: remove the control character U+{error.character:04X}") from None
    except RecursionError:
        raise SetupError(f"{name}: nested deeper than {MAX_DEPTH} levels") from None
    if len(roots) > 1:
        raise SetupError(
            f"{name}:{roots[1].start_mark.line + 1}: a second YAML document; give it its own file"
        )
    if not roots:
        raise SetupError(f"{name}: the file is empty")
    document.data = _convert(roots[0], (), document)
    return document


def document_of(mapping: Mapping[str, Any], name: str) -> Document:
    """Copy Python settings into a Document, to be validated as a YAML file is. Errors cite it as `name`."""
    document = Document(name, is_secret=False)
    budget = iter(range(MAX_VALUES))

    def copy(value: Any, keys: KeyPath) -> Any:
        """Deep-copy a value into plain dicts and lists, within the limits on depth and size."""
        if len(keys) > MAX_DEPTH or next(budget, None) is None:
            raise SetupError(f"{name}: more than {MAX_VALUES:,} values, or deeper than {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            return {str(key): copy(inner, (*keys, str(key))) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [copy(inner, (*keys, index)) for index, inner in enumerate(value)]
        if isinstance(value, int | float):
            document.spellings[keys] = str(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    document.data = copy(mapping, ())
    return document


def _convert(node: yaml.Node, keys: KeyPath, document: Document) -> Any:
    """Convert the YAML node at `keys` to Python values, and record lines and scalars' text in `document`."""
    document.lines.setdefault(keys, node.start_mark.line + 1)
    if len(keys) > MAX_DEPTH:
        raise SetupError(f"{document.place(keys)}: nested deeper than {MAX_DEPTH} levels")
    if len(document.lines) + len(document.repeats) > MAX_VALUES:
        raise SetupError(f"{document.name}: more than {MAX_VALUES:,} values")
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, (*keys, index), document) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        return _convert_mapping(node, keys, document)
    text: str = node.value
    if not isinstance(node, yaml.ScalarNode) or node.style:
        return text
    document.spellings[keys] = text
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _convert_mapping(node: yaml.MappingNode, keys: KeyPath, document: Document) -> dict[str, Any]:
    """Convert a YAML mapping to a dict. Record duplicate keys, and apply `<<` merges."""
    entries: dict[str, tuple[int, yaml.Node]] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise SetupError(
                f"{document.name}:{line}: a key must be plain text; put text with braces in quotes"
            )
        if key.value in entries:
            document.repeats.append(Repeat((*keys, key.value), entries[key.value][0], line))
        entries[key.value] = line, value
    own: dict[str, Any] = {}
    for name, (line, value) in entries.items():
        document.lines[(*keys, name)] = line
        own[name] = _convert(value, (*keys, name), document)
    merged = own.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise SetupError(f"{document.place((*keys, '<<'))}: only a mapping can be merged with <<")
        own = defaults | own
    return own
