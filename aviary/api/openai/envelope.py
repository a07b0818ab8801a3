"""The frame around the choices of chat and legacy completions, streamed or whole."""

from collections.abc import AsyncIterator
from importlib.metadata import version

from fastapi import Response

from aviary.api.call import Call, RunOutput
from aviary.api.gate import as_known_error
from aviary.api.openai.errors import error_body
from aviary.api.openai.fields import CompletionBody
from aviary.api.wire.encoding import Json
from aviary.api.wire.events import EventStream, event

_FINGERPRINT = f"aviary-{version('aviary-serve')}"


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
        return EventStream(self._events(self._head | {"object": kind}, choices), self._keep_alive_s)

    async def _events(self, head: Json, choices: AsyncIterator[Json]) -> AsyncIterator[bytes]:
        progress = self._output.progress
        if self._options.include_usage:
            head["usage"] = None
        try:
            async for choice in choices:
                head["choices"] = [choice]
                if self._options.continuous_usage_stats:
                    head["usage"] = self._usage()
                for piece in event(head, None, progress):
                    yield piece
        except Exception as error:
            yield b"".join(event(error_body(as_known_error(error))))
            return
        last = head | {"choices": [], "usage": self._usage()}
        yield b"".join(
            [*(event(last, None, progress) if self._options.include_usage else ()), b"data: [DONE]\n\n"]
        )

    def _usage(self) -> Json:
        prompt, completion = self._output.prepared.prompt_tokens, self._output.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._output.cached_tokens},
        }
