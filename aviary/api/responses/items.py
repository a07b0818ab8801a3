"""A response's input items, read as a chat."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from aviary.api.bodies import Lenient
from aviary.api.openai.messages import CalledFunction, Content, ContentPart, ToolCall, read_content
from aviary.api.responses.tools import function_name
from aviary.api.wire.encoding import Json
from aviary.engine.request import IMAGE_MARK
from aviary.errors import InvalidRequest, UnsupportedParameter

_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
    "reasoning": (),
    # Records of hosted tools, from a conversation that began elsewhere. Later messages tell the rest.
    "web_search_call": (),
    "file_search_call": (),
}


class Item(Lenient):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def check(self, param: str) -> None:
        if self.kind not in _REQUIRED:
            raise UnsupportedParameter(
                f"{param} is of type {self.kind[:50]!r}. The types are: {', '.join(_REQUIRED)}.", param=param
            )
        if missing := [name for name in _REQUIRED[self.kind] if getattr(self, name) is None]:
            raise InvalidRequest(f"{param}.{missing[0]} is required.", param=f"{param}.{missing[0]}")

    def listed(self, name: str) -> Json:
        """As `input_items` shows it."""
        item: Json = (
            {"id": name, "status": "completed"} | self.model_dump(exclude_none=True) | {"type": self.kind}
        )
        if self.kind == "message":
            said = read_content(self.content, "")
            text = IMAGE_MARK.sub("", said["content"]) if "images" in said else said["content"]
            part: Json = {"type": "output_text", "annotations": [], "logprobs": []}
            item["content"] = [
                (part if self.role == "assistant" else {"type": "input_text"}) | {"text": text}
            ]
            images = (
                each
                for each in self.content or ()
                if isinstance(each, ContentPart) and each.type == "input_image"
            )
            item["content"] += [{"detail": "auto"} | each.model_dump(exclude_none=True) for each in images]
        return item


def read_messages(items: Sequence[Item], earlier: int) -> list[Json]:
    """The first `earlier` items are a previous response's."""
    messages: list[Json] = []

    def open_turn(*fields: str) -> Json:
        """The assistant's reasoning, text and calls are one turn, as long as they come in that order."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, fields)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items, -earlier):
        param = f"input[{index}]"
        if item.kind == "message" and item.role == "assistant":
            open_turn("content").update(read_content(item.content, f"{param}.content"))
        elif item.kind == "message":
            role = "system" if item.role == "developer" else item.role
            messages.append({"role": role} | read_content(item.content, f"{param}.content"))
        elif item.kind.endswith("_output"):
            result = read_content(item.output, f"{param}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id} | result)
        elif item.kind in ("function_call", "custom_tool_call"):
            open_turn().setdefault("tool_calls", []).append(_read_call(item))
        elif item.kind == "reasoning" and (thought := _read_thought(item)):
            open_turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = thought
    return messages


def _read_call(item: Item) -> dict[str, Any]:
    arguments = item.arguments if item.kind == "function_call" else json.dumps({"input": item.input})
    function = CalledFunction(name=function_name(item.name or "", item.namespace), arguments=arguments or "")
    return ToolCall(id=item.call_id or "", function=function).for_template()


def _read_thought(item: Item) -> str:
    parts = item.content or item.summary or []
    return parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
