"""The body of a /v1/messages request, read as a chat."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aviary.api.bodies import Body, Lenient, Refusal
from aviary.api.images import FILE_SCHEME
from aviary.api.openai.fields import GenerationBody, Stop
from aviary.api.openai.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Function,
    FunctionName,
    NamedTool,
    TemplateOptions,
    ToolChoice,
    join_content,
    read_tools,
)
from aviary.api.wire.encoding import Json
from aviary.config.base import Count
from aviary.engine.request import Constraint, Conversation, Effort, Request, Thinking, Tools, image_mark
from aviary.errors import InvalidRequest, UnsupportedParameter

_BILLING = (
    "x-anthropic-billing-header:"  # Claude Code's changes with every request, and would defeat the cache.
)
_SKIPPED = ("redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result")


class Block(Lenient):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool = False
    content: "Blocks | dict[str, Any]" = ""
    source: Any = None

    def as_text(self, param: str, images: dict[str, str] | None = None) -> str:
        """An image gives its mark, and is added to `images`."""
        if self.type == "image" and images is not None:
            given = self.source if isinstance(self.source, dict) else {}
            forms = {
                "base64": ("data:;base64,", "data"),
                "url": ("", "url"),
                "file": (FILE_SCHEME, "file_id"),
            }
            scheme, key = forms.get(str(given.get("type")), ("", ""))
            if not isinstance(given.get(key), str):
                raise InvalidRequest(f"{param}.source needs base64 data, a url or a file_id.", param=param)
            images[mark := image_mark(scheme + given[key])] = scheme + given[key]
            return mark
        if self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            return str(self.source.get("data", ""))
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} can be called."
        if self.type == "search_result":
            return _text_of(self.content, f"{param}.content")
        if self.type != "text":
            raise UnsupportedParameter(
                f"{param} is of type {self.type[:50]!r}, which is not supported there.", param=param
            )
        return "" if self.text.startswith(_BILLING) else self.text


Blocks = str | Annotated[list[Block], Field(fail_fast=True)]


def _text_of(content: Blocks | dict[str, Any], param: str, images: dict[str, str] | None = None) -> str:
    if not isinstance(content, list):
        return str(content)
    return "\n".join(
        filter(None, (block.as_text(f"{param}[{at}]", images) for at, block in enumerate(content)))
    )


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def messages(self, param: str) -> Iterator[Json]:
        blocks = [Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        message: Json = {"role": self.role}
        texts, images, has_results = [], dict[str, str](), False
        for index, block in enumerate(blocks):
            place = f"{param}.content[{index}]"
            if block.type == "tool_result":
                result = "Error: " * block.is_error + _text_of(
                    block.content, f"{place}.content", shown := dict[str, str]()
                )
                yield {"role": "tool", "tool_call_id": block.tool_use_id} | join_content([result], shown)
                has_results = True
            elif block.type == "tool_use" and self.role == "assistant":
                function = {"name": block.name, "arguments": block.input or {}}
                message.setdefault("tool_calls", []).append(
                    {"id": block.id, "type": "function", "function": function}
                )
            elif block.type == "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
            elif block.type not in _SKIPPED:
                texts.append(block.as_text(place, images))
        if texts or not has_results:
            yield message | join_content(list(filter(None, texts)), images)


class MessagesTool(Lenient):
    type: Annotated[str, Field(max_length=100)] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Lenient):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputOptions(Lenient):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        "metadata",
        "service_tier",
        "cache_control",
        "inference_geo",
        "speed",
    )
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "mcp_servers": Refusal("the client must run its tools", ([],)),
        "container": Refusal("the client must run its tools"),
    }

    model: str
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Blocks = ""
    tools: Annotated[list[MessagesTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    output_format: OutputFormat | None = None
    chat_template_kwargs: TemplateOptions = Field(default_factory=dict)

    @property
    def ignored(self) -> list[str]:
        return [f"tools:{tool.name}" for tool in self.tools if tool.type != "custom"]

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        layout = self.output_config.format or self.output_format
        return layout.schema_ if layout else None

    def read_conversation(self) -> Conversation:
        system = _text_of(self.system, "system")
        messages: list[Json] = [{"role": "system", "content": system}] * bool(system)
        for index, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{index}]")
        last = messages[-1]
        is_begun = last["role"] == "assistant" and "tool_calls" not in last
        if is_begun and not last["content"] and len(messages) > 1:
            messages, is_begun = messages[:-1], False
        return Conversation(
            messages=tuple(messages),
            tools=self._read_tools(),
            template_options=self.chat_template_kwargs,
            ending="continue" if is_begun and last["content"] else "turn",
            answer_schema=self.answer_schema,
            thinking=self._read_thinking(),
        )

    def _read_thinking(self) -> Thinking:
        given, effort = self.thinking, self.output_config.effort
        if given and given.type == "disabled":
            return Thinking("none")
        params = ("thinking",) * bool(given) + ("output_config.effort",) * bool(effort)
        return Thinking(effort, given.budget_tokens if given else None, bool(given), params)

    def _read_tools(self) -> Tools | None:
        own, given = [tool for tool in self.tools if tool.type == "custom"], self.tool_choice
        if f"tools:{given.name}" in self.ignored or (given.type == "any" and self.tools and not own):
            raise UnsupportedParameter(
                "tool_choice forces one of Anthropic's own tools, which this service lacks.",
                param="tool_choice",
            )
        choice: ToolChoice
        if given.type == "tool":
            choice = NamedTool.model_validate({"type": "function", "function": {"name": given.name}})
        else:
            choice = "required" if given.type == "any" else given.type
        functions = [
            Function(
                name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict
            )
            for tool in own
        ]
        return read_tools(functions, choice, not given.disable_parallel_tool_use)


class MessagesBody(CountBody, GenerationBody):
    stop_sequences: Annotated[list[Stop], Field(max_length=32)] = Field(default_factory=list)

    def read_request(self) -> Request:
        if self.stop and self.stop_sequences:
            raise InvalidRequest("stop cannot be combined with stop_sequences.", param="stop")
        same = {"stop": self.stop or self.stop_sequences}
        schema = self.answer_schema
        constraint = None if schema is None else Constraint("json", schema, "output_config.format")
        return self.model_copy(update=same).to_request(
            constraint, prompts=(self.read_conversation(),), param="messages"
        )
