"""A response's tools. To the model, every kind that the client runs is a plain function."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from aviary.api.bodies import Lenient
from aviary.api.notices import leave_out
from aviary.api.openai.tools import MAX_TOOLS, Function, FunctionName, ToolMode, custom_function, read_tools
from aviary.api.responses.client_tools import CLIENT_TOOLS, ClientTool
from aviary.api.wire.encoding import Json
from aviary.engine.request import Tools
from aviary.errors import InvalidRequest, UnsupportedParameter

_NAMED_TYPES = ("function", "custom", "namespace")
_MAX_NAME_LENGTH = 128
_SCREEN_FIELDS = {"display_width", "display_height", "environment"}


class PlainTool(Lenient):
    PLACE: ClassVar[str] = "tools"

    type: Annotated[str, Field(max_length=100)] = ""  # Only those in an MCP server's listing have none.
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    allowed_callers: Annotated[list[str], Field(fail_fast=True)] | None = None
    execution: str | None = None
    environment: str | dict[str, Any] | None = None
    display_width: int | None = None
    display_height: int | None = None

    @property
    def is_for_the_client(self) -> bool:
        """Whether this is a tool that the client runs, and not one that needs OpenAI's servers."""
        if "direct" not in (self.allowed_callers or ["direct"]):
            return False
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell" and isinstance(self.environment, dict):
            return self.environment.get("type") == "local"
        return self.type in _NAMED_TYPES or self.type in CLIENT_TOOLS

    def names_unknown_fields(self) -> bool:
        """Return whether unknown fields are reported as ignored: only a client tool's are."""
        return self.is_for_the_client

    def shown(self) -> Json:
        """Return the tool as the response echoes it."""
        usual = dict.fromkeys(("description", "parameters", "strict")) if self.type == "function" else {}
        return usual | self.model_dump(exclude_unset=True)


class ResponseTool(PlainTool):
    tools: Annotated[list[PlainTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)


class ToolName(Lenient):
    PLACE: ClassVar[str] = "tool_choice"

    type: str
    name: str = ""
    namespace: str | None = None


class ChosenTool(ToolName):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolName], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)


class ToolEntry(Lenient):
    PLACE: ClassVar[str] = "input.tools"

    definition: ResponseTool | None = None
    reference: ToolName | None = None


