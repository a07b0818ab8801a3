"""Constrained output through llguidance: building grammars, and following one token by token."""

import json
import re
from copy import copy
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from tokenizers import Tokenizer

from aviary.engine.request import Constraint
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import InvalidRequest

MAX_GRAMMAR_BYTES = 256 * 1024

# No free whitespace: a model can pad JSON with it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


def json_rule(schema: dict[str, Any]) -> str:
    """Return a Lark expression for the JSON texts that fit a schema."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_LAYOUT})


def grammar_for(constraint: Constraint) -> str:
    """Return the Lark grammar for a JSON schema, a list of choices, a regex or a grammar."""
    match constraint.kind:
        case "json":
            return f"start: {json_rule(constraint.value)}"
        case "choice":
            return "start: " + " | ".join(
                json.dumps(choice, ensure_ascii=False) for choice in constraint.value
            )
        case "regex":
            wrapped = json.loads(LLMatcher.grammar_from_regex(constraint.value))
            return str(wrapped["grammars"][0]["lark_grammar"])  # Only plain Lark nests in a turn's grammar.
        case "grammar":
            # Check first: converting it takes far more memory.
            refuse_large(constraint.value, constraint.param)
            try:
                is_gbnf = re.search(r"^\s*root\s*::=", constraint.value, re.MULTILINE)
                return grammar_from("gbnf" if is_gbnf else "lark", constraint.value)
            except Exception as error:  # The GBNF converter raises plain exceptions.
                raise InvalidRequest(f"{constraint.param}: {error}", param=constraint.param) from None


def refuse_large(grammar: str, param: str, max_bytes: int = MAX_GRAMMAR_BYTES) -> None:
    """Raise InvalidRequest, naming `param`, if a grammar's text is over `max_bytes`."""
    if len(grammar.encode()) > max_bytes:
        raise InvalidRequest(f"{param} is larger than the limit of {max_bytes >> 10:,} KiB.", param=param)


def grammar_error(grammar: str, tokenizer: LLTokenizer | None = None) -> str:
    """Return llguidance's reason for refusing a grammar, or "" if it is valid."""
    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, tokenizer, limits=_LIMITS)
    except ValueError as error:
        failed, messages = True, [str(error)]
    return messages[0].partition("\n")[0] if failed else ""


class Matcher:
    """Follows one answer through a grammar, token by token."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._mask = matcher.compute_bitmask()  # The first mask is the slow one, so it is part of compiling.

    @property
    def is_complete(self) -> bool:
        """Whether the grammar has ended, so that no more text can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> bytes:
        """Return the bitmask of the tokens that may come next."""
        self._mask = self._mask or self._matcher.compute_bitmask()
        self._check()
        return self._mask

    def allows(self, token: int) -> bool:
        """Return whether the grammar lets this token come next."""
        if self._mask:
            return bool(self._mask[token >> 3] >> (token & 7) & 1)
        return self._matcher.validate_tokens([token]) == 1  # Much quicker than a mask.

    def forced_tokens(self) -> list[int]:
        """Return the next tokens that the grammar leaves no choice about, which may be none."""
        return self._matcher.compute_ff_tokens()

    def fork(self) -> "Matcher":
        """Return an independent copy, for another beam."""
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def accept(self, token: int) -> None:
        """Advance the grammar by one token. Raise InvalidRequest if it cannot follow."""
        self._mask = b""
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        """Raise InvalidRequest if llguidance has failed, as when it passes one of its limits."""
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"The output constraint cannot be followed any further: {reason}")


class GrammarCompiler:
    """Compiles grammars for one vocabulary. It is slow, but releases the GIL, so use it on threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """The vocabulary in llguidance's form, built at first use."""
        vocabulary = self._vocabulary
        # A tokenizer may have more tokens than its model, as Gemma 3's does. Masks are cut to the model's.
        known = Tokenizer.from_str(vocabulary.tokenizer_json).get_vocab_size()
        size = max(known, len(vocabulary.pieces))
        return LLTokenizer(vocabulary.tokenizer_json, size, sorted(vocabulary.end_tokens) or None)

    def check(self, grammar: str, param: str) -> None:
        """Raise InvalidRequest, naming `param`, if llguidance refuses a grammar for this vocabulary."""
        if reason := grammar_error(grammar, self._tokenizer):
            raise InvalidRequest(f"{param} cannot be enforced: {reason}", param=param)

    def compile(self, grammar: str) -> Matcher:
        """Return a matcher at the start of a grammar, with its first mask computed."""
        return Matcher(LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))
