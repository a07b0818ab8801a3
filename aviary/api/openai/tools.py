"""A chat's tools. To the model, every tool of every protocol is a function."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aviary.api.bodies import Lenient
from aviary.api.notices import leave_out
from aviary.api.wire.encoding import Json
from aviary.config.base import Section
from aviary.engine.request import Tools
from aviary.errors import InvalidRequest

MAX_TOOLS = 1024

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]


class Function(Section):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def read_tools(
    functions: Sequence[Function], mode: ToolMode, allowed: Sequence[str] | None, parallel: bool
) -> Tools | None:
    """Validate a request's functions and its tool choice, and return `Tools`, or None if there are none.

    `allowed` names the functions that may be called. With None, any may be.
    """
    names = dict.fromkeys(function.name for function in functions)
    if len(names) < len(functions):
        raise InvalidRequest("Two tools have the same name.", param="tools")
    if len(names) > MAX_TOOLS:
        raise InvalidRequest(f"A request may have {MAX_TOOLS:,} tools in all.", param="tools")
    if unknown := [name for name in allowed or () if name not in names]:
        raise InvalidRequest(
            f"tool_choice names {unknown[0][:128]!r}, which is not in tools.", param="tool_choice"
        )
    if not functions:
        if mode == "required":
            raise InvalidRequest("tool_choice is 'required', but there are no tools.", param="tool_choice")
        return None
    described = tuple(function.model_dump(exclude_none=True) for function in functions)
    callable_names = tuple(names if allowed is None else dict.fromkeys(allowed))
    return Tools(functions=described, mode=mode, allowed=callable_names, parallel=parallel)


def object_schema(required: Json, optional: Json | None = None) -> Json:
    """Return the JSON schema of an object with these properties."""
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def value_schema(kind: str, description: str = "", **keywords: Any) -> Json:
    """Return the JSON schema of a value of the type `kind`, with any further schema keywords."""
    return {"type": kind} | keywords | ({"description": description} if description else {})


def custom_function(name: str, description: str | None, grammar: Mapping[str, Any] | None) -> Function:
    """Describe a custom tool, whose input is free text, as a function with one parameter, `input`.

    A `grammar` is only shown to the model, and is reported as ignored.
    """
    about_input = "The tool's whole input, as free text."
    if grammar:
        leave_out(f"tools:{name}.format")  # The model reads it, and is not bound by it.
        about_input += f" It must fit this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
    parameters = object_schema({"input": value_schema("string", about_input)})
    return Function(name=name, description=description, parameters=parameters)


def custom_input(arguments: str) -> str:
    """Return the `input` in a custom tool call's JSON arguments, or the raw arguments if they have none."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(arguments)["input"])
    return arguments


class CustomFormat(Section):
    type: Literal["text", "grammar"]
    grammar: dict[str, Any] | None = None


class CustomTool(Section):
    name: FunctionName
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")


class Tool(Lenient):
    PLACE: ClassVar[str] = "tools"

    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None

    def as_function(self, param: str) -> Function:
        """Return a function tool or a custom tool as a function. `param` is its path, for errors."""
        if self.type == "function" and self.function:
            return self.function
        if self.type == "custom" and (custom := self.custom):
            return custom_function(custom.name, custom.description, custom.format.grammar)
        raise InvalidRequest(f"The parameter {param}.{self.type} is required.", param=f"{param}.{self.type}")


class _Name(Lenient):
    PLACE: ClassVar[str] = "tool_choice"

    name: str


class NamedTool(Lenient):
    PLACE: ClassVar[str] = "tool_choice"

    type: Literal["function", "custom"]
    function: _Name | None = None
    custom: _Name | None = None

    @property
    def name(self) -> str:
        """The chosen tool's name. Reading it raises InvalidRequest if there is none."""
        if not (named := self.function if self.type == "function" else self.custom):
            raise InvalidRequest(f"tool_choice needs {self.type}.name.", param="tool_choice")
        return named.name


class _Allowed(Section):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1, max_length=MAX_TOOLS)]


class AllowedTools(Section):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


ToolChoice = ToolMode | NamedTool | AllowedTools


def read_chat_tools(tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> Tools | None:
    """Convert a chat's `tools`, `tool_choice` and `parallel_tool_calls`. No tools give None."""
    functions = [tool.as_function(f"tools[{index}]") for index, tool in enumerate(tools)]
    if isinstance(choice, NamedTool):
        return read_tools(functions, "required", [choice.name], False)
    if isinstance(choice, AllowedTools):
        allowed = choice.allowed_tools
        return read_tools(functions, allowed.mode, [tool.name for tool in allowed.tools], parallel)
    return read_tools(functions, choice, None, parallel)
