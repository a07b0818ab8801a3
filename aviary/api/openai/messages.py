"""Chat messages, from the wire to what chat templates take."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aviary.api.bodies import Lenient, at_most
from aviary.api.images import FILE_SCHEME
from aviary.api.notices import leave_out
from aviary.api.openai.fields import CompletionBody
from aviary.api.openai.tools import MAX_TOOLS, Tool, ToolChoice, read_chat_tools
from aviary.config.base import Count, Section
from aviary.engine.request import Conversation, Effort, Request, Thinking, image_mark
from aviary.errors import InvalidRequest, UnsupportedParameter

MAX_MESSAGES = 10_000
_IMAGE_PARTS = ("image_url", "input_image", "file")
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}

TemplateOptions = Annotated[dict[str, bool | int | float | str | None], at_most(32)]


class ContentPart(Lenient):
    PLACE: ClassVar[str] = "content"

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None
    detail: str | None = None
    file_id: str | None = None
    file: dict[str, Any] | None = None

    @property
    def is_low_detail(self) -> bool:
        """Whether this image part has `detail: "low"`. Others get the model's usual resolution."""
        return (self.image_url.get("detail") if isinstance(self.image_url, dict) else self.detail) == "low"

    def image(self, param: str) -> str:
        """Return the image's URL, its data, or a reference to its upload. Raise if the part has none."""
        if self.file and self.file.get("filename"):
            leave_out("content.file.filename")
        link = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        file = self.file or {}
        upload = self.file_id or file.get("file_id")
        source = link or file.get("file_data") or (upload and f"{FILE_SCHEME}{upload}")
        if not isinstance(source, str) or not source:
            raise InvalidRequest(f"{param} has no image_url or file_id.", param=param)
        return source


Content = str | Annotated[list[ContentPart], Field(fail_fast=True)]


def read_content(content: Content | None, param: str) -> dict[str, Any]:
    """Convert OpenAI content parts to a message's fields: `content` as one string, and any `images`.

    `images` maps each placeholder in the string to its source. Raise for a part that is not text or an image.
    """
    if not isinstance(content, list):
        return {"content": content or ""}
    texts, images = [], {}
    for index, part in enumerate(content):
        if part.type in _IMAGE_PARTS:
            source = part.image(f"{param}[{index}]")
            texts.append(mark := image_mark(source, is_low=part.is_low_detail))
            images[mark] = source
            continue
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise UnsupportedParameter(
                f"{param}[{index}] is of type {part.type[:50]!r}, but only text and images are supported.",
                param=f"{param}[{index}]",
            )
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise InvalidRequest(f"{param}[{index}] has no text.", param=f"{param}[{index}]")
        texts.append(text)
    return join_content(texts, images)


def join_content(texts: Sequence[str], images: dict[str, str]) -> dict[str, Any]:
    """Return a message's `content`, joined from texts and image placeholders, and its `images` if any.

    Adjacent texts get a newline between them.
    """
    runs = groupby(texts, images.__contains__)
    content = "".join(("" if is_image else "\n").join(run) for is_image, run in runs)
    return {"content": content} | ({"images": images} if images else {})


def parse_arguments(arguments: Any) -> Any:
    """Parse a tool call's JSON arguments. Empty ones give {}, and invalid JSON is returned unchanged."""
    try:
        return json.loads(arguments) if arguments and isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError):
        return arguments


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Return a tool call as the OpenAI-style dict that chat templates expect."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class CalledFunction(Lenient):
    PLACE: ClassVar[str] = "messages.tool_calls.function"

    name: str
    arguments: str | dict[str, Any] = ""


class CalledCustomTool(Lenient):
    PLACE: ClassVar[str] = "messages.tool_calls.custom"

    name: str
    input: str = ""


