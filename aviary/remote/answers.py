"""Assembles an upstream's response into deltas, for either protocol."""

import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from aviary.engine.request import Delta, Finish, Logprob, Part, TokenCounts
from aviary.remote.estimates import estimate_piece, estimate_text
from aviary.remote.outgoing import Outgoing

TokenCount = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class ProtocolViolation(ValueError):
    """An upstream's response violates its protocol. The message never quotes the response."""


class ReportedError(Exception):
    """The upstream sent an error in place of its answer, or of the rest of it."""

    def __init__(self, error: Any) -> None:
        """Keep the upstream's error, which is parsed JSON or text, and not yet redacted."""
        self.error = error


@dataclass(slots=True)
class _Call:
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)  # The fragments of its JSON arguments.

    def is_whole(self) -> bool:
        """Return whether the arguments so far are a complete JSON value."""
        with suppress(msgspec.DecodeError):
            return bool(msgspec.json.decode("".join(self.pieces), type=msgspec.Raw))
        return False


class Choice:
    """Buffers one choice's parts, so that each tool call is followed directly by its arguments."""

    def __init__(self) -> None:
        self.delta = Delta()
        self.finish: Finish | None = None
        self.stop_string: str | None = None
        self.calls: dict[object, _Call] = {}  # By the upstream's index.
        self.waiting_logprobs: list[Logprob] = []  # Of tokens whose text has not come yet.
        self._open: _Call | None = None
        self._held: list[_Call | Part] = []  # What arrived while the open call was unfinished.

    def add(self, item: _Call | Part) -> None:
        """Add a piece of text or reasoning, or a new tool call, to this choice's pending delta.

        It is held back until `end` if an earlier tool call's arguments are still incomplete.
        """
        if self._open and not self._held and self._open.is_whole():
            self._open = None
        if self._open:
            self._held.append(item)
        else:
            self._write(item)

    def add_arguments(self, call: _Call, text: str) -> None:
        """Append a fragment of JSON to a tool call's arguments. Raise if that call has already ended."""
        if call is self._open:
            self.delta.parts += (Part("arguments", text),)
        elif not (any(held is call for held in self._held) or text.isspace()):
            raise ProtocolViolation("a tool call went on after its arguments had ended")
        call.pieces.append(text)

    def end(self) -> None:
        """End the choice: move buffered text and tool calls into its delta, and set the finish reason."""
        for item in self._held:
            self._close_call()
            self._write(item)
        self._close_call()
        self.delta.finish, self.delta.stop_string = self.finish, self.stop_string

    def _close_call(self) -> None:
        """End the tool call that is being streamed. After a normal stop, empty arguments become `{}`."""
        if self._open and not self._open.pieces and self.finish == "stop":
            self.add_arguments(self._open, "{}")
        self._open = None

    def _write(self, item: _Call | Part) -> None:
        """Append text or a tool call to the pending delta. Later arguments of that call stream directly."""
        if isinstance(item, Part):
            self.delta.parts += (item,)
            return
        self._open = item
        self.delta.parts += (Part("call", item.name, item.id), Part("arguments", "".join(item.pieces)))


class AnswerReader(ABC):
    """Parses a response. Feed it a whole body or each stream event, take its deltas, then `end`."""

    def __init__(self, outgoing: Outgoing, jobs: int, counts: TokenCounts) -> None:
        """Prepare to read `jobs` choices in reply to `outgoing`. `counts` is updated in place."""
        self.counts = counts
        self.progress = 0  # It grows with each piece of the answer, and not with a keep-alive.
        self.is_done = False  # The stream has said that it is over.
        self.server = ""  # The upstream's system fingerprint, if it gives one.
        self._function_names = outgoing.function_names
        self._choices = [Choice() for _ in range(jobs)]
        self._changed: dict[int, Choice] = {}
        self._estimate = estimate_piece

    @abstractmethod
    def read_event(self, data: bytes) -> None:
        """Parse the data of one server-sent event."""

    @abstractmethod
    def _read_body(self, body: bytes) -> None:
        """Parse a whole, unstreamed response in this reader's protocol."""

    def read_body(self, body: bytes) -> None:
        """Parse a whole, unstreamed response. Its token counts are estimated if it reports no usage."""
        self._estimate = estimate_text
        self._read_body(body)

    @property
    def has_finished(self) -> bool:
        """Whether every choice has a finish reason."""
        return all(choice.finish for choice in self._choices)

    def take_deltas(self) -> list[tuple[int, Delta]]:
        """Remove and return each choice's output since the last call, with the choice's index."""
        deltas = []
        for index, choice in self._changed.items():
            delta = choice.delta
            if delta.parts or delta.text or delta.logprobs or delta.finish:
                deltas.append((index, delta))
                choice.delta = Delta()
        self._changed.clear()
        return deltas

    def end(self) -> None:
        """Flush each choice's held parts and finish reason, for the next `take_deltas` to return.

        Call this last, since a stream's usage follows its finish reasons.
        """
        for index, choice in enumerate(self._choices):
            choice.end()
            self._changed[index] = choice

    def _choice(self, index: int) -> Choice:
        """Return the choice at `index`, and mark it as changed. Raise if it was not asked for."""
        if not 0 <= index < len(self._choices):
            raise ProtocolViolation("it has a choice that was not asked for")
        choice = self._changed[index] = self._choices[index]
        return choice

    def _count(self, text: str, *, is_reasoning: bool = False) -> None:
        """Add the estimated tokens of newly received text to the completion and reasoning counts.

        It also advances `progress`, which resets the response's timeout.
        """
        tokens = self._estimate(text)
        self.progress += 1
        self.counts.completion += tokens
        self.counts.reasoning += tokens * is_reasoning
        self.counts.is_reported = False

    def _add_part(self, choice: Choice, part: Part) -> None:
        """Add a piece of text or reasoning to a choice, and count its tokens. An empty one is skipped."""
        if part.text:
            self._count(part.text, is_reasoning=part.kind == "reasoning")
            choice.add(part)

    def _begin_call(self, choice: Choice, index: object, call_id: str | None, name: str | None) -> None:
        """Add a new tool call to a choice. Its arguments will arrive under the upstream's `index`.

        A name that was changed for the upstream is changed back, and a missing id is generated.
        """
        if not name:
            raise ProtocolViolation("a tool call has no name")
        self._count(name)
        own_id = call_id or f"call_{secrets.token_hex(12)}"
        choice.add(call := _Call(own_id, self._function_names.get(name, name)))
        choice.calls[index] = call

    def _continue_call(self, choice: Choice, index: object, arguments: str | dict[str, Any] | None) -> None:
        """Add arguments, as JSON text or an object, to the call that the upstream numbers `index`."""
        if index not in choice.calls:
            raise ProtocolViolation("it has arguments that belong to no tool call")
        if arguments:
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            self._count(text)
            choice.add_arguments(choice.calls[index], text)
