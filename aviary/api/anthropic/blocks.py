"""Reads Anthropic's turns and their content blocks as chat messages."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from aviary.api.anthropic.tools import Toolbox, ToolChange
from aviary.api.bodies import Lenient
from aviary.api.images import FILE_SCHEME
from aviary.api.notices import leave_out
from aviary.api.openai.messages import join_content, tool_call
from aviary.api.wire.encoding import Json
from aviary.engine.request import Effort, image_mark, own_signature
from aviary.errors import InvalidRequest, UnsupportedParameter

# Claude Code's billing line changes with every request, so it would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
# Block types that no local model can use. They are dropped, and a response header lists them.
_LEFT_OUT = ("redacted_thinking", "mcp_tool_listing", "fallback")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")

Images = dict[str, str]  # Maps each image's placeholder in the text to its source.


class Source(Lenient):
    PLACE: ClassVar[str] = "messages.content.source"

    type: str = ""
    media_type: str = ""
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: "Blocks | None" = None


class Block(Lenient):
    """The fields of all types in one class, so that a mistake gets one error and not one for each type."""

    PLACE: ClassVar[str] = "messages.content"

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    # Images, documents and search results.
    source: Source | str = ""
    title: str = ""
    context: str = ""
    # Calls.
    id: str = ""
    name: str = ""
    server_name: str = ""
    input: Any = None
    # Results.
    tool_use_id: str = ""
    content: "Blocks" = ""
    record: Any = None  # A hosted tool's result, or a browser's state.
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"
    # Tools.
    tool_name: str = ""
    tool: ToolChange | None = None
    tool_changes: "Annotated[list[Block], Field(fail_fast=True)] | None" = None

    @model_validator(mode="before")
    @classmethod
    def _extract_record(cls, given: Any) -> Any:
        """Move a hosted tool's result or a browser's state into `record`, to show the model as JSON."""
        kind = str(given.get("type")) if isinstance(given, dict) else ""
        if kind == "browser_state":
            state = dict.fromkeys(("tabs", "state_changes"))
            return given | state | {"record": {key: given.get(key) for key in state}}
        if kind.endswith("_tool_result") and kind != "mcp_tool_result":
            return given | {"content": "", "record": given.get("content")}
        return given

    def as_text(self, param: str, images: Images | None = None) -> str:
        """Return the block as prompt text, or raise UnsupportedParameter for a type that has none.

        An image becomes a placeholder and is added to `images`, or is refused if that is None. Claude Code's
        billing line gives "".
        """
        match self.type:
            case "text":
                return "" if self.text.startswith(_BILLING) else self.text
            case "image" if images is not None:
                source = self._image_source(param)
                images[mark := image_mark(source)] = source
                return mark
            case "document":
                return _join_lines(self.title, self.context, self._document_text(param, images))
            case "search_result":
                origin = self.source if isinstance(self.source, str) else ""
                return _join_lines(self.title, origin, text_of(self.content, f"{param}.content"))
            case "tool_reference":
                return f"The tool {self.tool_name} can be called."
            case "browser_state":
                return _describe_record(self.record)
        raise UnsupportedParameter(
            f"{param} is of type {self.type[:50]!r}, which is not supported there.", param=param
        )

    def as_result(self, param: str) -> Json:
        """Convert a tool result block to a chat message with the role `tool`."""
        images: Images = {}
        text = text_of(self.content, f"{param}.content", images)
        if self.record is not None:
            text = _describe_record(self.record)
        if self.is_error or self.status != "completed":
            text = f"{'Still running' if self.status == 'running' else 'Error'}: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id} | join_content([text], images)

    def _image_source(self, param: str) -> str:
        """Return an image block's source as a data URL, a link or a reference to an upload."""
        match self.source:
            case Source(type="base64", data=str(data)):
                return f"data:;base64,{data}"
            case Source(type="url", url=str(url)):
                return url
            case Source(type="file", file_id=str(file_id)):
                return FILE_SCHEME + file_id
        raise InvalidRequest(f"{param}.source needs base64 data, a url or a file_id.", param=param)

    def _document_text(self, param: str, images: Images | None) -> str:
        """Return the text of a document whose source is text or content blocks. Raise for any other."""
        match self.source:
            case Source(type="text", data=str(data)):
                return data
            case Source(type="content", content=content) if content is not None:
                return text_of(content, f"{param}.source.content", images)
        raise UnsupportedParameter(
            f"{param} is not a plain-text document. Send its text, in a source of type text or content.",
            param=f"{param}.source",
        )


Blocks = str | Annotated[list[Block], Field(fail_fast=True)]


def text_of(content: Blocks, param: str, images: Images | None = None) -> str:
    """Return content as prompt text. Images are added to `images`, or refused if that is None."""
    if isinstance(content, str):
        return content
    return _join_lines(*(block.as_text(f"{param}[{at}]", images) for at, block in enumerate(content)))


def _join_lines(*texts: str) -> str:
    """Join the non-empty texts with newlines."""
    return "\n".join(filter(None, texts))


