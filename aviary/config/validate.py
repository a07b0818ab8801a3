"""Checks a document against a schema, and words each mistake with its file, line, key and fix."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from aviary.config.base import Conflict
from aviary.config.document import Document, KeyPath
from aviary.errors import SetupError

Schema = TypeVar("Schema", bound=BaseModel)

_MAX_MISTAKES = 10


def validate(document: Document, schema: type[Schema], others: Mapping[str, str] = {}) -> Schema:
    """Return a document's data as a `schema` instance, or raise SetupError with each error's line.

    An unquoted number or boolean where text is expected is turned back into its text, in the document too.
    `others` maps other tools' key names to ours, for suggestions.
    """
    while True:
        try:
            return schema.model_validate(document.data)
        except ValidationError as error:
            mistakes = error.errors()
        # A revision such as 0123456 is text, though it looks like a number.
        texts = [mistake["loc"] for mistake in mistakes if mistake["type"] == "string_type"]
        if not sum(restore_text(document, keys) for keys in texts):
            # A misspelt key comes first, since it explains a missing one.
            mistakes.sort(key=lambda mistake: mistake["type"] != "extra_forbidden")
            lines = dict.fromkeys(
                _describe(mistake, document, schema, others) for mistake in mistakes[:_MAX_MISTAKES]
            )
            raise SetupError("\n".join(lines))


def restore_text(document: Document, keys: KeyPath) -> bool:
    """Replace a parsed YAML scalar with its source text. Return whether there was one to replace."""
    if not keys or keys not in document.spellings:
        return False
    text, parent = document.spellings.pop(keys), document.data
    try:
        for key in keys[:-1]:
            parent = parent[key]
    except (LookupError, TypeError):  # A merge or a translation has taken its section away.
        return False
    parent[keys[-1]] = text
    return True


def _describe(
    mistake: ErrorDetails, document: Document, schema: type[BaseModel], others: Mapping[str, str]
) -> str:
    """Word one pydantic error as "FILE:LINE: KEY: problem", with a hint where there is one."""
    keys, context = mistake["loc"], mistake.get("ctx", {})
    # A union adds the name of the alternative that it tried.
    while keys and mistake["type"] != "missing" and keys[:-1] in document.spellings:
        keys = keys[:-1]
    problem = mistake["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    name_is_secret = False
    match mistake["type"]:
        case "extra_forbidden":
            problem = f"unknown key; {_suggest_key(keys, schema, others)}"
            name_is_secret = document.is_secret
        case "missing":
            problem = "this key is required"
        case "model_type" | "dict_type":
            problem = "must be a section of indented `key: value` lines"
        case "tuple_type":
            problem = "must be a list, such as [a, b]"
        case "literal_error":
            choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            if nearest := _nearest(str(mistake["input"]), choices):
                problem += f"; did you mean {nearest!r}?"
        case "value_error" if isinstance(context["error"], Conflict):
            keys = (*keys, *context["error"].key.split("."))
    shown = keys[:-1] if name_is_secret else document.as_written(keys)
    name = ".".join(str(key) if str(key).isprintable() else ascii(key) for key in shown)
    return f"{document.place(keys)}: {name or 'the file'}: {problem}"


def _nearest(word: str, choices: list[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of, ignoring case, or None."""
    lowered = {choice.lower(): choice for choice in choices}
    return next((lowered[match] for match in get_close_matches(word.lower(), lowered, n=1)), None)


def _suggest_key(keys: KeyPath, schema: type[BaseModel], others: Mapping[str, str]) -> str:
    """Return a hint for an unknown key: its right section, our name for it, or a near spelling."""
    *section, word = (key for key in keys if isinstance(key, str))
    known = list(_known_keys(schema, ()))
    siblings = [path[-1] for path in known if list(path[:-1]) == section]
    if homes := [".".join(path[:-1]) or "the top level" for path in known if path[-1] == word]:
        return f"it belongs under {' or '.join(homes)}"
    if ours := others.get(word.replace("-", "_")):
        return f"Aviary calls it {ours}"
    if nearest := _nearest(word, siblings):
        return f"did you mean {nearest!r}?"
    return f"the keys here are {', '.join(siblings)}"


def _known_keys(annotation: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the path of every key that a schema has, at any depth below `path`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*path, name)
            yield from _known_keys(field.annotation, (*path, name))
    for argument in get_args(annotation):
        yield from _known_keys(argument, path)
