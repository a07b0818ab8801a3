"""Builds a response event by event. The last event holds the whole of it."""

import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress

from aviary.api.call import Call
from aviary.api.chat_output import ChatOutput
from aviary.api.openai.errors import error_body
from aviary.api.openai.logprobs import chat_logprobs
from aviary.api.openai.tools import Function, custom_input
from aviary.api.responses.body import ResponsesBody
from aviary.api.responses.compaction import pack
from aviary.api.responses.items import SIGNATURE_PREFIX, Item, TextFormat
from aviary.api.responses.tools import ToolTarget
from aviary.api.wire.encoding import Json
from aviary.engine.request import Part
from aviary.errors import AviaryError

PREFIX = "resp_"
_REPEATED = {
    *("background", "instructions", "max_output_tokens", "max_tool_calls", "metadata"),
    *("parallel_tool_calls", "previous_response_id", "truncation"),
}
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ITEM_TYPES = {"reasoning": "reasoning", "content": "message"}


def error_event(error: AviaryError) -> Json:
    """Return an error as a stream's `error` event."""
    # The flat fields are this protocol's. The envelope beside them is what makes the SDK raise.
    envelope = error_body(error)
    return {**envelope["error"], "type": "error", **envelope}


def as_failed(response: Json, message: str) -> Json:
    """Return a copy of a response with the status `failed` and this error message."""
    return response | {"status": "failed", "error": {"code": "server_error", "message": message}}


