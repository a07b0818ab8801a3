"""A response, built event by event. The whole of it is the last event."""

from collections.abc import AsyncIterator, Iterator

from aviary.api.call import Call, RunOutput
from aviary.api.openai.logprobs import chat_logprobs
from aviary.api.responses.body import ResponsesBody
from aviary.api.responses.tools import Toolbox, custom_input
from aviary.api.wire.encoding import Json
from aviary.engine.outputs.answer import Answer
from aviary.engine.outputs.tool_calls import Part
from aviary.engine.request import Logprob

_CALLS = ("function_call", "custom_tool_call")


class ResponseBuilder:
    """Its events share the growing response, so each must be encoded before the next is made."""

    def __init__(
        self, body: ResponsesBody, output: RunOutput, toolbox: Toolbox, call: Call, is_kept: bool
    ) -> None:
        self._output, self._answer = output, Answer(output.prepared, toolbox.tools, call.answer_id)
        self._targets, self._custom_arguments = toolbox.targets, ""
        self._items: list[Json] = []
        self._open: Json | None = None
        self._logprobs: list[Logprob] = []  # Waiting for their text.
        sampling = output.prepared.jobs[0].sampling
        layout, choice = body.text.format, body.tool_choice
        self._response: Json = {
            "id": f"resp_{call.answer_id}",
            "object": "response",
            "model": call.served,
            "created_at": call.created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": layout.model_dump(by_alias=True, exclude_unset=True) | {"type": layout.type}},
            "store": is_kept,
            "tools": [tool.shown() for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "reasoning": {"effort": body.read_thinking().effort, "summary": None},
        } | body.model_dump(
            include={"instructions", "max_output_tokens", "metadata"}
            | {"parallel_tool_calls", "previous_response_id", "truncation"}
        )

    async def events(self) -> AsyncIterator[Json]:
        response = self._response
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        async for _, delta in self._output:
            self._logprobs += self._answer.logprobs(delta)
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
        wanted = {"reasoning": "reasoning", "content": "message"}.get(part.kind, "call")
        if part.kind != "arguments" and (not self._open or self._open["type"] != wanted):
            yield from self._close("completed")
            yield from self._begin(wanted, part)
        item = self._items[-1]
        logprobs, self._logprobs = self._logprobs, []
        if part.kind == "arguments" and item["type"] == "custom_tool_call":
            self._custom_arguments += part.text
        elif part.kind == "arguments":
            item["arguments"] += part.text
            yield self._event("function_call_arguments.delta", delta=part.text)
        elif part.kind != "call":
            content = item["content"][0]
            content["text"] += part.text
            extra = {}
            if part.kind == "content":
                content["logprobs"].values += logprobs
                extra["logprobs"] = chat_logprobs(logprobs)
            yield self._event(f"{content['type']}.delta", content_index=0, delta=part.text, **extra)

    def _begin(self, kind: str, part: Part) -> Iterator[Json]:
        item: Json
        content: Json | None = None
        if kind == "call":
            name, namespace, is_custom = self._targets[part.text]
            kind, text = _CALLS[is_custom], "input" if is_custom else "arguments"
            item = {"id": self._item_id("ctc" if is_custom else "fc"), "call_id": part.call_id, "name": name}
            item |= {text: ""} | ({"namespace": namespace} if namespace else {})
        elif kind == "reasoning":
            item = {"id": self._item_id("rs"), "summary": [], "content": []}
            content = {"type": "reasoning_text", "text": ""}
        else:
            item = {"id": self._item_id("msg"), "role": "assistant", "content": []}
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": chat_logprobs()}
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
        elif item["type"] == "custom_tool_call":
            item["input"], self._custom_arguments = custom_input(self._custom_arguments), ""
            yield self._event("custom_tool_call_input.delta", delta=item["input"])
            yield self._event("custom_tool_call_input.done", input=item["input"])
        else:
            content = item["content"][0]
            extra = {"logprobs": content["logprobs"]} if "logprobs" in content else {}
            yield self._event(f"{content['type']}.done", content_index=0, text=content["text"], **extra)
            yield self._event("content_part.done", content_index=0, part=content)
        yield {"type": "response.output_item.done", "output_index": len(self._items) - 1, "item": item}

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._response['id'].removeprefix('resp_')}{len(self._items):02x}"

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{name}", **place, **fields}
