"""POST /v1/responses. The whole response is the last event of its stream."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

from fastapi import Response

from aviary.api.call import RunOutput
from aviary.api.gate import as_known_error
from aviary.api.openai.errors import error_body
from aviary.api.openai.logprobs import chat_logprobs
from aviary.api.openai.responses_input import ResponsesBody
from aviary.api.openai.wire import Json, event, event_stream, json_response
from aviary.api.routing import CurrentCall, new_router
from aviary.engine.outputs.answer import Answer
from aviary.engine.outputs.tool_calls import Part

router = new_router()


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, call: CurrentCall) -> Response:
    tools = body.read_tools()
    output = await call.start(body.model, body.read_request(tools))
    events = _Builder(body, output, Answer(output.prepared, tools)).events()
    if body.stream:
        return event_stream(_numbered(events), call.service.keep_alive_s)
    async for last in events:  # noqa: B007
        pass
    return json_response(last["response"])


async def _numbered(events: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    numbers = count()
    try:
        async for body in events:
            yield event(body | {"sequence_number": next(numbers)}, body["type"])
    except Exception as error:
        # The flat fields are this protocol's. The envelope beside them is what makes the SDK raise.
        envelope = error_body(as_known_error(error))
        yield event(
            envelope["error"] | envelope | {"type": "error", "sequence_number": next(numbers)}, "error"
        )


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class _Builder:
    """Its events share the growing response, so each must be encoded before the next is made."""

    def __init__(self, body: ResponsesBody, output: RunOutput, answer: Answer) -> None:
        self._output, self._answer = output, answer
        self._items: list[Json] = []
        self._open: Json | None = None
        self._logprobs: list[Json] = []  # Waiting for their text.
        sampling = output.prepared.jobs[0].sampling
        layout = body.text.format
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": layout.model_dump(by_alias=True, exclude_unset=True) | {"type": layout.type}},
            "store": False,
        } | body.model_dump(
            include={"model", "instructions", "max_output_tokens", "metadata"}
            | {"tools", "tool_choice", "parallel_tool_calls"}
        )

    async def events(self) -> AsyncIterator[Json]:
        response = self._response
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        async for _, delta in self._output:
            self._logprobs += chat_logprobs(self._answer.logprobs(delta))
            for part in self._answer.push(delta):
                for body in self._add(part):
                    yield body
        status = response["status"] = "incomplete" if self._answer.finish == "length" else "completed"
        for body in self._close(status):
            yield body
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        prompt, completion = self._output.prepared.prompt_tokens, self._output.completion_tokens
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._output.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": prompt + completion,
        }
        yield {"type": f"response.{status}", "response": response}

    def _add(self, part: Part) -> Iterator[Json]:
        wanted = {"reasoning": "reasoning", "content": "message"}.get(part.kind, "function_call")
        if part.kind == "call" or not self._open or self._open["type"] != wanted:
            yield from self._close("completed")
            yield from self._begin(wanted, part)
        item = self._items[-1]
        logprobs, self._logprobs = self._logprobs, []
        if part.kind == "arguments":
            item["arguments"] += part.text
            yield self._event("function_call_arguments.delta", delta=part.text)
        elif part.kind != "call":
            content = item["content"][0]
            content["text"] += part.text
            extra = {}
            if part.kind == "content":
                content["logprobs"] += logprobs
                extra["logprobs"] = logprobs
            yield self._event(f"{content['type']}.delta", content_index=0, delta=part.text, **extra)

    def _begin(self, kind: str, part: Part) -> Iterator[Json]:
        item: Json
        content: Json | None = None
        if kind == "function_call":
            item = {"id": _new_id("fc"), "call_id": part.call_id, "name": part.text, "arguments": ""}
        elif kind == "reasoning":
            item = {"id": _new_id("rs"), "summary": [], "content": []}
            content = {"type": "reasoning_text", "text": ""}
        else:
            item = {"id": _new_id("msg"), "role": "assistant", "content": []}
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._open = item = item | {"type": kind, "status": "in_progress"}
        self._items.append(item)
        yield {"type": "response.output_item.added", "output_index": len(self._items) - 1, "item": item}
        if content:
            item["content"].append(content)
            yield self._event("content_part.added", content_index=0, part=content)

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        self._open, item["status"] = None, status
        if item["type"] == "function_call":
            yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            content = item["content"][0]
            extra = {"logprobs": content["logprobs"]} if "logprobs" in content else {}
            yield self._event(f"{content['type']}.done", content_index=0, text=content["text"], **extra)
            yield self._event("content_part.done", content_index=0, part=content)
        yield {"type": "response.output_item.done", "output_index": len(self._items) - 1, "item": item}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{name}", **place, **fields}
