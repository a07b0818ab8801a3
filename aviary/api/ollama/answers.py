"""Formats an answer as Ollama's stream chunks, or as its single response object."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from datetime import UTC, datetime

from pydantic_core import from_json

from aviary.api.call import RunOutput
from aviary.api.chat_output import AnswerDelta, Usage
from aviary.api.openai.logprobs import chat_logprobs
from aviary.api.wire.encoding import Json
from aviary.engine.request import Logprob, Part
from aviary.errors import UpstreamFailed


def timestamp(seconds: float | None = None) -> str:
    """Format a Unix time, by default the present, as RFC 3339 in UTC."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


async def as_answer(output: RunOutput) -> AsyncIterator[AnswerDelta]:
    """Yield a plain completion's deltas as a chat's `AnswerDelta`s, with all text as content."""
    async for _, delta in output:
        shown = [entry for entry in delta.logprobs if entry.shown]
        yield AnswerDelta(0, [Part("content", delta.text)] * bool(delta.text), shown, delta.finish)


class AnswerWriter:
    """Turns answer deltas into the responses of /api/chat or /api/generate."""

    def __init__(self, model: str, began_ns: int, *, is_chat: bool) -> None:
        """Start timing an accepted request. `began_ns` is when it arrived, on the monotonic clock."""
        self._model, self._is_chat = model, is_chat
        self._began_ns, self._accepted_ns, self._first_token_ns = began_ns, time.monotonic_ns(), 0
        self._texts: dict[str, list[str]] = {"content": [], "reasoning": [], "arguments": []}
        self._logprobs: list[Logprob] = []
        self._calls: list[Json] = []  # Complete tool calls that are not yet sent.
        self._open_call: Part | None = None
        self._call_count = 0

    async def chunks(
        self, answer: AsyncIterator[AnswerDelta], usage: Callable[[], Usage]
    ) -> AsyncIterator[Json]:
        """Yield a chunk for each delta that has output, and a last one with the counts and timings."""
        async for delta in answer:
            self._buffer_delta(delta)
            if self._texts["content"] or self._texts["reasoning"] or self._calls:
                yield self.take_chunk()
        yield self.take_chunk() | self._final_fields(delta, usage())

    async def whole(self, answer: AsyncIterator[AnswerDelta], usage: Callable[[], Usage]) -> Json:
        """Wait for the whole answer, and return it as one object with the counts and timings."""
        async for delta in answer:
            self._buffer_delta(delta)
        return self.take_chunk() | self._final_fields(delta, usage())

    def take_chunk(self) -> Json:
        """Return an Ollama stream chunk with the text and tool calls buffered so far, and clear them."""
        content, thinking = "".join(self._texts["content"]), "".join(self._texts["reasoning"])
        self._texts["content"], self._texts["reasoning"] = [], []
        fields: Json = {"thinking": thinking} if thinking else {}
        if self._is_chat:
            calls, self._calls = {"tool_calls": self._calls} if self._calls else {}, []
            fields = {"message": {"role": "assistant", "content": content} | fields | calls}
        else:
            fields["response"] = content
        if self._logprobs:
            fields["logprobs"], self._logprobs = chat_logprobs(self._logprobs), []
        return {"model": self._model, "created_at": timestamp(), **fields, "done": False}

    def _buffer_delta(self, delta: AnswerDelta) -> None:
        """Add a delta's text, logprobs and tool calls to the buffers of the next chunk."""
        self._first_token_ns = self._first_token_ns or time.monotonic_ns()
        self._logprobs += delta.logprobs
        for part in delta.parts:
            if part.kind == "call":
                self._close_call(is_cut=False)
                self._open_call = part
            elif part.kind in self._texts:
                self._texts[part.kind].append(part.text)
        if delta.finish:
            self._close_call(is_cut=delta.finish != "tool_calls")

    def _close_call(self, *, is_cut: bool) -> None:
        """Parse the open tool call's arguments, and queue the call for the next chunk.

        If they are not a JSON object, raise UpstreamFailed, or drop the call if generation was cut short
        (`is_cut`).
        """
        if not (call := self._open_call):
            return
        text, arguments = "".join(self._texts["arguments"]), None
        self._open_call, self._texts["arguments"] = None, []
        with suppress(ValueError):
            arguments = from_json(text, allow_inf_nan=False)
        if isinstance(arguments, dict):
            function = {"index": self._call_count, "name": call.text, "arguments": arguments}
            self._calls.append({"id": call.call_id, "function": function})
            self._call_count += 1
        elif not is_cut:
            raise UpstreamFailed(f"The model called {call.text} with arguments that are no JSON object.")

    def _final_fields(self, last: AnswerDelta, usage: Usage) -> Json:
        """Return the last chunk's fields: the finish reason, the token counts and the durations."""
        now = time.monotonic_ns()
        # Clients divide the counts by these, and a remote model's whole answer takes no time once it is here.
        prompt_ns, output_ns = (
            max(self._first_token_ns - self._accepted_ns, 1),
            max(now - self._first_token_ns, 1),
        )
        return {
            "done": True,
            "done_reason": "stop" if last.finish == "tool_calls" else last.finish,
            "total_duration": now - self._began_ns,
            "load_duration": self._accepted_ns - self._began_ns,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": prompt_ns,
            "eval_count": usage.completion,
            "eval_duration": output_ns,
        }
