"""Chooses the grammar of a request, from its constraint, its tools and the model's markup."""

import json
from typing import NamedTuple

from aviary.engine.inputs.chat import ChatPrompt
from aviary.engine.inputs.enforceable import make_enforceable
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.inputs.turn_grammar import Thought, binds_calls, turn_grammar
from aviary.engine.request import Constraint, Tools
from aviary.engine.sampling.grammar import (
    GrammarCompiler,
    grammar_for,
    json_rule,
    refuse_large,
)
from aviary.errors import InvalidRequest


class Bound(NamedTuple):
    grammar: str | None = None
    ignored: tuple[str, ...] = ()


class Constraints:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer, self._compiler = tokenizer, GrammarCompiler(tokenizer.vocabulary)

    def bind(self, constraint: Constraint | None, tools: Tools | None, chat: ChatPrompt | None) -> Bound:
        if constraint and tools and constraint.kind != "json":
            raise InvalidRequest(f"{constraint.param} cannot be combined with tools.", param=constraint.param)
        grammar, answer, ignored = None, None, tuple[str, ...]()
        if constraint:
            constraint, ignored = _enforceable(constraint)
            self._compiler.check(grammar := grammar_for(constraint), constraint.param)
            answer = json_rule(constraint.value) if constraint.kind == "json" else f"%lark {{\n{grammar}\n}}"
        if not chat:
            return Bound(grammar, ignored)
        layout = self._tokenizer.chat.findings.format
        thought: Thought = "has begun" if chat.begins == "reasoning" else "may" if chat.may_think else "none"
        is_framed = thought != "none" or (layout.answer_opener and chat.begins == "turn")
        if (tools and (answer or binds_calls(tools))) or (answer and is_framed):
            schemas = [each.get("parameters") for each in tools.functions] if tools else []
            refuse_large(json.dumps(schemas), "tools")
            tokens = self._tokenizer.added_tokens_in(layout.markup(with_tools=True))
            grammar = turn_grammar(layout, tokens, tools, answer, thought)
            self._compiler.check(grammar, constraint.param if constraint and not tools else "tools")
        return Bound(grammar, ignored)


def _enforceable(constraint: Constraint) -> tuple[Constraint, tuple[str, ...]]:
    if constraint.kind != "json":
        return constraint, ()
    refuse_large(grammar_for(constraint), constraint.param)
    found, param = make_enforceable(constraint.value), constraint.param
    if found.lost and constraint.is_strict:
        raise InvalidRequest(
            f"{param} is strict, but the keyword {found.lost[0]} cannot be enforced. Change or remove it.",
            param=param,
        )
    return constraint._replace(value=found.schema), tuple(f"{param}.{keyword}" for keyword in found.left_out)
