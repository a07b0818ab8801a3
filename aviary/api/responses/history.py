"""Reads a conversation's items as chat messages, and as changes to the request's settings."""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from aviary.api.notices import leave_out
from aviary.api.openai.messages import ContentPart, parse_arguments, read_content, tool_call
from aviary.api.responses.client_tools import CLIENT_CALLS
from aviary.api.responses.compaction import SUMMARY_INTRODUCTION, unpack
from aviary.api.responses.items import LEFT_OUT, SIGNATURE_PREFIX, Item, TextFormat
from aviary.api.responses.tools import Toolbox, ToolUpdate, function_name
from aviary.api.wire.encoding import Json
from aviary.engine.request import Effort
from aviary.errors import InvalidRequest

# A hosted tool's record has its call and its result in one item. These are its fields for each.
_HOSTED = {
    "web_search_call": ("action", "results"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
    "mcp_call": ("arguments", "output"),
}


class History:
    """Converts input items to chat messages, and applies their tool changes to `toolbox`."""

    def __init__(self, items: Sequence[Item], earlier: int, toolbox: Toolbox) -> None:
        """Convert all the items to `messages`, and note the `effort` and `format` that they set.

        The first `earlier` items come from a previous response, which only shifts the indexes in errors.
        """
        self.messages: list[Json] = []
        self.effort: Effort | None = None
        self.format: TextFormat | None = None
        self.lasting: list[Item] = []  # The instructions and settings, which a summary does not replace.
        self.asked: list[Item] = []  # The user's messages.
        self._toolbox = toolbox
        for index, item in enumerate(items, -earlier):
            self._read_item(item, f"input[{index}]")

    def _read_item(self, item: Item, param: str) -> None:
        """Add one item to the messages or the settings, by its type. `param` is its path, for errors."""
        match item.kind:
            case "message":
                self._read_message(item, param)
            case "reasoning":
                self._read_reasoning(item)
            case "current_time_reminder":
                self.messages.append({"role": "system", "content": f"The time is {item.current_time}."})
            case "additional_tools" | "configuration_update":
                self._read_settings(item, param)
            case "tool_search_output":
                self._read_found_tools(item, param)
            case "compaction":
                self._read_compaction(item, param)
            case "compaction_trigger":
                pass  # The route acts on one that ends the input.
            case kind if kind in LEFT_OUT:
                leave_out(f"input:{kind}")
            case kind if kind in _HOSTED:
                self._read_hosted_call(item, param)
            case kind if kind.endswith("_output"):
                self._add_result(item, _read_result(item, param))
            case _:
                self._add_call(item, *_read_call(item))

    def _assistant_turn(self, *later_fields: str) -> Json:
        """Return the last message if it is the assistant's and has none of `later_fields`, or append one.

        So reasoning, text and tool calls share one assistant message if they come in that order.
        """
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later_fields)):
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _add_call(self, item: Item, name: str, arguments: Any) -> None:
        """Add a tool call to the current assistant message, starting one if needed."""
        call = tool_call(item.call_id or item.id or "", name, arguments)
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def _add_result(self, item: Item, content: Json) -> None:
        """Append a `tool` message with `content`, as the result of the item's call."""
        named = {"name": function_name(item.name, item.namespace)} if item.name else {}
        self.messages.append(
            {"role": "tool", "tool_call_id": item.call_id or item.id or ""} | named | content
        )

    def _read_message(self, item: Item, param: str) -> None:
        """Add a message item as an assistant, user or system message."""
        content = read_content(item.content, f"{param}.content")
        if item.role == "assistant":
            self._assistant_turn("content").update(content)
        elif item.role == "user":
            self.messages.append({"role": "user"} | content)
            self.asked.append(item)
        else:
            self.messages.append({"role": "system"} | content)
            self.lasting.append(item)

    def _read_reasoning(self, item: Item) -> None:
        """Add a reasoning item's text, and any remote provider's signature, to the assistant's message."""
        parts = item.content or item.summary or []
        thought = parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
        if (signed := item.encrypted_content or "").startswith(SIGNATURE_PREFIX):
            turn = self._assistant_turn("content", "tool_calls")
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
            turn.setdefault("signed_thoughts", []).append((thought, signed.removeprefix(SIGNATURE_PREFIX)))
            return
        if thought:
            self._assistant_turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = thought
        if signed:
            leave_out("input.encrypted_content")

    def _read_settings(self, item: Item, param: str) -> None:
        """Apply an item that changes the tools, the reasoning effort or the output format."""
        self.lasting.append(item)
        if isinstance(item.tools, ToolUpdate):
            self._toolbox.update(item.tools, f"{param}.tools")
        elif item.tools:
            self._toolbox.add(item.tools, f"{param}.tools")
        self.effort = (item.reasoning and item.reasoning.effort) or self.effort
        self.format = item.text.format if item.text else self.format

    def _read_found_tools(self, item: Item, param: str) -> None:
        """Offer the tools that a tool search found, and tell the model their names."""
        found = item.tools if isinstance(item.tools, list) else []
        names = self._toolbox.add(found, f"{param}.tools")
        self.lasting.append(Item(type="additional_tools", tools=found))
        self._add_result(item, {"content": f"These tools can now be called: {', '.join(names) or 'none'}."})

    def _read_hosted_call(self, item: Item, param: str) -> None:
        """Add a past call of a tool that OpenAI ran, such as web search, as a tool call and its result.

        One with no result is dropped, and reported as ignored.
        """
        asked, answered = _HOSTED[item.kind]
        result = getattr(item, answered) or item.error
        if not result:  # The messages that follow tell what came of it.
            return leave_out(f"input:{item.kind}")
        if item.kind == "mcp_call":
            item = item.model_copy(update={"namespace": item.server_label})
            self._add_call(item, *_read_call(item))
        else:
            self._add_call(item, item.kind.removesuffix("_call"), {asked: getattr(item, asked)})
        return self._add_result(item, _read_output(result, f"{param}.{answered}"))

    def _read_compaction(self, item: Item, param: str) -> None:
        """Replace the messages so far with a `compaction` item's summary and the items packed with it.

        System messages and unanswered user messages stay. Another service's item is reported as ignored.
        """
        if not (packed := unpack(item.encrypted_content or "")):  # Another service made it.
            return leave_out("input:compaction")
        unanswered = takewhile(lambda message: message["role"] in ("user", "system"), reversed(self.messages))
        answered = len(self.messages) - len(list(unanswered))
        self.messages[:answered] = [
            message for message in self.messages[:answered] if message["role"] == "system"
        ]
        for retained in packed.items:
            retained.check(param)
            if retained.kind in ("compaction", "item_reference"):
                raise InvalidRequest(f"{param}.encrypted_content has been changed.", param=param)
            self._read_item(retained, param)
        return self.messages.append({"role": "user", "content": SUMMARY_INTRODUCTION + packed.summary})


