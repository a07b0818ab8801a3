"""Leaves out of a JSON schema the keywords that a grammar cannot enforce."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from aviary.engine.sampling.grammar import grammar_error, json_rule

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_INNER = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf")
_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
)
# Keywords that llguidance enforces for only some values, each with the type that it applies to.
_SOMETIMES_ENFORCED = {
    "format": "string",
    "pattern": "string",
    "multipleOf": "number",
    "minProperties": "object",
    "maxProperties": "object",
}
# Libraries write these for ordinary types, and their validators accept what fits the rest of the schema.
_SAFE_TO_DROP = ("format", "uniqueItems", "propertyNames")


class Enforceable(NamedTuple):
    """A schema that llguidance accepts, and the keywords that were left out of it."""

    schema: dict[str, Any]
    left_out: tuple[str, ...]

    @property
    def lost(self) -> list[str]:
        """The dropped keywords that a strict schema cannot do without."""
        return [keyword for keyword in self.left_out if keyword not in _SAFE_TO_DROP]


@lru_cache(4096)
def _compiles(schema: str) -> bool:
    """Return whether llguidance accepts a schema given as JSON text, and cache the answer."""
    return not grammar_error(f"start: {json_rule(json.loads(schema))}")


def compiles(schema: dict[str, Any]) -> bool:
    """Return whether llguidance accepts a schema."""
    text = json.dumps(schema)
    return (_compiles if len(text) < 4096 else _compiles.__wrapped__)(text)


def make_enforceable(schema: dict[str, Any]) -> Enforceable:
    """Return a schema without the keywords that llguidance cannot enforce, and the names of those.

    A schema that compiles is left as it is. One with other faults may still not compile.
    """
    if compiles(schema):
        return Enforceable(schema, ())
    left_out: list[str] = []
    return Enforceable(_simplify(schema, left_out), tuple(dict.fromkeys(left_out)))


def _simplify(node: Any, left_out: list[str]) -> Any:
    """Return a schema without the keywords that cannot be enforced, which are added to `left_out`."""
    if isinstance(node, list):
        return [_simplify(item, left_out) for item in node]
    if not isinstance(node, dict):
        return node
    node = _reword(dict(node))
    for keyword, value in list(node.items()):
        kind = _SOMETIMES_ENFORCED.get(keyword)
        if keyword in _NEVER_ENFORCED or (kind and not compiles({"type": kind, keyword: value})):
            del node[keyword]
            # Beside a format, a pattern is one library's spelling of it.
            left_out += [] if value is False else ["format" if kind and "format" in node else keyword]
        elif keyword in _MAPS and isinstance(value, dict):
            node[keyword] = {name: _simplify(inner, left_out) for name, inner in value.items()}
        elif keyword == "anyOf" and isinstance(value, list):
            node[keyword] = _simplify_options(value, left_out)
        elif keyword in _INNER:
            node[keyword] = _simplify(value, left_out)
    return node


def _simplify_options(options: list[Any], left_out: list[str]) -> list[Any]:
    """Simplify an anyOf's options, and drop those that would lose a keyword if others remain.

    That is safe, since an answer that fits some of the options fits the whole.
    """
    results = [(_simplify(option, lost := list[str]()), lost) for option in options if option != {"not": {}}]
    whole = [(option, lost) for option, lost in results if set(lost) <= set(_SAFE_TO_DROP)]
    chosen = whole if any(option != {"type": "null"} for option, _ in whole) else results
    left_out += [keyword for _, lost in chosen for keyword in lost]
    return [option for option, _ in chosen]


def _reword(node: dict[str, Any]) -> dict[str, Any]:
    """Rewrite oneOf as anyOf, and tuples and propertyNames as enforceable keywords, in place."""
    if "oneOf" in node and "anyOf" not in node:  # Libraries use it for unions that a tag tells apart.
        node["anyOf"] = node.pop("oneOf")
    if isinstance(node.get("items"), list):  # Draft 7's tuples.
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", False)
    names, values = node.get("propertyNames"), node.get("additionalProperties", True)
    if isinstance(names, dict) and "properties" not in node:
        if isinstance(names.get("enum"), list):
            node |= {
                "properties": dict.fromkeys(map(str, names["enum"]), values),
                "additionalProperties": False,
            }
        elif compiles(keyed := {"patternProperties": {str(names.get("pattern", "(")): True}}):
            node |= {"patternProperties": dict.fromkeys(keyed["patternProperties"], values)}
            node["additionalProperties"] = False
        elif names.keys() - {"type"}:
            return node
        del node["propertyNames"]
    return node