class ResponseBuilder:
    """Builds a Responses API object from a chat's output, and yields its stream events.

    The events refer to the growing response, so each must be encoded before the next is made.
    """

    def __init__(
        self, body: ResponsesBody, output: ChatOutput, targets: Mapping[str, ToolTarget], call: Call
    ) -> None:
        """Start an empty response that echoes `body`. `targets` maps function names to their tools."""
        self._output, self._targets, self._wants_summary = output, targets, bool(body.summary)
        self._items: list[Json] = []
        self._open: Json | None = None
        # A call whose item can be written only once all its arguments are known.
        self._held_call: tuple[ToolTarget, str] | None = None
        self._held_arguments: list[str] = []
        sampling, choice = output.sampling, body.tool_choice
        self.response: Json = {
            "id": PREFIX + call.answer_id,
            "object": "response",
            "model": call.served,
            "created_at": call.created,
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": self.usage(),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "top_logprobs": body.top_logprobs or 0,
            "text": {"format": _describe_format(body.text.format)},
            "store": call.keeps_answers and body.store is not False,
            "tools": [tool.shown() for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "reasoning": {"effort": body.read_thinking().effort, "summary": body.summary},
            "prompt_cache_key": body.prompt_cache_key or None,
            "safety_identifier": None,
            "service_tier": "default",
        } | body.model_dump(include=_REPEATED)

    async def events(self) -> AsyncIterator[Json]:
        """Read the chat's output into `response`, and yield the events from its creation to its end."""
        response, finish = self.response, None
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        async for delta in self._output:
            finish = delta.finish
            for part in delta.parts:
                for event in self._add_part(part):
                    yield event
        for event in self._finish(_INCOMPLETE_REASONS.get(finish or "")):
            yield event
        response["usage"] = self.usage()
        yield {"type": f"response.{response['status']}", "response": response}

    def failed_event(self, error: AviaryError) -> Json:
        """Return the `response.failed` event, with the output so far."""
        return {"type": "response.failed", "response": as_failed(self.stopped(), str(error))}

    def stopped(self) -> Json:
        """Return a snapshot of an interrupted response, with its open item marked incomplete."""
        if self._open:
            self._open["status"] = "incomplete"
        return self.response | {"usage": self.usage()}

    def usage(self) -> Json:
        """Return the token counts so far, as this API's `usage` object."""
        usage = self._output.usage()
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }

    def _finish(self, cut_by: str | None) -> Iterator[Json]:
        """Close the last item, and set the final status. `cut_by` is why it is incomplete, if it is."""
        yield from self._close_item("incomplete" if cut_by else "completed")
        if cut_by:
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": cut_by}}
        else:
            self.response |= {"status": "completed", "completed_at": int(time.time())}

    def _add_part(self, part: Part) -> Iterator[Json]:
        """Add a part to the open output item or to a new one, and yield the events for it."""
        if part.kind == "call":
            yield from self._close_item("completed")
            yield from self._begin_call(self._target_of(part.text), part.call_id)
        elif part.kind == "signature":
            if not self._open or self._open["type"] != "reasoning":
                yield from self._close_item("completed")
                yield from self._begin_text("reasoning")
            self._items[-1]["encrypted_content"] = SIGNATURE_PREFIX + part.text
            yield from self._close_item("completed")
        elif part.kind == "arguments" and self._held_call:
            self._held_arguments.append(part.text)
        elif part.kind == "arguments":
            self._items[-1]["arguments"] += part.text
            yield self._event("function_call_arguments.delta", delta=part.text)
        else:
            if not self._open or self._open["type"] != _ITEM_TYPES[part.kind]:
                yield from self._close_item("completed")
                yield from self._begin_text(_ITEM_TYPES[part.kind])
            [content] = self._items[-1]["content"]
            content["text"] += part.text
            scores = {}
            if part.kind == "content":
                content["logprobs"].values += part.logprobs
                scores["logprobs"] = chat_logprobs(part.logprobs)
            yield self._event(f"{content['type']}.delta", content_index=0, delta=part.text, **scores)

    def _target_of(self, name: str) -> ToolTarget:
        """Return the tool behind a function name, or a plain function for a name that is not known.

        A remote model may call a function that does not exist.
        """
        return self._targets.get(name) or ToolTarget(Function.model_construct(name=name), "function", name)

    def _begin_text(self, kind: str) -> Iterator[Json]:
        """Open a "reasoning" or "message" item with one empty text part, and yield its events."""
        content: Json
        if kind == "reasoning":
            yield self._begin_item("rs", {"type": kind, "summary": [], "content": []})
            content = {"type": "reasoning_text", "text": ""}
        else:
            yield self._begin_item("msg", {"type": kind, "role": "assistant", "content": []})
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": chat_logprobs()}
        self._items[-1]["content"].append(content)
        yield self._event("content_part.added", content_index=0, part=content)

    def _begin_call(self, target: ToolTarget, call_id: str) -> Iterator[Json]:
        """Begin a tool call. A custom or built-in tool's arguments are held until they are complete."""
        named = {"call_id": call_id, "name": target.name}
        named |= {"namespace": target.namespace} if target.namespace else {}
        if target.type == "function":
            yield self._begin_item("fc", {"type": "function_call", "arguments": ""} | named)
            return
        self._held_call, self._held_arguments = (target, call_id), []
        if target.type == "custom":
            yield self._begin_item("ctc", {"type": "custom_tool_call", "input": ""} | named)

    def _begin_item(self, id_prefix: str, fields: Json) -> Json:
        """Append a new open output item, and return its `output_item.added` event."""
        name = f"{id_prefix}_{self.response['id'].removeprefix(PREFIX)}{len(self._items):02x}"
        self._open = item = {"id": name, "status": "in_progress"} | fields
        self._items.append(item)
        return {"type": "response.output_item.added", "output_index": len(self._items) - 1, "item": item}

    def _close_item(self, status: str) -> Iterator[Json]:
        """Finish the output item in progress, if any, with `status`, and yield its closing events."""
        if self._held_call:
            (target, call_id), self._held_call = self._held_call, None
            yield from self._write_held_call(target, call_id, "".join(self._held_arguments))
        if not (item := self._open):
            return
        self._open = None
        # A built-in call's item exists only if the call is whole.
        item["status"] = status if "name" in item or "content" in item else "completed"
        if item["type"] == "function_call":
            yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        elif "content" in item:
            [content] = item["content"]
            scores = {"logprobs": content["logprobs"]} if "logprobs" in content else {}
            yield self._event(f"{content['type']}.done", content_index=0, text=content["text"], **scores)
            yield self._event("content_part.done", content_index=0, part=content)
            if item["type"] == "reasoning" and self._wants_summary:
                yield from self._write_summary(item, content["text"])
        yield {"type": "response.output_item.done", "output_index": len(self._items) - 1, "item": item}

    def _write_held_call(self, target: ToolTarget, call_id: str, arguments: str) -> Iterator[Json]:
        """Add a custom or built-in tool call to the output once all its `arguments` are known.

        Yield its stream events. A built-in call whose arguments are not a JSON object is dropped.
        """
        if not (built_in := target.built_in):
            text = self._items[-1]["input"] = custom_input(arguments)
            yield self._event("custom_tool_call_input.delta", delta=text)
            yield self._event("custom_tool_call_input.done", input=text)
            return
        parsed = None
        with suppress(ValueError, RecursionError):  # A call that was cut short cannot be run.
            parsed = json.loads(arguments)
        if isinstance(parsed, dict):
            fields = {"type": built_in.call_type, "call_id": call_id} | built_in.write_call(parsed)
            yield self._begin_item("tc", fields)

    def _write_summary(self, item: Json, text: str) -> Iterator[Json]:
        """Emit the reasoning text as its own summary, since many clients show only the summary."""
        item["summary"].append(part := {"type": "summary_text", "text": ""})
        yield self._event("reasoning_summary_part.added", summary_index=0, part=part)
        part["text"] = text
        yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)
        yield self._event("reasoning_summary_text.done", summary_index=0, text=text)
        yield self._event("reasoning_summary_part.done", summary_index=0, part=part)

    def _event(self, name: str, /, **fields: object) -> Json:
        """Return a stream event of the type `response.{name}`, about the last output item, with `fields`."""
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{name}", **place, **fields}


class CompactionBuilder(ResponseBuilder):
    """Builds a response whose one item holds the model's summary of the conversation."""

    def __init__(self, body: ResponsesBody, output: ChatOutput, retained: Sequence[Item], call: Call) -> None:
        """Create the builder. The `retained` items are stored verbatim beside the summary."""
        super().__init__(body, output, {}, call)
        self._retained, self._summary = retained, list[str]()

    def _add_part(self, part: Part) -> Iterator[Json]:
        """Collect the summary's text, and yield no event for it."""
        if part.kind == "content":
            self._summary.append(part.text)
        return iter(())

    def _finish(self, cut_by: str | None) -> Iterator[Json]:
        """Pack the summary into a compaction item, and complete the response."""
        content = pack("".join(self._summary).strip(), self._retained)
        yield self._begin_item("cmp", {"type": "compaction", "encrypted_content": content})
        yield from super()._finish(None)  # A summary cut off at max_tokens is still usable.


def _describe_format(layout: TextFormat) -> Json:
    """Return the request's `text.format`, as the response echoes it."""
    if layout.type != "json_schema":
        return {"type": layout.type}
    return layout.model_dump(by_alias=True) | {
        "description": layout.description or "",
        "strict": bool(layout.strict),
    }
