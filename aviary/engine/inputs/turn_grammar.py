"""Grammars for a whole turn: reasoning that is free, then calls or an answer that are bound."""

import string
from collections.abc import Mapping
from typing import Any, Literal

from aviary.engine.formats.description import ChatFormat, ToolFormat
from aviary.engine.inputs.argument_grammar import ArgumentGrammar
from aviary.engine.inputs.enforceable import compiles, make_enforceable
from aviary.engine.inputs.lark import ANY_TEXT, Rules, one_of, quoted
from aviary.engine.request import Tools
from aviary.engine.sampling.grammar import json_rule, why_invalid
from aviary.errors import InvalidRequest

Thought = Literal["none", "may", "has begun"]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def binds_calls(tools: Tools) -> bool:
    is_narrowed = len(tools.allowed) < len(tools.functions)
    return tools.mode == "required" or is_narrowed or any(each.get("strict") for each in tools.functions)


def turn_grammar(
    layout: ChatFormat, tokens: Mapping[str, int], tools: Tools | None, answer: str | None, thought: Thought
) -> str:
    """`answer` is a Lark expression for an answer that is not a call. `tokens` are the markup's own."""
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
    return rules.literal(layout.tools.opener.lstrip())


def _text_and_calls(rules: Rules, layout: ChatFormat, calls: str) -> list[str]:
    opener, opened = layout.tools.opener, rules.literal(layout.answer_opener)
    closed = " ".join(f"({rules.literal(markup)})?" for markup in layout.dropped)
    if layout.answer_opener:
        return [f"{_opener(rules, layout)} {calls}", f"{opened} {ANY_TEXT} {closed}"]
    if not opener.strip(string.whitespace + "["):  # Only the first character tells a call from a text.
        return [f"{_opener(rules, layout)} {calls}", r"/[^{\[](.|\n)*/"]
    return [f"{ANY_TEXT} {closed}", f"{rules.until(opener)} {calls}"]


def _calls(rules: Rules, layout: ToolFormat, tools: Tools) -> str:
    functions = [function for function in tools.functions if function["name"] in tools.allowed]
    call = rules.add(one_of(_call(rules, layout, function) for function in functions))
    more = (
        f"({rules.literal(layout.between)} {call})*" if tools.parallel and layout.between is not None else ""
    )
    return rules.add(f"{call} {more} {rules.literal(layout.closer)}")


def _call(rules: Rules, layout: ToolFormat, function: Mapping[str, Any]) -> str:
    name, arguments = (
        function["name"],
        ArgumentGrammar(rules, layout, _schema_of(function, layout)).expression(),
    )
    if keys := layout.keys:
        head = f'{{{keys.lead}"{keys.name}": "{name}", "{keys.arguments}": '
        return f'{rules.literal(head)} {arguments} "}}"'
    return f"{quoted(name)} {rules.literal(layout.after_name)} {arguments}"


def _schema_of(function: Mapping[str, Any], layout: ToolFormat) -> dict[str, Any]:
    given = function.get("parameters") or _NO_ARGUMENTS
    # A function cannot take arguments that it does not list, unless it says so.
    closed = {"additionalProperties": False} if "properties" in given else {}
    found = make_enforceable({"type": "object"} | closed | given)
    reason = f"the keyword {found.lost[0]} cannot be enforced" if found.lost else ""
    if problem := _why_unusable(found.schema, layout):
        found, reason = found._replace(schema={"type": "object"}), problem
    if reason and function.get("strict"):
        raise InvalidRequest(
            f"The tool {function['name']} is strict, but {reason}. Change that, or leave out strict.",
            param="tools",
        )
    return found.schema


def _why_unusable(schema: dict[str, Any], layout: ToolFormat) -> str:
    if not compiles(schema):
        return f"its schema cannot be enforced: {why_invalid(f'start: {json_rule(schema)}')}"
    if layout.arguments == "json":
        return ""
    rules = Rules({})
    problem = why_invalid(rules.grammar(ArgumentGrammar(rules, layout, schema).expression() or '""'))
    return problem and f"its schema cannot be enforced in this model's format: {problem}"
