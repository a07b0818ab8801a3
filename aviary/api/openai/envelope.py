"""The frame around the choices of chat and legacy completions, streamed or whole."""

from collections.abc import AsyncIterator
from importlib.metadata import version

from fastapi import Response

from aviary.api.call import Call, RunOutput
from aviary.api.openai.errors import error_body
from aviary.api.openai.fields import CompletionBody
from aviary.api.wire.encoding import Json
from aviary.api.wire.events import EventStream, Framing

_FINGERPRINT = f"aviary-{version('aviary-serve')}"
_FRAMING = Framing(error_body, ending=b"data: [DONE]\n\n")


class Envelope:
    def __init__(self, id_prefix: str, body: CompletionBody, output: RunOutput, call: Call) -> None:
        self._head = {"id": f"{id_prefix}-{call.answer_id}", "created": call.created, "model": call.served}
        self._head["system_fingerprint"] = _FINGERPRINT
        self._options, self._output, self._keep_alive_s = (
            body.stream_options,
            output,
            call.service.keep_alive_s,
        )

    def whole(self, kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def stream(self, kind: str, choices: AsyncIterator[Json]) -> Response:
        chunks = self._chunks(self._head | {"object": kind}, choices)
        return EventStream(chunks, _FRAMING, self._keep_alive_s, self._output.progress)

    async def _chunks(self, chunk: Json, choices: AsyncIterator[Json]) -> AsyncIterator[Json]:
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
        prompt, completion = self._output.prepared.prompt_tokens, self._output.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._output.cached_tokens},
        }
