"""Parses responses in Anthropic's protocol."""

from typing import Any

from msgspec import Struct, json

from aviary.engine.request import Finish, Part, TokenCounts
from aviary.remote.answers import AnswerReader, Choice, ProtocolViolation, ReportedError, TokenCount
from aviary.remote.anthropic_requests import REDACTED
from aviary.remote.outgoing import Outgoing

_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded", "pause_turn"), "length"),
    "refusal": "content_filter",
}


class _OutputDetails(Struct):
    thinking_tokens: TokenCount | None = None


class _Usage(Struct):
    input_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    output_tokens_details: _OutputDetails | None = None


class _Piece(Struct):
    """A content block, a delta of one, or a message's delta."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Event(Struct):
    """An event of a stream, or a whole message."""

    type: str = ""
    index: int = 0
    message: "_Event | None" = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    content: list[_Piece] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = json.Decoder(_Event).decode


class MessageReader(AnswerReader):
    """Parses an Anthropic message, streamed or whole."""

    def __init__(self, outgoing: Outgoing, jobs: int, counts: TokenCounts) -> None:
        """Prepare to read the one choice that answers `outgoing`. `counts` is updated in place."""
        super().__init__(outgoing, jobs, counts)
        self._uncached = 0

    def read_event(self, data: bytes) -> None:
        """Parse one stream event: a content block, its delta, the usage or the stop reason."""
        event, choice = _decode(data), self._choice(0)
        if event.error:
            raise ReportedError(event.error)
        if event.type == "content_block_delta" and event.delta:
            self._read_piece(choice, event.index, event.delta)
        elif event.content_block:
            self._read_piece(choice, event.index, event.content_block)
        elif event.message and event.message.usage:
            self._read_input_usage(event.message.usage)
        elif event.type == "message_delta" and event.delta:
            self._read_ending(choice, event.delta.stop_reason, event.delta.stop_sequence, event.usage)
        self.is_done = self.is_done or event.type == "message_stop"

    def _read_body(self, body: bytes) -> None:
        """Parse a whole message's content blocks, stop reason and usage."""
        message, choice = _decode(body), self._choice(0)
        if message.error:
            raise ReportedError(message.error)
        if message.content is None:
            raise ProtocolViolation("it has no content")
        for index, block in enumerate(message.content):
            self._read_piece(choice, index, block)
        self._read_ending(choice, message.stop_reason or "end_turn", message.stop_sequence, message.usage)

    def _read_piece(self, choice: Choice, index: int, piece: _Piece) -> None:
        """Add content block `index`, or a delta of it, as a tool call, text or reasoning."""
        if piece.type == "tool_use":
            self._begin_call(choice, index, piece.id, piece.name)
            self._continue_call(choice, index, piece.input)
        elif piece.partial_json and index in choice.calls:  # The upstream runs other kinds of tool itself.
            self._continue_call(choice, index, piece.partial_json)
        elif piece.type == "redacted_thinking":
            choice.add(Part("signature", f"{REDACTED}{piece.data}"))
        elif piece.text:
            self._add_part(choice, Part("content", piece.text))
        else:
            self._add_part(choice, Part("reasoning", piece.thinking or ""))
            if piece.signature:
                choice.add(Part("signature", piece.signature))

    def _read_ending(
        self, choice: Choice, reason: str | None, stop: str | None, usage: _Usage | None
    ) -> None:
        """Set the finish reason and the final token counts. An unknown stop reason is an error."""
        if reason and reason not in _FINISHES:
            raise ReportedError(f"The answer ended with the reason {reason}.")
        choice.finish, choice.stop_string = _FINISHES[reason] if reason else None, stop
        if not usage:
            return
        self._read_input_usage(usage)
        counts, thinking = self.counts, (usage.output_tokens_details or _OutputDetails()).thinking_tokens
        if usage.output_tokens:
            counts.completion = usage.output_tokens
            counts.reasoning = min(counts.reasoning if thinking is None else thinking, counts.completion)
            counts.is_reported = bool(self._uncached or counts.cache_written or counts.cached)

    def _read_input_usage(self, usage: _Usage) -> None:
        """Update the prompt's token counts. A message's last event may repeat only some of them."""
        counts = self.counts
        self._uncached = usage.input_tokens or self._uncached
        counts.cache_written = usage.cache_creation_input_tokens or counts.cache_written
        counts.cached = usage.cache_read_input_tokens or counts.cached
        counts.prompt = (self._uncached + counts.cache_written + counts.cached) or counts.prompt
