"""The frame around the choices of chat and legacy completions, streamed or whole."""

from collections.abc import AsyncIterator, Callable
from importlib.metadata import version

from fastapi import Response

from aviary.api.call import Call
from aviary.api.chat_output import Usage
from aviary.api.openai.errors import error_body
from aviary.api.openai.fields import CompletionBody
from aviary.api.wire.encoding import Json
from aviary.api.wire.events import DONE, EventStream, Framing
from aviary.api.wire.positions import Progress

_FINGERPRINT = f"aviary-{version('aviary-serve')}"
_FRAMING = Framing(error_body, ending=DONE)


class Envelope:
    """Adds the id, model and usage around a completion's choices."""

    def __init__(self, id_prefix: str, body: CompletionBody, call: Call, count: Callable[[], Usage]) -> None:
        """Prepare the response's common fields. `count` returns the token usage so far."""
        self._head = {"id": f"{id_prefix}-{call.answer_id}", "created": call.created, "model": call.served}
        self._head["system_fingerprint"] = _FINGERPRINT
        self._options, self._count, self._keep_alive_s = body.stream_options, count, call.service.keep_alive_s

    def whole(self, kind: str, choices: list[Json]) -> Json:
        """Return an unstreamed response body. `kind` is its `object` field."""
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def stream(self, kind: str, choices: AsyncIterator[Json], progress: Progress | None) -> Response:
        """Return an SSE response with a chunk for each of `choices`, and the usage if it was asked for.

        `kind` is each chunk's `object` field. With `progress`, events get ids for resuming the stream.
        """
        chunks = self._chunks(self._head | {"object": kind}, choices)
        return EventStream(chunks, _FRAMING, self._keep_alive_s, progress)

    async def _chunks(self, chunk: Json, choices: AsyncIterator[Json]) -> AsyncIterator[Json]:
        """Yield `chunk` with each of the choices in turn, and with usage as `stream_options` asks."""
        if self._options.include_usage:
            chunk["usage"] = None
        async for choice in choices:
            chunk["choices"] = [choice]
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            yield chunk
        if self._options.include_usage:
            yield chunk | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        """Return the token counts so far, as OpenAI's `usage` object."""
        usage = self._count()
        details = {"reasoning_tokens": usage.reasoning}
        if usage.predicted:
            details["accepted_prediction_tokens"] = usage.accepted
            details["rejected_prediction_tokens"] = usage.predicted - usage.accepted
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": details,
        }
