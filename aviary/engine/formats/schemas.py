"""Questions about a JSON schema, which a caller wrote and which may be any JSON at all."""

from collections.abc import Mapping
from typing import Any

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_DEEPEST = 8


def resolve(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follow local references."""
    for _ in range(_DEEPEST):
        if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
            break
        schema = root
        for part in reference.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def branches(schema: Any, root: Mapping[str, Any], depth: int = 0) -> list[Mapping[str, Any]]:
    """Return the plain schemas of which a value must fit one."""
    own = resolve(schema, root)
    for keyword in ("anyOf", "oneOf", "allOf", "type") if depth < 3 else ():
        if isinstance(options := own.get(keyword), list) and options:
            options = [{**own, "type": kind} for kind in options] if keyword == "type" else options
            return [branch for option in options[:32] for branch in branches(option, root, depth + 1)]
    return [own]


def choices_of(schema: Mapping[str, Any]) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def types_of(schema: Any, root: Mapping[str, Any]) -> frozenset[str]:
    """It is empty if the schema does not say."""
    kinds: set[str] = set()
    for branch in branches(schema, root):
        kinds |= {_TYPES.get(type(choice), "null") for choice in choices_of(branch)}
        kinds |= {branch["type"]} if isinstance(branch.get("type"), str) else set()
    return frozenset(kinds)