class ToolUpdate(Lenient):
    PLACE: ClassVar[str] = "input.tools"

    add: Annotated[list[ToolEntry], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    remove: Annotated[list[ToolName], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    replace: Annotated[list[ToolEntry], Field(max_length=MAX_TOOLS)] | None = None


class ToolTarget(NamedTuple):
    """The tool that one of the model's functions stands for."""

    function: Function
    type: str
    name: str
    namespace: str | None = None

    @property
    def built_in(self) -> ClientTool | None:
        """The definition of this tool if it is one of OpenAI's that the client runs, or else None."""
        return CLIENT_TOOLS.get(self.type)


def function_name(name: str, namespace: str | None) -> str:
    """Return the name by which the model sees a tool: `NAMESPACE.NAME`, or its name alone."""
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    """A request's tools, as its items add and remove them."""

    def __init__(self, given: Sequence[ResponseTool]) -> None:
        """Start with the request's `tools`, and raise if two have the same name."""
        self.targets: dict[str, ToolTarget] = {}  # By the function's name.
        self._offered: set[str] = set()
        self._namespaces: dict[str | None, set[str]] = {}
        self._hosted: list[str] = []
        if len(self.add(given, "tools")) > len(self.targets):
            raise InvalidRequest("Two tools have the same name.", param="tools")

    def add(self, tools: Sequence[ResponseTool], param: str) -> list[str]:
        """Make tools available to the model, replacing any of the same name. Return their function names."""
        names = []
        for index, tool in enumerate(tools):
            for target in self._read_tool(tool, f"{param}[{index}]"):
                names.append(name := target.function.name)
                self.targets[name] = target
                self._namespaces.setdefault(target.namespace, set()).add(name)
                if len(self.targets) > MAX_TOOLS:
                    raise InvalidRequest(f"A request may have {MAX_TOOLS:,} tools in all.", param=param)
        self._offered.update(names)
        return names

    def update(self, change: ToolUpdate, param: str) -> None:
        """Apply an input item that adds, removes or replaces tools."""
        if change.replace is not None:
            self._offered.clear()
        for reference in change.remove:
            self._offered.difference_update(self._functions_of(reference))
        for entry in (*change.add, *(change.replace or ())):
            if entry.definition:
                self.add([entry.definition], param)
            if entry.reference:
                self._offered.update(self._functions_of(entry.reference))

    def choose(self, choice: ToolMode | ChosenTool, parallel: bool) -> Tools | None:
        """Return the tools on offer, restricted by `tool_choice`, or None if there are none.

        Raise if the choice forces an unknown tool, or one that OpenAI would run.
        """
        functions = [target.function for name, target in self.targets.items() if name in self._offered]
        if isinstance(choice, str):
            if choice == "required" and self._hosted and not functions:
                raise _cannot_run(self._hosted[0])
            return read_tools(functions, choice, None, parallel)
        is_list = choice.type == "allowed_tools"
        chosen = choice.tools if is_list else [choice]
        mode: ToolMode = choice.mode if is_list else "required"
        names = [name for reference in chosen for name in self._functions_of(reference)]
        if not names and mode == "required":
            raise _cannot_run(chosen[0].type if chosen else "none")
        return read_tools(functions, mode if names else "none", names or None, parallel and is_list)

    def _functions_of(self, reference: ToolName) -> list[str]:
        """Return the names of the functions that a reference to a tool or a namespace stands for."""
        if reference.type == "namespace":
            return sorted(self._namespaces.get(reference.name, ()))
        if reference.type in _NAMED_TYPES:
            return [function_name(reference.name, reference.namespace)]
        built_in = CLIENT_TOOLS.get("computer" if reference.type == "computer_use" else reference.type)
        return [built_in.name] if built_in and built_in.name in self.targets else []

    def _read_tool(
        self, tool: PlainTool, param: str, space: ResponseTool | None = None
    ) -> Iterator[ToolTarget]:
        """Yield the function that the model sees for a tool, or one for each tool in a namespace.

        `space` is the enclosing namespace. A tool that OpenAI would run yields none, and is reported as
        ignored.
        """
        if not tool.type:
            raise InvalidRequest(f"The parameter {param}.type is required.", param=f"{param}.type")
        if not tool.is_for_the_client:
            self._hosted.append(tool.type)
            leave_out(f"tools:{tool.name if tool.type in _NAMED_TYPES else tool.type}")
        elif built_in := CLIENT_TOOLS.get(tool.type):
            yield ToolTarget(_built_in_function(tool, built_in), tool.type, built_in.name)
        elif not tool.name:
            raise InvalidRequest(f"The parameter {param}.name is required.", param=f"{param}.name")
        elif tool.type != "namespace":
            yield ToolTarget(
                _to_function(tool, space, param), tool.type, tool.name, space.name if space else None
            )
        elif isinstance(tool, ResponseTool):
            for index, inner in enumerate(tool.tools):
                # The namespace's description is given once, with its first tool.
                described = tool if index == 0 else ResponseTool(type=tool.type, name=tool.name)
                yield from self._read_tool(inner, f"{param}.tools[{index}]", described)
        else:
            raise InvalidRequest("A namespace cannot hold another.", param=param)


def _to_function(tool: PlainTool, space: ResponseTool | None, param: str) -> Function:
    """Convert a function or custom tool, adding the name and description of its namespace `space`."""
    name, description = function_name(tool.name or "", space.name if space else None), tool.description
    if len(name) > _MAX_NAME_LENGTH:
        raise InvalidRequest(
            f"A tool's name and namespace may have {_MAX_NAME_LENGTH - 1} characters.", param=f"{param}.name"
        )
    if space and space.description:
        description = f"{description or ''}\n\nAbout all {space.name} tools: {space.description}".lstrip()
    if tool.type == "custom":
        has_grammar = tool.format and tool.format.get("type") == "grammar"
        return custom_function(name, description, tool.format if has_grammar else None)
    return Function(name=name, description=description, parameters=tool.parameters, strict=tool.strict)


def _built_in_function(tool: PlainTool, built_in: ClientTool) -> Function:
    """Return the function that the model sees for one of OpenAI's built-in tools, such as `shell`.

    Its schema is strict, unless it is a `tool_search` with the client's own schema.
    """
    description = tool.description or built_in.description
    if setting := tool.model_dump(include=_SCREEN_FIELDS, exclude_none=True):
        description += f" It runs in: {json.dumps(setting, ensure_ascii=False)}"
    own = tool.parameters if tool.type == "tool_search" else None
    return Function(
        name=built_in.name,
        description=description,
        parameters=own or built_in.parameters,
        strict=None if own else True,
    )


def _cannot_run(kind: str) -> UnsupportedParameter:
    """Return the error for a `tool_choice` that forces a hosted tool of the type `kind`."""
    return UnsupportedParameter(
        f"tool_choice forces a tool of type {kind[:100]!r}, which this service cannot run. Use a function.",
        param="tool_choice",
    )
