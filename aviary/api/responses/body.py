"""The body of a /v1/responses request."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from aviary.api.bodies import Refusal
from aviary.api.openai.fields import BOOKKEEPING, GenerationBody, JsonSchema, Label, TopLogprobs
from aviary.api.openai.messages import MAX_MESSAGES, MAX_TOOLS, ThinkingFields, ToolMode
from aviary.api.responses.items import Item
from aviary.api.responses.tools import ChosenTool, ResponseTool
from aviary.api.wire.encoding import Json
from aviary.config.base import Count, Section
from aviary.engine.request import Constraint, Conversation, Request, Tools
from aviary.errors import InvalidRequest

_LOGPROBS = "message.output_text.logprobs"


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Section):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(GenerationBody, ThinkingFields):
    IGNORED: ClassVar[tuple[str, ...]] = (*BOOKKEEPING, "storage_routing", "max_tool_calls")
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "conversation": Refusal("use previous_response_id"),
        "prompt": Refusal("no prompts are stored, so use instructions"),
        "background": Refusal("use stream, or /v1/batches", (False,)),
        "background_options": Refusal("use stream, or /v1/batches"),
        "context_management": Refusal("use truncation", ([],)),
        "access_programs": Refusal("they belong to OpenAI's own models"),
        "image": Refusal("the models write only text"),
        "moderation": Refusal("there is no moderation model"),
    }

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Count | None = None
    metadata: Annotated[dict[str, str], Field(max_length=16)] = Field(default_factory=dict)
    include: Annotated[list[Label], Field(max_length=32)] = Field(default_factory=list)
    top_logprobs: TopLogprobs | None = None
    text: TextOptions = TextOptions()
    tools: Annotated[list[ResponseTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolMode | ChosenTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def ignored(self) -> list[str]:
        """Reasoning comes back as text, so there is nothing to encrypt."""
        idle = [name for name in self.include if name not in (_LOGPROBS, "reasoning.encrypted_content")]
        return [f"include:{name}" for name in idle] + ["text.verbosity"] * bool(self.text.verbosity)

    def read_request(self, messages: list[Json], tools: Tools | None) -> Request:
        messages = [{"role": "system", "content": self.instructions}] * bool(self.instructions) + messages
        if not messages:
            raise InvalidRequest("input has no message.", param="input")
        layout = self.text.format
        chat = Conversation(
            messages=tuple(messages),
            tools=tools,
            template_options=self.chat_template_kwargs,
            answer_schema=layout.described if layout.type == "json_schema" else None,
            thinking=self.read_thinking(),
            may_truncate=self.truncation == "auto",
        )
        constraint = Constraint("json", layout.schema_, "text.format", bool(layout.strict))
        return self.to_request(
            None if layout.type == "text" else constraint,
            self.max_output_tokens,
            prompts=(chat,),
            param="input",
            logprobs=(self.top_logprobs or 0) if self.top_logprobs or _LOGPROBS in self.include else None,
        )
