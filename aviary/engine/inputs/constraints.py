"""Chooses the grammar of a request, from its constraint, its tools and the model's markup."""

import json
from typing import Any, NamedTuple

from aviary.engine.formats.schemas import properties_of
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

MAX_TOOL_SCHEMA_BYTES = 1 << 20  # For all of a request's tools together, if a grammar constrains their calls.
MAX_PROPERTIES = 6000  # llguidance numbers a grammar's symbols in 16 bits, and a property takes several.


class Bound(NamedTuple):
    """A request's grammar, if any, and the keywords that it cannot enforce."""

    grammar: str | None = None
    ignored: tuple[str, ...] = ()


class Constraints:
    """Builds the grammars of one model's requests."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer, self._compiler = tokenizer, GrammarCompiler(tokenizer.vocabulary)

    def bind(self, constraint: Constraint | None, tools: Tools | None, chat: ChatPrompt | None) -> Bound:
        """Build and validate the grammar for a request's output constraint and tools.

        Return it, or None in its place if none is needed, with the schema keywords that it leaves out.
        """
        if constraint and tools and constraint.kind != "json":
            raise InvalidRequest(f"{constraint.param} cannot be combined with tools.", param=constraint.param)
        grammar, answer, ignored = None, None, tuple[str, ...]()
        if constraint:
            constraint, ignored = _enforceable(constraint)
            refuse_large(grammar := grammar_for(constraint), constraint.param)
            self._compiler.check(grammar, constraint.param)
            answer = json_rule(constraint.value) if constraint.kind == "json" else f"%lark {{\n{grammar}\n}}"
        if not chat:
            return Bound(grammar, ignored)
        layout = self._tokenizer.chat.findings.format
        thought: Thought = "has begun" if chat.begins == "reasoning" else "may" if chat.may_think else "none"
        is_framed = thought != "none" or (layout.answer_opener and chat.begins == "turn")
        constrains_calls = tools and (answer or binds_calls(tools))
        if constrains_calls or (answer and is_framed):
            allowed = set(tools.allowed if tools else ())
            schemas = (
                [function.get("parameters") for function in tools.functions if function["name"] in allowed]
                if tools
                else []
            )
            refuse_large(json.dumps(schemas), "tools", MAX_TOOL_SCHEMA_BYTES)
            _refuse_many_properties(schemas, "tools")
            tokens = self._tokenizer.added_tokens_in(layout.markup(with_tools=True))
            grammar = turn_grammar(layout, tokens, tools, answer, thought)
            self._compiler.check(grammar, constraint.param if constraint and not tools else "tools")
        return Bound(grammar, ignored)


def _refuse_many_properties(schemas: Any, param: str) -> None:
    """Raise InvalidRequest if the schemas have more properties in all than a grammar can hold."""
    count, waiting = 0, [schemas]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            count += len(properties_of(node))
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node
    if count > MAX_PROPERTIES:
        raise InvalidRequest(
            f"{param} has {count:,} properties, and a grammar can bind {MAX_PROPERTIES:,}. Send fewer.",
            param=param,
        )


def _enforceable(constraint: Constraint) -> tuple[Constraint, tuple[str, ...]]:
    """Return a constraint without the schema keywords that no grammar can enforce, and their names.

    Raise InvalidRequest if the schema is too large, or is strict and would lose a keyword that matters.
    """
    if constraint.kind != "json":
        return constraint, ()
    refuse_large(grammar_for(constraint), constraint.param)
    _refuse_many_properties(constraint.value, constraint.param)
    found, param = make_enforceable(constraint.value), constraint.param
    if found.lost and constraint.is_strict:
        raise InvalidRequest(
            f"{param} is strict, but the keyword {found.lost[0]} cannot be enforced. Change or remove it.",
            param=param,
        )
    return constraint._replace(value=found.schema), tuple(f"{param}.{keyword}" for keyword in found.left_out)
