"""The body of a /v1/responses request, read as a chat."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from aviary.api.openai.fields import BOOKKEEPING, GenerationBody, JsonSchema, Lenient, Refusal, TopLogprobs
from aviary.api.openai.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AllowedTools,
    CalledFunction,
    Content,
    Function,
    NamedTool,
    TemplateOptions,
    ToolCall,
    ToolChoice,
    ToolMode,
    content_text,
    read_tools,
)
from aviary.config.base import Count, Section
from aviary.engine.request import Constraint, Conversation, Request, Tools
from aviary.errors import InvalidRequest

_STATELESS = "nothing is stored, so send the earlier items in input"


class Item(Lenient):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None


_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise ValueError("only tools of type 'function' are supported")
    return tool


class FunctionTool(Function):
    type: Literal["function"]


class FunctionChoice(Lenient):
    type: Literal["function"]
    name: str

    def nested(self) -> NamedTool:
        return NamedTool.model_validate({"type": "function", "function": {"name": self.name}})


class AllowedChoice(Section):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionChoice], Field(min_length=1, max_length=MAX_TOOLS)]

    def nested(self) -> AllowedTools:
        allowed = {"mode": self.mode, "tools": [tool.nested() for tool in self.tools]}
        return AllowedTools.model_validate({"type": self.type, "allowed_tools": allowed})


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Section):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(GenerationBody):
    IGNORED: ClassVar[tuple[str, ...]] = (*BOOKKEEPING, "storage_routing", "max_tool_calls")
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "previous_response_id": Refusal(_STATELESS),
        "conversation": Refusal(_STATELESS),
        "prompt": Refusal("no prompts are stored, so use instructions"),
        "background": Refusal("nothing is stored to be fetched later", (False,)),
        "background_options": Refusal("nothing is stored to be fetched later"),
        "context_management": Refusal("the input is never shortened", ([],)),
        "truncation": Refusal("the input is never shortened", ("disabled",)),
        "access_programs": Refusal("they belong to OpenAI's own models"),
        "image": Refusal("the models write only text"),
        "moderation": Refusal("there is no moderation model"),
        "reasoning": Refusal("a model's own switch goes in chat_template_kwargs", ({},)),
    }

    input: str | Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    metadata: Annotated[dict[str, str], Field(max_length=16)] = Field(default_factory=dict)
    include: Annotated[
        list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], Field(fail_fast=True)
    ] = Field(default_factory=list)
    top_logprobs: TopLogprobs | None = None
    text: TextOptions = TextOptions()
    tools: Annotated[
        list[Annotated[FunctionTool, BeforeValidator(_only_functions)]], Field(max_length=MAX_TOOLS)
    ] = Field(default_factory=list)
    tool_choice: ToolMode | FunctionChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = Field(default_factory=dict)

    def read_tools(self) -> Tools | None:
        choice: ToolChoice = (
            self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.nested()
        )
        functions = [Function(**tool.model_dump(exclude={"type"})) for tool in self.tools]
        return read_tools(functions, choice, self.parallel_tool_calls)

    def read_request(self, tools: Tools | None) -> Request:
        layout = self.text.format
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        chat = Conversation(
            messages=self._messages(), tools=tools, template_options=self.chat_template_kwargs
        )
        return self.to_request(
            None if layout.type == "text" else Constraint("json", layout.schema_, "text.format"),
            self.max_output_tokens,
            prompts=(chat,),
            param="input",
            logprobs=(self.top_logprobs or 0) if wants_logprobs else None,
        )

    def _messages(self) -> tuple[dict[str, Any], ...]:
        messages: list[dict[str, Any]] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            param = f"input[{index}]"
            if missing := [name for name in _REQUIRED[item.type] if getattr(item, name) is None]:
                raise InvalidRequest(f"{param}.{missing[0]} is required.", param=f"{param}.{missing[0]}")
            if item.type == "message":
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, "content": content_text(item.content, f"{param}.content")})
            elif item.type == "function_call_output":
                result = content_text(item.output, f"{param}.output")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
            elif item.type == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = CalledFunction(name=item.name or "", arguments=item.arguments or "")
                call = ToolCall(id=item.call_id or "", function=function)
                messages[-1].setdefault("tool_calls", []).append(call.for_template())
        if not messages:
            raise InvalidRequest("input has no message.", param="input")
        return tuple(messages)
