"""Builds an Anthropic message and the stream events that describe it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from pydantic_core import from_json

from aviary.api.chat_output import ChatOutput
from aviary.api.wire.encoding import Json
from aviary.engine.request import Part, own_signature

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_BLOCKS = {"reasoning": "thinking", "signature": "thinking", "content": "text", "call": "tool_use"}
_NO_ENDING: Json = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))


class MessageBuilder:
    """Builds an Anthropic message from a chat's output, and yields its stream events.

    The events refer to the growing message, so each must be encoded before the next is made.
    """

    def __init__(self, name: str, model: str, output: ChatOutput) -> None:
        """Start an empty message. `name` is its id, and `model` the model that it names."""
        self._output = output
        self._blocks: list[Json] = []
        self._arguments = ""
        self.message: Json = {
            "id": name,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
        } | _NO_ENDING

    async def events(self) -> AsyncIterator[Json]:
        """Read the chat's output into `message`, and yield the events up to `message_stop`."""
        message = self.message
        async for delta in self._output:
            if "usage" not in message:  # Only the first token tells how much of the prompt was cached.
                message["usage"] = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
                yield {"type": "message_start", "message": message}
            for part in delta.parts:
                for event in self._add_part(part):
                    yield event
        for event in self._close_block():
            yield event
        stop = delta.stop_string if delta.finish == "stop" else None
        reason = "stop_sequence" if stop else _STOP_REASONS[delta.finish or ""]
        ending = _NO_ENDING | {"stop_reason": reason, "stop_sequence": stop}
        message |= ending | {"usage": self._usage()}
        yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _usage(self) -> Json:
        """Return the token counts so far, as Anthropic's `usage` object."""
        usage = self._output.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_creation": None,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
            "server_tool_use": None,
            "service_tier": "standard",
            "inference_geo": None,
        }

    def _add_part(self, part: Part) -> Iterator[Json]:
        """Add a piece of text, reasoning or a tool call to the message, and yield its stream events."""
        if part.kind == "arguments":
            self._arguments += part.text
            yield self._delta_event(type="input_json_delta", partial_json=part.text)
            return
        kind = _BLOCKS[part.kind]
        last = self._blocks[-1] if self._blocks else {}
        if kind == "tool_use" or last.get("type") != kind or last.get("signature"):
            yield from self._close_block()
            fields: dict[str, Json] = {
                "thinking": {"thinking": "", "signature": ""},
                "text": {"text": "", "citations": []},
                "tool_use": {
                    "id": part.call_id.replace("call_", "toolu_")
                    if self._output.has_own_ids
                    else part.call_id,
                    "name": part.text,
                    "input": {},
                    "caller": {"type": "direct"},
                },
            }
            self._blocks.append(block := {"type": kind} | fields[kind])
            yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}
        if part.kind == "signature":
            self._blocks[-1]["signature"] = part.text
        elif kind != "tool_use":
            self._blocks[-1][kind] += part.text
            yield self._delta_event(type=f"{kind}_delta", **{kind: part.text})

    def _close_block(self) -> Iterator[Json]:
        """Finish the last content block, with its signature or parsed input, and yield its last events."""
        if not self._blocks:
            return
        block = self._blocks[-1]
        if block["type"] == "thinking":  # Clients drop a block that has no signature.
            block["signature"] = block["signature"] or own_signature(block["thinking"])
            yield self._delta_event(type="signature_delta", signature=block["signature"])
        elif block["type"] == "tool_use":
            arguments, self._arguments = self._arguments, ""
            with suppress(ValueError, RecursionError):  # A call that was cut short has no input.
                block["input"] = (
                    given if isinstance(given := from_json(arguments, allow_inf_nan=False), dict) else {}
                )
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta_event(self, **delta: str) -> Json:
        """Return a `content_block_delta` event for the last content block."""
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}
