"""Grammars that force tool calls to be valid."""

import json
from collections.abc import Mapping
from typing import Any

from aviary.engine.request import Tools
from aviary.engine.sampling.grammar import json_rule
from aviary.engine.tool_formats import ToolFormat

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def tool_grammar(
    tools: Tools, layout: ToolFormat, added_tokens: Mapping[str, int], answer_schema: dict[str, Any] | None
) -> str | None:
    """Return a Lark grammar, or None if the model may write as it likes.

    `answer_schema` constrains an answer that is not a call.
    """
    functions = [function for function in tools.functions if function["name"] in tools.allowed]
    restricted = len(functions) < len(tools.functions) or any(
        function.get("strict") for function in functions
    )
    if tools.mode == "auto" and answer_schema is None and not restricted:
        return None

    def literal(text: str) -> str:
        return f"<[{added_tokens[text]}]>" if text in added_tokens else json.dumps(text) if text else ""

    more = f"({literal(layout.between)} call)*" if tools.parallel and layout.between else ""
    again = f'("\\n" {literal(layout.opener)} block)*' if tools.parallel and layout.between is None else ""
    rules = [
        f"block: {literal(layout.before)} call {more} {literal(layout.after)} {literal(layout.closer)}",
        f"calls: block {again}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "{layout.arguments_key}": '
        rules.append(f'call_{index}: {json.dumps(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {json_rule(_arguments_schema(function))}")

    opened = f"{literal(layout.opener)} calls"
    if tools.mode == "required":
        start = opened
    elif answer_schema is not None:
        start = f"{opened} | answer\nanswer: {json_rule(answer_schema)}"
    elif not layout.opener:
        start = "calls | PROSE\nPROSE: /[^{](.|\\n)*/"
    elif layout.opener in added_tokens:
        start = f"TEXT | TEXT {opened}\nTEXT: /(.|\\n)*/"
    else:
        start = f"TEXT | lead calls\nlead[lazy]: TEXT {literal(layout.opener)}\nTEXT: /(.|\\n)*/"
    return "\n".join([f"start: {start}", *rules])


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or _NO_ARGUMENTS
    # A function cannot take arguments that it does not list, unless it says so.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object"} | closed | schema
