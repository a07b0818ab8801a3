"""Grammars for a whole turn: unconstrained reasoning, and then constrained calls or a constrained answer."""

import string
from collections.abc import Mapping
from typing import Any, Literal

from aviary.engine.formats.description import ChatFormat, ToolFormat
from aviary.engine.formats.schemas import COMBINERS, Schema, branches, choices_of, properties_of, required_of
from aviary.engine.inputs.argument_grammar import ArgumentGrammar
from aviary.engine.inputs.enforceable import compiles, make_enforceable
from aviary.engine.inputs.lark import ANY_TEXT, Rules, one_of, quoted
from aviary.engine.request import Tools
from aviary.engine.sampling.grammar import grammar_error, json_rule
from aviary.errors import InvalidRequest

Thought = Literal["none", "may", "has begun"]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def binds_calls(tools: Tools) -> bool:
    """Return whether the tools need a grammar: a call is required, or some are excluded or strict."""
    is_narrowed = len(tools.allowed) < len(tools.functions)
    return (
        tools.mode == "required" or is_narrowed or any(function.get("strict") for function in tools.functions)
    )


def turn_grammar(
    layout: ChatFormat, tokens: Mapping[str, int], tools: Tools | None, answer: str | None, thought: Thought
) -> str:
    """Return the Lark grammar of a whole turn: free reasoning, then tool calls or the answer.

    `answer` is a Lark expression for an answer that is not a call. `tokens` are the markup's added tokens.
    `thought` says whether reasoning is ruled out, may come or has begun.
    """
    rules, options = Rules(tokens), []
    opened = rules.literal(layout.answer_opener)
    if tools:
        calls = _calls(rules, layout.tools, tools)
        is_free = tools.mode == "auto" and not answer
        options += _text_and_calls(rules, layout, calls) if is_free else [f"{_opener(rules, layout)} {calls}"]
    if answer and not (tools and tools.mode == "required"):
        options.append(f"{opened} {rules.add(answer)}")
    bound = rules.add(one_of(options))
    if thought == "none":
        return rules.grammar(bound)
    opener, closer = layout.reasoning
    after = f"{rules.until(closer)} /\\n{{1,2}}/? {bound}"
    return rules.grammar(
        after if thought == "has begun" else f"{bound} | /\\n/? {rules.literal(opener.strip())} {after}"
    )


def _opener(rules: Rules, layout: ChatFormat) -> str:
    """Return the expression for the markup that opens a turn's tool calls."""
    return rules.literal(layout.tools.opener.lstrip())


def _text_and_calls(rules: Rules, layout: ChatFormat, calls: str) -> list[str]:
    """Return the alternatives for a turn that may be free text, or tool calls that match `calls`."""
    opener, opened = layout.tools.opener, rules.literal(layout.answer_opener)
    closed = " ".join(f"({rules.literal(markup)})?" for markup in layout.dropped)
    if layout.answer_opener:
        return [f"{_opener(rules, layout)} {calls}", f"{opened} {ANY_TEXT} {closed}"]
    if not opener.strip(string.whitespace + "["):  # Only the first character tells a call from a text.
        return [f"{_opener(rules, layout)} {calls}", r"/[^{\[](.|\n)*/"]
    return [f"{ANY_TEXT} {closed}", f"{rules.until(opener)} {calls}"]


def _calls(rules: Rules, layout: ToolFormat, tools: Tools) -> str:
    """Return the name of a rule for one or more allowed calls and their closer, without the opener."""
    functions = [function for function in tools.functions if function["name"] in tools.allowed]
    call = rules.add(one_of(_call(rules, layout, function) for function in functions))
    more = (
        f"({rules.literal(layout.between)} {call})*" if tools.parallel and layout.between is not None else ""
    )
    return rules.add(f"{call} {more} {rules.literal(layout.closer)}")


def _call(rules: Rules, layout: ToolFormat, function: Mapping[str, Any]) -> str:
    """Return the expression for one call of a function: its name and its arguments."""
    name, arguments = (
        function["name"],
        ArgumentGrammar(rules, layout, _schema_of(function, layout)).expression(),
    )
    if keys := layout.keys:
        head = f'{{{keys.lead}"{keys.name}": "{name}", "{keys.arguments}": '
        return f'{rules.literal(head)} {arguments} "}}"'
    return f"{quoted(name)} {rules.literal(layout.after_name)} {arguments}"


def _schema_of(function: Mapping[str, Any], layout: ToolFormat) -> dict[str, Any]:
    """Return the enforceable schema of a function's arguments, or that of any object if there is none.

    Raise InvalidRequest if the function is strict, and its schema cannot be enforced whole.
    """
    found = make_enforceable(_closed(function.get("parameters") or _NO_ARGUMENTS))
    reason = f"the keyword {found.lost[0]} cannot be enforced" if found.lost else ""
    if problem := _why_unusable(found.schema, layout):
        found, reason = found._replace(schema={"type": "object"}), problem
    if reason and function.get("strict"):
        raise InvalidRequest(
            f"The tool {function['name']} is strict, but {reason}. Change that, or leave out strict.",
            param="tools",
        )
    return found.schema


def _closed(schema: Schema) -> dict[str, Any]:
    """Return a tool's parameter schema with `additionalProperties: false`, unless it sets that itself.

    A schema that lists no properties stays open. Unions and references become an anyOf of such schemas.
    """
    if not schema.keys() & {*COMBINERS, "$ref"}:
        return (
            {"type": "object"}
            | ({"additionalProperties": False} if "properties" in schema else {})
            | dict(schema)
        )
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    shapes = [{key: shape[key] for key in shape if key not in shared} for shape in branches(schema, schema)]
    if "oneOf" in schema:
        shapes = [_apart_from(shape, shapes) for shape in shapes]
    return shared | {
        "anyOf": [_closed({key: shape[key] for key in shape if key not in COMBINERS}) for shape in shapes]
    }


def _apart_from(shape: dict[str, Any], shapes: list[dict[str, Any]]) -> dict[str, Any]:
    """Remove from one of a oneOf's objects the optional members that would make it fit another too."""
    properties, required = dict(properties_of(shape)), set(required_of(shape))
    for other in shapes:
        needed = set(required_of(other)) - required
        if needed and needed <= properties.keys() and not _differ_by_tag(shape, other):
            del properties[min(needed)]
    return shape | {"properties": properties} if properties_of(shape) else shape


def _differ_by_tag(first: Schema, second: Schema) -> bool:
    """Return whether a discriminator tells two object schemas apart.

    That is a property that `first` requires, and whose `const` or `enum` values in the two do not overlap.
    """

    def tags(shape: Schema, key: str) -> list[Any]:
        """Return the values that a schema's `const` or `enum` allows for its member `key`."""
        return [tag for branch in branches(properties_of(shape).get(key), {}) for tag in choices_of(branch)]

    pairs = ((tags(first, key), tags(second, key)) for key in required_of(first))
    return any(own and others and not any(tag in others for tag in own) for own, others in pairs)


def _why_unusable(schema: dict[str, Any], layout: ToolFormat) -> str:
    """Return why a schema cannot become a grammar in this tool format, or "" if it can."""
    if not compiles(schema):
        return f"its schema cannot be enforced: {grammar_error(f'start: {json_rule(schema)}')}"
    if layout.arguments == "json":
        return ""
    rules = Rules({})
    problem = grammar_error(rules.grammar(ArgumentGrammar(rules, layout, schema).expression() or '""'))
    return problem and f"its schema cannot be enforced in this model's format: {problem}"
