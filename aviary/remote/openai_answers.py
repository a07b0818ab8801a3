"""Parses responses in OpenAI's protocol: chats, completions and embeddings."""

import base64
import binascii
from typing import Any

import numpy as np
from msgspec import Struct, json

from aviary.engine.request import Finish, Logprob, Part
from aviary.remote.answers import AnswerReader, Choice, ProtocolViolation, ReportedError, TokenCount

_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    "content_filter": "content_filter",
}
_FAILURES = ("error", "abort", "insufficient_system_resource")


class _TokenDetails(Struct):
    cached_tokens: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None


class _Usage(Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    total_tokens: TokenCount | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function | None = None
    index: int | None = None
    id: str | None = None


class _ContentPart(Struct):
    text: str = ""
    thinking: "list[_ContentPart]" = []


class _Message(Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _ScoredToken(Struct):
    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: "list[_ScoredToken] | None" = None


class _Logprobs(Struct):
    content: list[_ScoredToken] | None = None
    # The legacy form.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Struct):
    index: int = 0
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # vLLM's.


class _Embedding(Struct):
    embedding: str | list[float]
    index: int | None = None


class _Body(Struct):
    choices: list[_Choice] | None = None
    data: list[_Embedding] | None = None
    usage: _Usage | None = None
    error: Any = None
    system_fingerprint: str | None = None


_decode = json.Decoder(_Body).decode


class GenerationReader(AnswerReader):
    """Parses a chat or a legacy completion, streamed or whole."""

    def read_event(self, data: bytes) -> None:
        """Parse one stream chunk, or the final `[DONE]`."""
        if data == b"[DONE]":
            self.is_done = True
        else:
            self._read(_decode(data))

    def _read_body(self, body: bytes) -> None:
        """Parse a whole response, filling in missing finish reasons and numbering its tool calls."""
        whole = _decode(body)
        for choice in whole.choices or ():
            if choice.message or choice.text is not None:
                choice.finish_reason = choice.finish_reason or "stop"
            for number, call in enumerate((choice.message and choice.message.tool_calls) or ()):
                call.index = number
        self._read(whole)

    def _read(self, body: _Body) -> None:
        """Add a chunk's or a response's output, finish reasons and usage. Raise if it has an error."""
        if body.error:
            raise ReportedError(body.error)
        self.server = body.system_fingerprint or self.server
        for given in body.choices or ():
            choice = self._choice(given.index)
            logprobs = _read_logprobs(given.logprobs) if given.logprobs else []
            choice.delta.logprobs += logprobs
            if message := given.delta or given.message:
                choice.waiting_logprobs += logprobs
                self._read_message(choice, message)
            elif given.text:
                self._count(given.text)
                choice.delta.text += given.text
            if reason := given.finish_reason:
                if reason in _FAILURES:
                    raise ReportedError(f"The answer ended with the reason {reason}.")
                choice.finish = _FINISHES.get(reason, "stop")
                choice.stop_string = given.stop_reason if isinstance(given.stop_reason, str) else None
        if body.usage:
            self._read_usage(body.usage)

    def _read_message(self, choice: Choice, message: _Message) -> None:
        """Add the reasoning, text and tool calls of a chat message or its delta to a choice."""
        if reasoning := message.reasoning_content or message.reasoning:
            self._add_part(choice, Part("reasoning", reasoning))
        if isinstance(content := message.content or message.refusal, str):
            self._add_content(choice, content)
        else:
            for part in content or ():
                self._add_part(choice, Part("reasoning", "".join(each.text for each in part.thinking)))
                self._add_content(choice, part.text)
        if reasoning or message.tool_calls:  # Some servers score those tokens too.
            choice.waiting_logprobs.clear()
        for call in message.tool_calls or ():
            function, known = call.function or _Function(), choice.calls.get(call.index)
            # Some servers give every call the same index, or none.
            if not known or (function.name and call.id and call.id != known.id):
                self._begin_call(choice, call.index, call.id, function.name)
            self._continue_call(choice, call.index, function.arguments)

    def _add_content(self, choice: Choice, text: str) -> None:
        """Add non-empty answer text to a choice, and attach the logprobs received since its last text."""
        if text:
            self._add_part(choice, Part("content", text, logprobs=tuple(choice.waiting_logprobs)))
            choice.waiting_logprobs.clear()

    def _read_usage(self, usage: _Usage) -> None:
        """Replace the estimated token counts with those in the upstream's `usage`.

        Some servers send zeros for counts that they lack, so a usage with no prompt tokens is ignored, and a
        zero completion count leaves the estimate.
        """
        counts = self.counts
        if not usage.prompt_tokens:
            return
        counts.prompt = usage.prompt_tokens
        if details := usage.prompt_tokens_details:
            counts.cached = min(details.cached_tokens or 0, counts.prompt)
        # Some leave reasoning out of the completion's count, but not out of the total.
        if completion := max(usage.completion_tokens or 0, (usage.total_tokens or 0) - counts.prompt):
            reasoning = (usage.completion_tokens_details or _TokenDetails()).reasoning_tokens
            counts.completion = completion
            counts.reasoning = min(counts.reasoning if reasoning is None else reasoning, completion)
        counts.is_reported = bool(completion) or not counts.completion


class EmbeddingReader(GenerationReader):
    def _read(self, body: _Body) -> None:
        """Read the usage, and give each input's choice its embedding."""
        super()._read(body)
        for place, given in enumerate(body.data or ()):
            choice = self._choice(place if given.index is None else given.index)
            choice.delta.embedding, choice.finish = _read_vector(given.embedding), "stop"


def _read_vector(given: str | list[float]) -> bytes:
    """Return an embedding, given as base64 or numbers, as float32 bytes. It must be finite."""
    try:
        vector = np.frombuffer(base64.b64decode(given), "<f4") if isinstance(given, str) else given
    except (binascii.Error, ValueError):
        raise ProtocolViolation("an embedding is not base64 of 32-bit floats") from None
    with np.errstate(over="ignore"):
        values = np.asarray(vector, "<f4")
    if not (values.size and np.isfinite(values).all()):
        raise ProtocolViolation("an embedding is empty or not finite")
    return values.tobytes()


def _read_logprobs(given: _Logprobs) -> list[Logprob]:
    """Convert logprobs from either the chat format or the legacy one."""

    def piece(scored: _ScoredToken) -> bytes:
        """Return a token's bytes, from its `bytes` field or else its text."""
        return bytes(byte & 255 for byte in scored.bytes) if scored.bytes else scored.token.encode()

    if given.content:
        return [
            Logprob(
                piece(each), each.logprob, tuple((piece(o), o.logprob) for o in each.top_logprobs or ()), True
            )
            for each in given.content
        ]
    tokens = given.tokens or []
    columns = zip(
        tokens, given.token_logprobs or (), given.top_logprobs or [None] * len(tokens), strict=False
    )
    return [
        Logprob(
            token.encode(), logprob, tuple((text.encode(), each) for text, each in (top or {}).items()), True
        )
        for token, logprob, top in columns
    ]
