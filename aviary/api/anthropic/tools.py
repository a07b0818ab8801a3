"""A message's tools. To the model, every kind that the client runs is a plain function."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aviary.api.anthropic.client_tools import ClientTool, find_client_tool
from aviary.api.bodies import Lenient
from aviary.api.notices import leave_out
from aviary.api.openai.tools import Function, FunctionName, read_tools
from aviary.engine.request import Tools
from aviary.errors import InvalidRequest, UnsupportedParameter

_SETTINGS = {"display_width_px", "display_height_px", "max_characters", "max_wait_seconds"}


class MessagesTool(Lenient):
    PLACE: ClassVar[str] = "tools"

    type: Annotated[str, Field(max_length=100)] = "custom"
    name: FunctionName | None = None  # A toolset has none.
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    allowed_callers: Annotated[list[str], Field(fail_fast=True)] | None = None
    # The settings of built-in tools.
    enable_zoom: bool = False
    display_width_px: int | None = None
    display_height_px: int | None = None
    max_characters: int | None = None
    max_wait_seconds: int | None = None

    @property
    def built_in(self) -> ClientTool | None:
        """The description and schema of an Anthropic-defined client tool, or None for any other."""
        return find_client_tool(self.type, zooms=self.enable_zoom)

    @property
    def is_for_the_client(self) -> bool:
        """Whether this is a tool that the client runs, and not one that needs Anthropic's servers."""
        return "direct" in (self.allowed_callers or ["direct"]) and (
            self.type == "custom" or bool(self.built_in)
        )

    def names_unknown_fields(self) -> bool:
        """Return whether unknown fields are reported as ignored: only a client tool's are."""
        return self.is_for_the_client

    def as_function(self) -> Function:
        """Convert the tool to a function, with its settings and examples added to the description."""
        if not self.name:
            raise InvalidRequest("Each tool needs a name.", param="tools")
        description, parameters = self.built_in or (self.description, self.input_schema)
        notes = {
            "Its settings": self.model_dump(include=_SETTINGS, exclude_none=True),
            "Examples of its input": self.input_examples,
        }
        lines = [f"{title}: {json.dumps(note, ensure_ascii=False)}" for title, note in notes.items() if note]
        if lines:
            description = "\n".join(filter(None, [description, *lines]))
        return Function(name=self.name, description=description, parameters=parameters, strict=self.strict)


class ToolChange(Lenient):
    PLACE: ClassVar[str] = "messages.content.tool"

    type: Annotated[str, Field(max_length=100)]
    name: str = ""
    definition: MessagesTool | None = None


class MessagesToolChoice(Lenient):
    PLACE: ClassVar[str] = "tool_choice"

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Toolbox:
    """A request's tools, as its turns add and remove them."""

    def __init__(self, given: Sequence[MessagesTool]) -> None:
        """Start with the request's `tools`, and raise if two have the same name."""
        self._functions: dict[str, Function] = {}
        self._removed: set[str] = set()
        self._hosted: set[str] = set()
        for tool in given:
            if tool.name in self._functions:
                raise InvalidRequest("Two tools have the same name.", param="tools")
            self._add(tool)

    def change(self, change: ToolChange, *, is_added: bool) -> None:
        """Add or remove a tool, as a `tool_addition` or `tool_removal` content block asks."""
        if change.definition and is_added:
            self._add(change.definition)
        elif change.type != "tool_reference":
            leave_out(f"tools:{change.type}")
        elif is_added:
            self._removed.discard(change.name)
        else:
            self._removed.add(change.name)

    def choose(self, choice: MessagesToolChoice) -> Tools | None:
        """Return the tools on offer, restricted by `tool_choice`, or None if there are none.

        Raise if the choice forces an unknown tool, or one that Anthropic would run.
        """
        functions = [function for name, function in self._functions.items() if name not in self._removed]
        if choice.name in self._hosted or (choice.type == "any" and self._hosted and not functions):
            raise UnsupportedParameter(
                "tool_choice forces one of Anthropic's own tools, which this service lacks.",
                param="tool_choice",
            )
        if choice.type == "tool":
            return read_tools(functions, "required", [choice.name], False)
        mode = "required" if choice.type == "any" else choice.type
        return read_tools(functions, mode, None, not choice.disable_parallel_tool_use)

    def _add(self, tool: MessagesTool) -> None:
        """Offer a client tool as a function, or report a hosted one as ignored."""
        if tool.is_for_the_client:
            function = tool.as_function()
            self._functions[function.name] = function
            self._removed.discard(function.name)
        else:
            self._hosted.add(name := tool.name or tool.type)
            leave_out(f"tools:{name}")
