"""Splits one chat answer, as it streams, into reasoning, content and tool calls."""

from collections import deque
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from aviary.engine.formats.description import ChatFormat, is_marker, pieces
from aviary.engine.outputs.reading import SPACES, Reading, TextReader, markup_pattern
from aviary.engine.outputs.token_spans import TokenSpans
from aviary.engine.outputs.tool_calls import ToolCallParser
from aviary.engine.request import Delta, Logprob, Part, Prepared, Tools

_LONGEST_HEAD = 200  # A cut answer's last text, if shorter, may be the unfinished start of a call.


class Answer:
    """A streaming parser of one chat answer's reasoning, content and tool calls."""

    def __init__(self, prepared: Prepared, tools: Tools | None, name: str | None = None) -> None:
        """Start parsing an answer in the request's chat format.

        `name` seeds the ids of tool calls, so that a resumed stream repeats them.
        """
        assert prepared.chat_format
        self.finish: str | None = None
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._reader, self._parts = TextReader(), list[Part]()
        self._calls: ToolCallParser | None = None
        if tools and tools.mode != "none":
            self._calls = ToolCallParser(self._reader, prepared.chat_format, tools, self._parts.append, name)
        self._must_call = tools is not None and tools.mode == "required"
        self._parsing = self._parse(prepared.chat_format, prepared.begins)
        self._logprobs: deque[Logprob] = deque()
        self._bytes_ahead = 0  # The text's bytes beyond the tokens whose logprobs have been returned.
        self._spans, self._length = TokenSpans(), 0  # The tokens, and the characters, pushed so far.

    def push(self, delta: Delta) -> list[Part]:
        """Feed a delta's text, and return the reasoning, content and call parts that are now certain.

        This also updates `finish`, which is "tool_calls" for an answer that stops after whole calls.
        """
        reader, calls = self._reader, self._calls
        reader.rest += delta.text
        self._length += len(delta.text)
        self._spans.extend(delta.logprobs)
        reader.has_ended, reader.was_cut = delta.finish is not None, delta.finish == "length"
        next(self._parsing, None)
        self.reasoning_tokens += delta.reasoning_tokens
        self.finish, self.stop_string = delta.finish, delta.stop_string
        if delta.finish == "stop" and calls and calls.calls and not calls.is_mid_call:
            self.finish = "tool_calls"
        parts = join_parts(self._parts)
        self._parts.clear()
        return parts

    def logprobs(self, delta: Delta) -> list[Logprob]:
        """Buffer a delta's logprobs, and return those of the tokens whose text has been released so far.

        The rest wait, so that none betrays a stop string. Call this once for each delta.
        """
        self._logprobs += (entry for entry in delta.logprobs if entry.shown)
        self._bytes_ahead += len(delta.text.encode())
        reached = []
        while self._logprobs and (self._bytes_ahead > 0 or delta.finish == "length"):
            reached.append(self._logprobs.popleft())
            self._bytes_ahead -= len(reached[-1].piece)
        return reached

    def _parse(self, layout: ChatFormat, begins: str) -> Reading[None]:
        """Parse an assistant's turn as it streams, and emit its reasoning, content and tool calls.

        `begins` says where the prompt ended: at the start of the "turn", or inside "reasoning" or "content".
        """
        reader, (opener, closer) = self._reader, layout.reasoning
        if begins != "content":
            # A model may repeat the markup that its prompt ended with.
            has_opened = opener and (yield from reader.take(SPACES + markup_pattern(opener)))
            if (
                has_opened
                or begins == "reasoning"
                or (yield from reader.peek(SPACES + markup_pattern(closer)))
            ):
                yield from self._read_reasoning(closer)
            if layout.answer_opener and (
                yield from reader.take(SPACES + markup_pattern(layout.answer_opener))
            ):
                yield from reader.take(r"\n?")
            elif self._calls:
                was_call = yield from self._calls.read(self._calls.first_head)
                if not was_call and reader.was_cut and self._must_call:
                    reader.take_all()
        is_one_marker = is_marker(opened := layout.answer_opener.strip()) and len(pieces(opened)) == 1
        yield from self._read_content(layout.dropped + (opened,) * is_one_marker)

    def _read_reasoning(self, closer: str) -> Reading[None]:
        """Emit streamed text as reasoning, up to the `closer` tag.

        If the answer stops without that tag, a tool call begun in the reasoning is put back, to be parsed as
        one.
        """
        reader, end, held = self._reader, f"(?P<end>{markup_pattern(closer)})", list[str]()
        yield from reader.take(r"\s*")
        head = self._calls and self._calls.head
        found = yield from reader.pass_until(f"{end}|{head}" if head else end, self._emit_reasoning)
        if found and not found["end"]:
            if not (found := (yield from reader.pass_until(end, held.append))) and not reader.was_cut:
                reader.rest = "".join(held) + reader.rest
                return
            self._emit_reasoning("".join(held))
        if found:
            yield from reader.take(rf"{end}\s*")
        else:
            self._emit_reasoning(reader.take_all())

    def _read_content(self, dropped: tuple[str, ...]) -> Reading[None]:
        """Emit the rest of the turn as content and tool calls, without the `dropped` markup."""
        reader, head = self._reader, self._calls.head if self._calls else ""
        marks = "|".join(filter(None, [f"(?P<call>{head})" * bool(head), *map(markup_pattern, dropped)]))
        while not marks and not reader.has_ended:
            self._emit_rest()
            yield
        while marks and (found := (yield from reader.pass_until(f"{SPACES}(?:{marks})", self._emit_content))):
            if not (self._calls and head and found["call"] is not None):
                reader.rest = reader.rest[found.end() :]
                yield from reader.take(SPACES + r"\Z")
            elif not (yield from self._calls.read(head)):
                if reader.was_cut and len(reader.rest) < _LONGEST_HEAD:
                    break
                self._emit_content(reader.rest[: found.end()])
                reader.rest = reader.rest[found.end() :]
        # Markup that `max_tokens` has cut is neither a call nor something to show.
        is_cut_markup = marks and reader.was_cut and reader.rest.strip()
        is_space_after_calls = self._calls and self._calls.calls and reader.rest.isspace()
        if not (is_cut_markup or is_space_after_calls):
            self._emit_rest()

    def _emit_rest(self) -> None:
        """Emit as content, and consume, all the text that has arrived."""
        self._emit_content(self._reader.rest)
        self._reader.take_all()

    def _emit_content(self, text: str) -> None:
        """Emit the start of the reader's unconsumed text as content, with the logprobs of its tokens."""
        if text:
            start = self._length - len(self._reader.rest)
            self._parts.append(Part("content", text, logprobs=self._spans.take(start, start + len(text))))

    def _emit_reasoning(self, text: str) -> None:
        self._parts.append(Part("reasoning", text))


