"""A response's input items, as they are sent and as they are listed."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aviary.api.bodies import Lenient
from aviary.api.openai.fields import JsonSchema
from aviary.api.openai.messages import Content, ContentPart, ReasoningOptions
from aviary.api.openai.tools import MAX_TOOLS
from aviary.api.responses.tools import ResponseTool, ToolUpdate
from aviary.api.wire.encoding import Json
from aviary.config.base import Section
from aviary.errors import InvalidRequest, UnsupportedParameter

SIGNATURE_PREFIX = "avs1."  # In `encrypted_content`, before an upstream's signature of the reasoning.
# Item types that no local model can use. They are dropped, and a response header lists them.
LEFT_OUT = (
    *("image_generation_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output"),
    "reasoning_deadline",
)
# Each type, and the fields that it must have.
_REQUIRED: dict[str, tuple[str, ...]] = {
    "message": ("role", "content"),
    "reasoning": (),
    "item_reference": ("id",),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "shell_call": ("call_id", "action"),
    "shell_call_output": ("call_id", "output"),
    "local_shell_call": ("action",),
    "local_shell_call_output": ("output",),
    "apply_patch_call": ("call_id", "operation"),
    "apply_patch_call_output": ("call_id",),
    "computer_call": ("call_id",),
    "computer_call_output": ("call_id", "output"),
    "tool_search_call": (),
    "tool_search_output": ("tools",),
    "additional_tools": ("tools",),
    "configuration_update": (),
    "compaction": ("encrypted_content",),
    "compaction_trigger": (),
    "current_time_reminder": ("current_time",),
    # Records of hosted tools, from a conversation that began elsewhere.
    "web_search_call": (),
    "file_search_call": (),
    "code_interpreter_call": (),
    "mcp_call": ("name",),
    "clock_call": ("call_id",),
    "clock_call_output": ("call_id", "output"),
    "program": ("call_id", "code"),
    "program_output": ("call_id", "result"),
    **dict.fromkeys(LEFT_OUT, ()),
}
# What a listed item or part must have, and a request may leave out.
_LISTED_DEFAULTS: dict[str, Json] = {
    "output_text": {"annotations": [], "logprobs": []},
    "input_image": {"detail": "auto"},
    "reasoning": {"summary": []},
    "shell_call": {"environment": None},
    "shell_call_output": {"max_output_length": None},
}


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Section):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class Item(Lenient):
    """The fields of all types in one class, so that a mistake gets one error and not one for each type."""

    PLACE: ClassVar[str] = "input"

    type: str | None = None
    id: str | None = None
    status: str | None = None
    # Messages and reasoning.
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    encrypted_content: str | None = None
    current_time: str | None = None
    # Calls.
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None
    arguments: Any = None
    input: str | None = None
    action: Any = None
    actions: Any = None
    operation: Any = None
    queries: Any = None
    code: str | None = None
    # Results.
    output: Annotated[Content | list[Any] | dict[str, Any] | None, Field(union_mode="left_to_right")] = None
    outputs: Any = None
    result: str | None = None
    results: Any = None
    error: Any = None
    # Settings.
    tools: Annotated[list[ResponseTool], Field(max_length=MAX_TOOLS)] | ToolUpdate | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None

    @property
    def kind(self) -> str:
        """The item's type, inferred if the client left it out."""
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def check(self, param: str) -> None:
        """Raise unless the item's type is known and its required fields are set."""
        if self.kind not in _REQUIRED:
            raise UnsupportedParameter(
                f"{param} is of type {self.kind[:50]!r}. The types are: {', '.join(_REQUIRED)}.", param=param
            )
        if missing := [name for name in _REQUIRED[self.kind] if getattr(self, name) is None]:
            raise InvalidRequest(f"{param}.{missing[0]} is required.", param=f"{param}.{missing[0]}")

    def as_sent(self) -> Json:
        """Return the item as JSON, with only the fields that the client sent, and its type."""
        return self.model_dump(by_alias=True, exclude_unset=True) | {"type": self.kind}


def as_listed(item: Json) -> Json:
    """Return a stored input item with its defaults filled in, as GET .../input_items lists it."""
    item = {"status": "completed"} | _LISTED_DEFAULTS.get(item["type"], {}) | item
    if item["type"] != "message":
        return item
    text_type = "output_text" if item["role"] == "assistant" else "input_text"
    content = item["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    typed = (part | {"type": text_type} if part["type"].endswith("text") else part for part in parts)
    return item | {"content": [_LISTED_DEFAULTS.get(part["type"], {}) | part for part in typed]}
