"""A response's tools. To the model, every kind that the client runs is a plain function."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from aviary.api.bodies import Lenient
from aviary.api.openai.messages import MAX_TOOLS, AllowedTools, Function, FunctionName, ToolMode, read_tools
from aviary.engine.request import Tools
from aviary.errors import InvalidRequest, UnsupportedParameter

_CALLABLE = ("function", "custom")


class PlainTool(Lenient):
    model_config = ConfigDict(extra="allow")  # The response repeats its tools.

    type: Annotated[str, Field(max_length=100)]
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    allowed_callers: list[str] | None = None

    def shown(self) -> dict[str, Any]:
        usual = {"parameters": None, "strict": None} if self.type == "function" else {}
        return usual | self.model_dump(exclude_unset=True)


class ResponseTool(PlainTool):
    tools: Annotated[list[PlainTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)


class ToolName(Lenient):
    type: str
    name: str = ""
    namespace: str | None = None


class ChosenTool(ToolName):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolName], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)


class ToolTarget(NamedTuple):
    """What a function of the model's stands for."""

    name: str
    namespace: str | None
    is_custom: bool


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_input(arguments: str) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(arguments)["input"])
    return arguments


class Toolbox:
    def __init__(self, given: Sequence[ResponseTool], choice: ToolMode | ChosenTool, parallel: bool) -> None:
        self.targets: dict[str, ToolTarget] = {}
        self.ignored: list[str] = []
        functions = [each for index, tool in enumerate(given) for each in self._read(tool, f"tools[{index}]")]
        if len(functions) > MAX_TOOLS:
            raise InvalidRequest(
                f"A request may have {MAX_TOOLS} tools, in all its namespaces.", param="tools"
            )
        if choice == "required" and self.ignored and not functions:
            raise _cannot_run(given[0].type)
        is_one = isinstance(choice, ChosenTool) and choice.type != "allowed_tools"
        self.tools: Tools | None = read_tools(functions, self._choose(choice), parallel and not is_one)

    def _read(self, tool: PlainTool, param: str, namespace: str | None = None) -> Iterator[Function]:
        if tool.type in (*_CALLABLE, "namespace") and not tool.name:
            raise InvalidRequest(f"The parameter {param}.name is required.", param=f"{param}.name")
        if tool.type == "namespace" and isinstance(tool, ResponseTool):
            for index, inner in enumerate(tool.tools):
                yield from self._read(inner, f"{param}.tools[{index}]", tool.name)
        elif tool.type not in _CALLABLE or "direct" not in (tool.allowed_callers or ["direct"]):
            self.ignored.append(f"tools:{tool.type if tool.type not in _CALLABLE else tool.name}")
        elif len(name := function_name(tool.name or "", namespace)) > 128:
            raise InvalidRequest(
                "A tool's name and namespace may have 127 characters.", param=f"{param}.name"
            )
        else:
            self.targets[name] = ToolTarget(tool.name or "", namespace, tool.type == "custom")
            parameters = self._custom_parameters(tool) if tool.type == "custom" else tool.parameters
            yield Function(name=name, description=tool.description, parameters=parameters, strict=tool.strict)

    def _custom_parameters(self, tool: PlainTool) -> dict[str, Any]:
        description = "The tool's whole input, as free text."
        if tool.format and tool.format.get("type") == "grammar":
            self.ignored.append(f"tools:{tool.name}.format")  # The model reads it, and is not bound by it.
            description += (
                f" It must fit this {tool.format.get('syntax')} grammar:\n{tool.format.get('definition')}"
            )
        properties = {"input": {"type": "string", "description": description}}
        return {"type": "object", "properties": properties, "required": ["input"]}

    def _choose(self, choice: ToolMode | ChosenTool) -> ToolMode | AllowedTools:
        if isinstance(choice, str):
            return choice
        chosen, mode = (
            (choice.tools, choice.mode) if choice.type == "allowed_tools" else ([choice], "required")
        )
        names = [function_name(each.name, each.namespace) for each in chosen if each.type in _CALLABLE]
        spaces = {each.name for each in chosen if each.type == "namespace"}
        names += [name for name, target in self.targets.items() if target.namespace in spaces]
        if not names and mode == "required":
            raise _cannot_run(chosen[0].type if chosen else "none")
        allowed = {
            "mode": mode,
            "tools": [{"type": "function", "function": {"name": name}} for name in names],
        }
        return (
            AllowedTools.model_validate({"type": "allowed_tools", "allowed_tools": allowed})
            if names
            else "none"
        )


def _cannot_run(kind: str) -> UnsupportedParameter:
    return UnsupportedParameter(
        f"tool_choice forces a tool of type {kind[:100]!r}, which this service cannot run. Use a function.",
        param="tool_choice",
    )