class RemoteAnswer:
    """An answer that its upstream has split already."""

    def __init__(self) -> None:
        self.finish: str | None = None
        self.stop_string: str | None = None
        self.reasoning_tokens = 0  # Stays 0: a remote run counts them itself.
        self._has_calls = False

    def push(self, delta: Delta) -> list[Part]:
        """Return a delta's parts, and note its finish reason."""
        self._has_calls = self._has_calls or any(part.kind == "call" for part in delta.parts)
        self.finish = "tool_calls" if delta.finish == "stop" and self._has_calls else delta.finish
        self.stop_string = delta.stop_string
        return join_parts(delta.parts)

    def logprobs(self, delta: Delta) -> list[Logprob]:
        """Return a delta's logprobs as the upstream gave them."""
        return delta.logprobs


def new_answer(prepared: Prepared, tools: Tools | None, name: str | None = None) -> Answer | RemoteAnswer:
    """Return the parser for one choice of a local or a remote model. `name` seeds its call ids."""
    return RemoteAnswer() if prepared.is_remote else Answer(prepared, tools, name)


def join_parts(parts: Iterable[Part]) -> list[Part]:
    """Merge neighbouring parts of one kind, except calls and signatures, and drop empty parts."""
    joined: list[Part] = []
    for kind, run in groupby((part for part in parts if part.text), attrgetter("kind")):
        group = list(run)
        if kind in ("call", "signature") or len(group) == 1:
            joined += group
        else:
            logprobs = tuple(entry for part in group for entry in part.logprobs)
            joined.append(Part(kind, "".join(part.text for part in group), logprobs=logprobs))
    return joined