def _read_call(item: Item) -> tuple[str, Any]:
    """Return the function name and arguments by which the model sees a tool call item."""
    if tool := CLIENT_CALLS.get(item.kind):
        return tool.name, tool.read_arguments(item.as_sent())
    name = function_name(item.name or item.kind.removesuffix("_call"), item.namespace)
    if item.kind == "custom_tool_call":
        return name, {"input": item.input}
    if item.kind == "program":
        return name, {"code": item.code}
    return name, parse_arguments(item.arguments)


def _read_result(item: Item, param: str) -> Json:
    """Return a tool output item as a message's content. A screenshot becomes an image."""
    if item.kind == "apply_patch_call_output":
        return {"content": ": ".join(map(str, filter(None, [item.status, item.output])))}
    if item.kind == "computer_call_output" and isinstance(shot := item.output, dict):
        sources = {key: value for key in ("image_url", "file_id") if isinstance(value := shot.get(key), str)}
        parts = [ContentPart.model_validate({"type": "input_image"} | sources)] if sources else []
        return read_content(parts, f"{param}.output")
    return _read_output(item.result if item.kind == "program_output" else item.output, f"{param}.output")


def _read_output(output: Any, param: str) -> Json:
    """Read a text or a list of parts as a message's content, and anything else as its JSON."""
    is_parts = isinstance(output, list) and all(isinstance(part, ContentPart) for part in output)
    if is_parts or isinstance(output, str):
        return read_content(output, param)
    return {"content": json.dumps(output, ensure_ascii=False)}
