"""Answers questions about a JSON schema, which a caller wrote and which may be any JSON at all."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
COMBINERS = ("allOf", "anyOf", "oneOf")
# A small schema that refers to itself could otherwise have millions of branches.
_MAX_REF_DEPTH, _MAX_BRANCHES, _MAX_STEPS = 8, 256, 4096


def resolve(schema: Any, root: Schema) -> Schema:
    """Follow a schema's local `$ref`s within `root`. Return {} for anything that is not an object."""
    for _ in range(_MAX_REF_DEPTH):
        if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
            break
        schema = root
        for part in reference.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Expand a schema's anyOf, oneOf and allOf into plain alternatives, of which a value must fit one."""
    own = resolve(schema, root)
    if not any(isinstance(own.get(keyword), list) for keyword in (*COMBINERS, "type")):
        return [own]
    return list(islice(_expand(own, root), _MAX_BRANCHES)) or [{}]


def _expand(schema: Schema, root: Schema) -> Iterator[Schema]:
    """Yield a schema's plain alternatives, with allOf merged, within a limit on the work."""
    # Each entry is what has been merged so far, and the schemas that are still to be merged into it.
    waiting: list[tuple[Schema, list[Any]]] = [({}, [schema])]
    for _ in range(_MAX_STEPS):
        if not waiting:
            return
        merged, unmerged = waiting.pop()
        if not unmerged:
            yield merged
            continue
        own, rest = resolve(unmerged[0], root), unmerged[1:_MAX_BRANCHES]
        keyword = next((each for each in (*COMBINERS, "type") if isinstance(own.get(each), list)), None)
        if not keyword:
            waiting.append((_merge(merged, own), rest))
            continue
        others, parts = {key: own[key] for key in own if key != keyword}, own[keyword][:_MAX_BRANCHES]
        if keyword == "allOf" or not parts:
            waiting.append((merged, [others, *parts, *rest]))
        else:
            options = [{"type": kind} for kind in parts] if keyword == "type" else parts
            waiting += [(merged, [others, option, *rest]) for option in reversed(options)]


def _merge(outer: Schema, inner: Schema) -> Schema:
    """Combine two schemas' keywords, properties and required names. In any other clash, `inner` wins."""
    merged = {**outer, **inner}
    if (first := properties_of(outer)) and (second := properties_of(inner)):
        both = {key: {"allOf": [first[key], second[key]]} for key in first.keys() & second.keys()}
        merged["properties"] = {**first, **second, **both}
    if required_of(outer) and required_of(inner):
        merged["required"] = list(dict.fromkeys(required_of(outer) + required_of(inner)))
    return merged


def properties_of(schema: Schema) -> Schema:
    """Return a schema's `properties`, or {} if they are missing or malformed."""
    return given if isinstance(given := schema.get("properties"), dict) else {}


def required_of(schema: Schema) -> list[str]:
    """Return the names in a schema's `required`, without any that are malformed."""
    given = schema.get("required")
    return [key for key in given if isinstance(key, str)] if isinstance(given, list) else []


def choices_of(schema: Schema) -> list[Any]:
    """Return the values that a schema's `const` or `enum` lists, if any."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """Return the JSON types that a value may have. It is empty if the schema does not say."""
    kinds: set[str] = set()
    for branch in branches(schema, root):
        kinds |= {_TYPES.get(type(choice), "null") for choice in choices_of(branch)}
        kinds |= {branch["type"]} if isinstance(branch.get("type"), str) else set()
    return frozenset(kinds)


class ObjectTypes:
    """Tells the types of an object's members as they come, by the branches that it can still fit."""

    def __init__(self, schema: Schema) -> None:
        self._root, self._branches = schema, branches(schema, schema)

    def of_member(self, key: str) -> frozenset[str]:
        """Return the JSON types that property `key` may have, in the union alternatives not yet ruled out."""
        listed = [own[key] for own in map(properties_of, self._branches) if key in own]
        values = listed or [branch.get("additionalProperties") for branch in self._branches]
        return frozenset().union(*(types_of(value, self._root) for value in values))

    def note(self, key: str, value: Any) -> None:
        """Rule out the alternatives of a union schema that do not allow `value` for property `key`.

        If that would leave none, all are kept.
        """
        if len(self._branches) > 1:
            self._branches = [
                branch for branch in self._branches if self._takes(branch, key, value)
            ] or self._branches

    def _takes(self, branch: Schema, key: str, value: Any) -> bool:
        """Return whether a branch lists the member `key`, and its `const` or `enum` allows `value`."""
        if key not in (properties := properties_of(branch)):
            return False
        options = map(choices_of, branches(properties[key], self._root))
        return any(not choices or value in choices for choices in options)
