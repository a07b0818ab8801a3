"""The frame around the choices of chat and legacy completions, streamed or whole."""

import time
from collections.abc import AsyncIterator

from fastapi import Response

from aviary.api.archive import new_id
from aviary.api.call import Call, RunOutput
from aviary.api.gate import as_known_error
from aviary.api.openai.errors import error_body
from aviary.api.openai.fields import CompletionBody
from aviary.api.openai.wire import Json, event, event_stream


class Envelope:
    def __init__(self, id_prefix: str, body: CompletionBody, output: RunOutput) -> None:
        self._head = {
            "id": new_id(f"{id_prefix}-"),
            "created": int(time.time()),
            "model": body.model,
        }
        self._options, self._output = body.stream_options, output

    def whole(self, kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def stream(self, kind: str, choices: AsyncIterator[Json], call: Call) -> Response:
        return event_stream(self._events(self._head | {"object": kind}, choices), call.service.keep_alive_s)

    async def _events(self, head: Json, choices: AsyncIterator[Json]) -> AsyncIterator[bytes]:
        if self._options.include_usage:
            head["usage"] = None
        try:
            async for choice in choices:
                running = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
                yield event(head | {"choices": [choice]} | running)
        except Exception as error:
            yield event(error_body(as_known_error(error)))
            return
        usage = event(head | {"choices": [], "usage": self._usage()}) if self._options.include_usage else b""
        yield usage + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt, completion = self._output.prepared.prompt_tokens, self._output.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._output.cached_tokens},
        }