def _describe_record(record: Any) -> str:
    """Return a hosted tool's result or a browser's state as JSON text for the model."""
    return json.dumps(_readable(record), ensure_ascii=False)


def _readable(value: Any) -> Any:
    """Return a JSON value without its nulls, its base64 data and its `encrypted_*` fields.

    The base64 and encrypted fields are reported as ignored.
    """
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    is_binary = value.get("type") == "base64"
    unreadable = [key for key in value if key.startswith("encrypted_") or (is_binary and key == "data")]
    leave_out(*(f"messages.content.{key}" for key in unreadable))
    return {
        key: _readable(inner) for key, inner in value.items() if inner is not None and key not in unreadable
    }


class TurnOptions(Lenient):
    PLACE: ClassVar[str] = "messages.output_config"

    effort: Effort | None = None


class Turn(Lenient):
    PLACE: ClassVar[str] = "messages"

    role: Literal["user", "assistant", "system"]
    content: Blocks | None = None
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnOptions = TurnOptions()


class History:
    """Converts Anthropic turns to chat messages, and applies their tool changes to `toolbox`."""

    def __init__(self, turns: Sequence[Turn], toolbox: Toolbox) -> None:
        """Convert Anthropic turns to the chat `messages`, and find the next answer's reasoning `effort`.

        Tools that the turns add or remove are applied to `toolbox`.
        """
        self.messages: list[Json] = []
        self.effort: Effort | None = None  # The reasoning effort set for the next answer.
        self._toolbox = toolbox
        last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        for at, turn in enumerate(turns):
            if turn.content is None and turn.role != "system":
                raise InvalidRequest(f"messages[{at}].content is required.", param=f"messages[{at}].content")
            self.effort = turn.output_config.effort or (None if turn.role == "assistant" else self.effort)
            is_cleared = turn.clear_at == "next_user_message" and at < last_user
            self._read_turn(turn, f"messages[{at}].content", is_cleared)

    def _read_turn(self, turn: Turn, param: str, is_cleared: bool) -> None:
        """Append one turn's chat messages. With `is_cleared`, its text and images are dropped."""
        blocks = [Block(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
        draft, has_results = _MessageParts(turn.role), False
        for index, block in enumerate(blocks or ()):
            place = f"{param}[{index}]"
            if block.type.endswith("tool_result"):
                if draft.calls:  # A hosted tool's result stands in the turn that called it.
                    self.messages.append(draft.message())
                    draft = _MessageParts(turn.role)
                self.messages.append(block.as_result(place))
                has_results = True
            elif block.type in _CALLS and turn.role == "assistant":
                name = f"{block.server_name}.{block.name}" if block.server_name else block.name
                draft.calls.append(tool_call(block.id, name, block.input or {}))
            elif block.type == "thinking":
                draft.thoughts.append(block.thinking)
                if block.signature and block.signature != own_signature(block.thinking):
                    draft.signed_thoughts.append((block.thinking, block.signature))
            elif block.type in ("tool_addition", "tool_removal"):
                self._change_tools(block, place)
            elif block.type == "compaction":
                leave_out(*["messages.content.signature"] * bool(block.signature))
                self._read_compaction(block, place)
                has_results = True
            elif block.type in _LEFT_OUT:
                leave_out(f"messages.content:{block.type}")
            elif not is_cleared:
                draft.texts.append(block.as_text(place, draft.images))
        keeps_empty_turn = turn.role != "system" and not has_results
        if draft.texts or draft.calls or draft.thoughts or keeps_empty_turn:
            self.messages.append(draft.message())

    def _change_tools(self, block: Block, param: str) -> None:
        """Apply a `tool_addition` or `tool_removal` block to the toolbox."""
        if not block.tool:
            raise InvalidRequest(f"{param}.tool is required.", param=f"{param}.tool")
        self._toolbox.change(block.tool, is_added=block.type == "tool_addition")

    def _read_compaction(self, block: Block, param: str) -> None:
        """Replace the messages so far with a `compaction` block's summary, and apply its tool changes."""
        for index, change in enumerate(block.tool_changes or ()):
            self._change_tools(change, f"{param}.tool_changes[{index}]")
        if summary := text_of(block.content, f"{param}.content"):
            self.messages = [
                {"role": "user", "content": f"A summary of the conversation so far:\n\n{summary}"}
            ]


class _MessageParts:
    """Collects the parts of one chat message while its blocks are read."""

    def __init__(self, role: str) -> None:
        self._role = role
        self.texts, self.thoughts, self.calls, self.images = list[str](), list[str](), list[Json](), Images()
        self.signed_thoughts: list[tuple[str, str]] = []  # Signed by an upstream, which may need them back.

    def message(self) -> Json:
        """Return the chat message that the collected parts make up."""
        message = {"role": self._role} | join_content(list(filter(None, self.texts)), self.images)
        message |= {"reasoning_content": "".join(self.thoughts)} if self.thoughts else {}
        message |= {"signed_thoughts": self.signed_thoughts} if self.signed_thoughts else {}
        return message | ({"tool_calls": self.calls} if self.calls else {})