class ToolCall(Lenient):
    PLACE: ClassVar[str] = "messages.tool_calls"

    id: str = ""
    type: str = "function"
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def for_template(self, param: str) -> dict[str, Any]:
        """Return the call as chat templates expect it. `param` is its path, for error messages."""
        if self.custom:
            return tool_call(self.id, self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise InvalidRequest(f"The parameter {param}.function is required.", param=f"{param}.function")
        return tool_call(self.id, self.function.name, parse_arguments(self.function.arguments))


class Message(Lenient):
    PLACE: ClassVar[str] = "messages"

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str | None = None
    audio: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's and OpenRouter's name for it.
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: str | None = None
    # The older form of a tool call, whose result has the role `function`.
    function_call: CalledFunction | None = None

    def for_template(self, param: str) -> dict[str, Any]:
        """Return the message as chat templates expect it. `param` is its path, for error messages."""
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequest(f"{param}.content is required.", param=f"{param}.content")
        if self.audio:
            raise UnsupportedParameter(
                f"{param}.audio is not supported. Send its transcript as content.", param=f"{param}.audio"
            )
        message = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        message["role"] = _TEMPLATE_ROLES.get(self.role, self.role)
        message |= read_content(self.content, f"{param}.content")
        if self.refusal:
            message["content"] = f"{message['content']}\n{self.refusal}".lstrip()
        if isinstance(self.reasoning, str):
            message.setdefault("reasoning_content", self.reasoning)
        if self.role == "function":
            message["tool_call_id"] = self.name or ""
        older = (
            [ToolCall(id=self.function_call.name, function=self.function_call)] if self.function_call else []
        )
        if calls := self.tool_calls + older:
            message["tool_calls"] = [
                call.for_template(f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)
            ]
        return message


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ReasoningOptions(Lenient):
    PLACE: ClassVar[str] = "reasoning"

    effort: Effort | None = None
    enabled: bool | None = None  # This field and `max_tokens` are OpenRouter's.
    max_tokens: Count | None = None


class ThinkingFields(Section):
    chat_template_kwargs: TemplateOptions = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: Count | None = None

    def read_thinking(self) -> Thinking:
        """Merge `reasoning_effort`, `reasoning` and `thinking_token_budget` into one `Thinking`."""
        options, budget = self.reasoning, self.thinking_token_budget
        effort = self.reasoning_effort or ("none" if options.enabled is False else options.effort)
        asked = {
            "reasoning_effort": self.reasoning_effort,
            "thinking_token_budget": budget,
            "reasoning.effort": options.effort,
            "reasoning.max_tokens": options.max_tokens,
        }
        params = tuple(name for name, value in asked.items() if value is not None)
        return Thinking(
            effort, options.max_tokens if budget is None else budget, bool(options.enabled), params
        )


class ChatFields(ThinkingFields):
    """What stands beside `messages` wherever a chat is asked for."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def read_conversation(
        self, messages: Sequence[Message], choice: ToolChoice = "auto", parallel: bool = True
    ) -> Conversation:
        """Convert the messages, with this body's tools and template options, to a conversation."""
        tools = read_chat_tools(self.tools, choice, parallel)
        rendered = tuple(message.for_template(f"messages[{index}]") for index, message in enumerate(messages))
        if self.continue_final_message and (self.add_generation_prompt or not rendered[-1]["content"]):
            raise InvalidRequest(
                "continue_final_message needs a last message with a text, and no add_generation_prompt.",
                param="continue_final_message",
            )
        usual: Literal["turn", "none"] = "none" if self.add_generation_prompt is False else "turn"
        return Conversation(
            messages=rendered,
            tools=tools,
            template_options=self.chat_template_kwargs,
            ending="continue" if self.continue_final_message else usual,
            thinking=self.read_thinking(),
        )


class ChatRequest(CompletionBody, ChatFields):
    messages: Messages
    max_completion_tokens: Count | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def read_request(self, logprobs: int | None, prompt_logprobs: int | None = None) -> Request:
        """Convert the body to the internal request. The arguments are how many top logprobs to return."""
        chat = self.read_conversation(self.messages, self.tool_choice, self.parallel_tool_calls)
        schema = self.response_format.json_schema if self.response_format.type == "json_schema" else None
        return self.to_request(
            self.response_format.constraint(),
            self.max_completion_tokens,
            prompts=(replace(chat, answer_schema=schema.described if schema else None),),
            param="messages",
            choices=self.n,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
