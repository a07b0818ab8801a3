"""Turns a call's arguments, in any of their styles, into JSON as they arrive.

Each reader returns whether the arguments were whole.
"""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import regex

from aviary.engine.formats.description import Tags, ToolFormat
from aviary.engine.formats.schemas import ObjectTypes
from aviary.engine.outputs.reading import SPACES, Reading, TextReader, markup_pattern

Emit = Callable[[str], None]

_KEY = r"(?P<key>[^<>\n]{1,200}?)"
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_PYTHON_TEXT = regex.compile(r"""('''|\"{3}|['"])(?:\\.|[^\\])*?\1""", regex.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _escaping(emit: Emit) -> Emit:
    """Wrap `emit` so that it gets text escaped for the inside of a JSON string."""
    return lambda text: emit(_as_json(text)[1:-1])


def _to_both(first: Emit, second: Emit) -> Emit:
    """Return a function that passes each text to both `first` and `second`."""

    def emit(text: str) -> None:
        """Pass a text to both functions."""
        first(text)
        second(text)

    return emit


def read_nested(reader: TextReader, emit: Emit, quotes: str = '"') -> Reading[bool]:
    """Emit one bracketed or quoted value unchanged. Return False if the text ends before it closes."""
    depth, quote, is_escaped = 0, "", False
    while reader.rest or not reader.has_ended:
        for at, char in enumerate(reader.rest):
            if quote:
                quote, is_escaped = (
                    "" if char == quote and not is_escaped else quote,
                    char == "\\" and not is_escaped,
                )
            elif char in quotes:
                quote = char
            else:
                depth += (char in "{[(") - (char in "}])")
            if depth <= 0 and not quote:
                emit(reader.rest[: at + 1])
                reader.rest = reader.rest[at + 1 :]
                return True
        emit(reader.take_all())
        if not reader.has_ended:
            yield
    return False


def read_json(reader: TextReader, emit: Emit) -> Reading[bool]:
    """Stream a tool call's JSON arguments to `emit`, and return False if the text ends within them.

    An object inside a JSON string is unquoted, and missing arguments become {}.
    """
    yield from reader.take(SPACES)
    if (yield from reader.peek(r"\{")):
        return (yield from read_nested(reader, emit))
    quoted: list[str] = []  # Some models quote the object.
    if (yield from reader.peek('"')) and (yield from read_nested(reader, quoted.append)):
        with suppress(ValueError):
            emit(json.loads("".join(quoted)) or "{}")
            return True
    if reader.was_cut and not reader.rest:
        return False
    yield from reader.take("null")
    emit("{}")
    return True


def read_bare(reader: TextReader, emit: Emit, quote: str) -> Reading[bool]:
    """Convert tool arguments with unquoted keys, and `quote` around strings, to JSON for `emit`.

    Return False if the text ends before they close.
    """
    depth, mark = 0, regex.escape(quote)
    word = rf"(?P<word>[^\s:,{{}}\[\]<]{{1,200}}){SPACES}(?P<colon>:)?"
    while found := (yield from reader.take(rf"{SPACES}(?:(?P<quote>{mark})|(?P<sign>[{{}}\[\],:])|{word})")):
        if found["quote"]:
            emit('"')
            if not (yield from reader.pass_until(mark, _escaping(emit))):
                return False
            reader.rest = reader.rest.removeprefix(quote)
            emit('"')
        elif sign := found["sign"]:
            emit(f"{sign} " if sign in ",:" else sign)
            if not (depth := depth + (sign in "{[") - (sign in "}]")):
                return True
        else:
            emit(f"{_as_json(found['word'])}: " if found["colon"] else _as_json(_read_value(found["word"])))
    return False


def read_python(reader: TextReader, emit: Emit) -> Reading[bool]:
    """Convert Python-style tool arguments, such as (city="Oslo"), to JSON for `emit`.

    Return False if they are missing or unclosed. Those that cannot be parsed are emitted as they were
    written.
    """
    written: list[str] = []
    if not (yield from reader.peek(r"\(")) or not (yield from read_nested(reader, written.append, "\"'")):
        return False
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Some templates leave a text's line breaks as they are.
        source = _PYTHON_TEXT.sub(lambda text: text[0].replace("\n", "\\n"), "".join(written))
        call = ast.parse(f"f{source}", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            emit(_as_json({keyword.arg: _literal(keyword.value) for keyword in call.keywords}))
            return True
    emit("".join(written))  # The client's error then shows the model what it wrote.
    return True


class _JsonWords(ast.NodeTransformer):
    """Replaces the names true, false and null in a Python expression by their values."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Return the constant for a JSON word, and any other name as it is."""
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.AST) -> Any:
    """Evaluate a Python literal, in which JSON's true, false and null may appear too."""
    return ast.literal_eval(_JsonWords().visit(node))


def _read_value(text: str, allowed: frozenset[str] = frozenset()) -> Any:
    """Parse a JSON or Python literal.

    The text is returned as it is if it is neither, or if `allowed` has "string" and not the value's type.
    """
    for read in (json.loads, lambda text: _literal(ast.parse(text.strip(), mode="eval").body)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(_as_json(read(text)))
            kind = _JSON_TYPES.get(type(value))
            fits = kind in allowed or (kind == "integer" and "number" in allowed)
            if kind in ("integer", "number") and _as_json(value) != text.strip():
                fits = False  # Such as 1.10, which is more likely a version, if a text may stand here.
            return value if fits or (kind and "string" not in allowed) else text
    return text


def read_tagged(
    reader: TextReader, emit: Emit, layout: ToolFormat, schema: Mapping[str, Any]
) -> Reading[bool]:
    """Convert tool arguments in XML-like tags, such as <parameter=city>, to JSON for `emit`.

    Return False if they were cut off. `schema` gives the values' types, unless the tags do.
    """
    tags, members = layout.tags, ObjectTypes(schema)
    assert tags
    key_opener = (
        f"{SPACES}{markup_pattern(tags.separator, or_part=True)}{SPACES}{markup_pattern(tags.before_key)}"
    )
    marks = f"(?:(?P<text>{_exact_end(tags.before_text)})|{_exact_end(tags.before_value)})"
    # A value may hold its own closing tag. That ends it only before what can follow a value.
    after_call = [
        markup_pattern(markup) for markup in (layout.between or "", layout.closer) if markup.strip()
    ]
    following = "|".join([key_opener, *after_call])
    ending, joint = rf"{markup_pattern(layout.closer, or_part=True)}\s*\Z", "{"
    while found := (yield from reader.take(f"{key_opener}{_KEY}{marks}")):
        emit(f"{joint}{_as_json(key := found['key'].strip())}: ")
        allowed = members.of_member(key)
        if _marks_texts(tags):
            allowed = frozenset(["string"] if found["text"] is not None else ())
        closer = tags.after_text if found["text"] is not None else tags.after_value
        if layout.has_cdata and (yield from reader.take(regex.escape("<![CDATA["))):
            closer, allowed = f"]]>{closer}", frozenset(["string"])
        end = f"(?P<own>{_exact_start(closer)}){SPACES}(?:{following}|{ending})"
        is_text, written = allowed == {"string"}, list[str]()
        emit('"' * is_text)
        keep = _to_both(_escaping(emit), written.append) if is_text else written.append
        if not (ended := (yield from reader.pass_until(end, keep))):
            return False
        reader.rest, joint = reader.rest[ended.end("own") :], ", "
        members.note(key, value := "".join(written) if is_text else _read_value("".join(written), allowed))
        emit('"' if is_text else _as_json(value))
    if reader.was_cut and not (yield from reader.peek(f"{SPACES}(?:{'|'.join(after_call) or '(?!)'})")):
        return False
    emit("{}" if joint == "{" else "}")
    return True


def _marks_texts(tags: Tags) -> bool:
    """Return whether the tags themselves say if a value is a string, so that no schema is needed."""
    return tags.before_text.strip() != tags.before_value.strip()


def _exact_end(markup: str) -> str:
    """Return a regex for the tag before an argument's value, which leaves the value its leading spaces."""
    return f"{SPACES}{markup_pattern(markup)}(?:{regex.escape(markup[len(markup.rstrip()) :])})?"


def _exact_start(markup: str) -> str:
    """Return a regex for the tag after an argument's value, which leaves the value its trailing spaces."""
    return f"(?:{regex.escape(markup[: len(markup) - len(markup.lstrip())])})?{markup_pattern(markup)}"
