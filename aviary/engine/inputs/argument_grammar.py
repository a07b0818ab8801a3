"""Grammars for a call's arguments, in each of their styles."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from aviary.engine.formats.description import Tags, ToolFormat
from aviary.engine.formats.schemas import Schema, branches, choices_of, required_of, resolve, types_of
from aviary.engine.inputs.lark import ANY_TEXT, Rules, one_of, quoted
from aviary.engine.sampling.grammar import json_rule

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,40}/"
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


def _any(expressions: Iterable[str]) -> str:
    """Return a Lark expression for any one of these expressions, which may be empty."""
    return one_of(expression or '""' for expression in expressions)


class ArgumentGrammar:
    """Adds to `rules` the grammar of one function's arguments, from its schema and the tool format."""

    def __init__(self, rules: Rules, layout: ToolFormat, schema: Schema) -> None:
        self._rules, self._layout, self._root = rules, layout, schema
        # Rule names by `id(schema)`, since a schema may refer to itself. It is held so that its id is not
        # reused.
        self._bare_rules: dict[int, tuple[str, Schema]] = {}

    def expression(self) -> str:
        """Return a Lark expression for the arguments that fit the schema, in the model's syntax."""
        layout, root = self._layout, self._root
        if layout.arguments == "json":
            return self._json(root)
        if layout.arguments == "bare":
            return self._bare(root)
        shapes = branches(root, root)
        if tags := layout.tags:
            return _any(self._members(shape, partial(self._tagged, tags), tags.separator) for shape in shapes)
        keywords = _any(self._members(shape, self._keyword, ", ") for shape in shapes)
        return f'"(" {keywords} ")"'

    def _json(self, schema: Any) -> str:
        """Return the name of a rule for JSON that fits a schema, which may use the root's definitions."""
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return self._rules.add(json_rule(shared | (dict(schema) if isinstance(schema, dict) else {})))

    def _keyword(self, key: str, schema: Any) -> str:
        """Return a Lark expression for `key=value` in a Python-style tool call.

        The value is JSON that fits `schema`, or Python's True, False or None where the schema allows those.
        """
        kinds = types_of(schema, self._root)
        words = ['"True"', '"False"'] * ("boolean" in kinds) + ['"None"'] * ("null" in kinds)
        return f'{key} "=" {one_of([self._json(schema), *words])}'

    def _members(self, schema: Schema, write: Callable[[str, Any], str], separator: str) -> str:
        """Return a Lark expression for an object's members, in the schema's order.

        `write` makes one member's expression from its key's expression and its value's schema.
        """
        rules, schema = self._rules, resolve(schema, self._root)
        joint, properties = rules.literal(separator), schema.get("properties")
        if not isinstance(properties, dict):
            if (values := schema.get("additionalProperties", True)) is False:
                return ""
            member = rules.add(write(_ANY_KEY, values))
            return f"({member} ({joint} {member})*)?"
        first = later = rules.add('""')  # The members from here on: with none before them, and with some.
        required = set(required_of(schema))
        for key, value in reversed(properties.items()):
            member, is_required = rules.add(write(quoted(key), value)), key in required
            first = rules.add(f"{member} {later}" + f" | {first}" * (not is_required))
            later = rules.add(f"({joint} {member}){'?' * (not is_required)} {later}")
        return first

    def _text(self, schema: Schema, closer: str) -> str:
        """Return an expression for an unquoted string that fits a schema, followed by `closer`."""
        if choices := [choice for choice in choices_of(schema) if isinstance(choice, str)]:
            return f"{one_of(map(quoted, choices))} {self._rules.literal(closer)}"
        text = ANY_TEXT
        if isinstance(pattern := schema.get("pattern"), str):
            start, end = "" if pattern.startswith("^") else ".*", "" if pattern.endswith("$") else ".*"
            inner = pattern.removeprefix("^").removesuffix("$").replace("\\/", "/").replace("/", "\\/")
            text = f"/{start}({inner}){end}/"
        elif "minLength" in schema or "maxLength" in schema:
            text = rf"/(.|\n){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        return self._rules.until(closer, text)

    def _tagged(self, tags: Tags, key: str, schema: Any) -> str:
        """Return a Lark expression for one tool argument in XML-like `tags`, such as <parameter=key>."""
        literal, options = self._rules.literal, []
        for branch in branches(schema, self._root):
            if types_of(branch, self._root) <= {"string"}:
                options.append(f"{literal(tags.before_text)} {self._text(branch, tags.after_text)}")
            else:
                options.append(
                    f"{literal(tags.before_value)} {self._json(branch)} {literal(tags.after_value)}"
                )
        return f"{literal(tags.before_key)} {key} {one_of(options)}"

    def _bare(self, schema: Any) -> str:
        """Return the name of a rule for a value in the bare style: JSON with unquoted keys."""
        own = resolve(schema, self._root) or _ANY_VALUE
        if id(own) not in self._bare_rules:
            self._bare_rules[id(own)] = (name := self._rules.add()), own
            self._rules.define(name, one_of(map(self._bare_branch, branches(own, self._root))))
        return self._bare_rules[id(own)][0]

    def _bare_branch(self, schema: Schema) -> str:
        """Return a Lark expression for JSON with unquoted keys that fits a schema with no anyOf or oneOf."""
        kinds, quote = types_of(schema, self._root), self._layout.quote
        if "object" in kinds or "properties" in schema:
            members = self._members(schema, lambda key, value: f'{key} ":" {self._bare(value)}', ",")
            return f'"{{" {members} "}}"'
        if "array" in kinds:
            item = self._bare(schema.get("items"))
            min_items, max_items = schema.get("minItems", 0), schema.get("maxItems")
            max_more = "" if max_items is None else max(max_items - 1, 0)
            more = f'("," {item}){{{max(min_items - 1, 0)},{max_more}}}'
            return (
                '"[]"'
                if max_items == 0
                else f'"[" ({item} {more * (max_items != 1)}){"?" * (not min_items)} "]"'
            )
        if kinds <= {"string"}:
            return f"{self._rules.literal(quote)} {self._text(schema, quote)}"
        return self._json(schema)
