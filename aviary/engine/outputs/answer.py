"""Splits one chat answer, as it streams, into reasoning, content and tool calls."""

from collections import deque
from collections.abc import Iterable, Iterator

from aviary.engine.outputs.text import split_at_possible_start
from aviary.engine.outputs.tool_calls import Part, ToolCallParser
from aviary.engine.request import Delta, Logprob, Prepared, Tools
from aviary.engine.tool_formats import END_THINK, THINK


class Answer:
    def __init__(self, prepared: Prepared, tools: Tools | None) -> None:
        self.finish: str | None = None
        self.reasoning_tokens = 0
        self._calls = ToolCallParser(prepared.tool_format, tools) if prepared.tool_format and tools else None
        self._stage = "reasoning" if prepared.starts_in_reasoning else "opening"
        self._held = ""
        self._skip_spaces = prepared.starts_in_reasoning
        self._logprobs: deque[Logprob] = deque()
        self._bytes_ahead = 0  # Of the text, past the tokens whose logprobs have gone out.

    def push(self, delta: Delta) -> list[Part]:
        parts = list(self._split(delta.text, last=delta.finish is not None))
        self.reasoning_tokens += delta.reasoning_tokens
        self.finish = delta.finish
        if delta.finish and self._calls:
            parts += self._calls.finish(cut=delta.finish == "length")
            if delta.finish == "stop" and self._calls.calls and not self._calls.is_mid_call:
                self.finish = "tool_calls"
        return join_parts(parts)

    def logprobs(self, delta: Delta) -> list[Logprob]:
        """Return the logprobs of the tokens that the text has reached, so that none betrays a stop string."""
        self._logprobs += (entry for entry in delta.logprobs if entry.shown)
        self._bytes_ahead += len(delta.text.encode())
        reached = []
        while self._logprobs and (self._bytes_ahead > 0 or delta.finish == "length"):
            reached.append(self._logprobs.popleft())
            self._bytes_ahead -= len(reached[-1].piece)
        return reached

    def _split(self, text: str, *, last: bool) -> Iterator[Part]:
        text, self._held = self._held + text, ""
        if self._stage == "opening":
            if text.lstrip().startswith(THINK):
                self._stage, self._skip_spaces, text = "reasoning", True, text.lstrip().removeprefix(THINK)
            elif THINK.startswith(text.lstrip()) and not last:
                self._held = text
                return
            else:
                self._stage = "content"
        if self._stage == "reasoning":
            thought, end, text = self._trim_start(text).partition(END_THINK)
            if end:
                self._stage, self._skip_spaces = "content", True
            elif not last:
                thought, self._held = split_at_possible_start(thought, [END_THINK])
            yield Part("reasoning", thought)
        text = self._trim_start(text)
        yield from self._calls.push(text) if self._calls else [Part("content", text)]

    def _trim_start(self, text: str) -> str:
        if self._skip_spaces:
            text = text.lstrip()
            self._skip_spaces = not text
        return text


def join_parts(parts: Iterable[Part]) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        if joined and joined[-1].kind == part.kind != "call":
            joined[-1] = Part(part.kind, joined[-1].text + part.text)
        elif part.text:
            joined.append(part)
    return joined
