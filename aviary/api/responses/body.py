"""The bodies of /v1/responses and the routes below it."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from aviary.api.bodies import Refusal, at_most
from aviary.api.notices import leave_out
from aviary.api.openai.fields import BOOKKEEPING, GenerationBody, Label, TopLogprobs
from aviary.api.openai.messages import MAX_MESSAGES, ReasoningOptions, ThinkingFields
from aviary.api.openai.tools import MAX_TOOLS, ToolMode
from aviary.api.responses.history import History
from aviary.api.responses.items import Item, TextOptions
from aviary.api.responses.tools import ChosenTool, ResponseTool
from aviary.config.base import Count
from aviary.engine.request import Constraint, Conversation, Request, Tools
from aviary.errors import InvalidRequest

_LOGPROBS = "message.output_text.logprobs"
_Summary = Literal["auto", "concise", "detailed"]


class ResponseReasoning(ReasoningOptions):
    summary: _Summary | None = None
    generate_summary: _Summary | None = None  # The older name.


class ResponsesBody(GenerationBody, ThinkingFields):
    IGNORED: ClassVar[tuple[str, ...]] = (*BOOKKEEPING, "storage_routing", "background_options")
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "conversation": Refusal("use previous_response_id"),
        "prompt": Refusal("no prompts are stored, so use instructions"),
        "context_management": Refusal("use /v1/responses/compact, or truncation", ([],)),
        "access_programs": Refusal("they belong to OpenAI's own models"),
        "image": Refusal("the models write only text"),
        "moderation": Refusal("there is no moderation model"),
    }

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Count | None = None
    max_tool_calls: Count | None = None  # It limits only hosted tools, which are never called.
    metadata: Annotated[dict[str, str], at_most(16)] = Field(default_factory=dict)
    include: Annotated[list[Label], Field(max_length=32)] = Field(default_factory=list)
    top_logprobs: TopLogprobs | None = None
    text: TextOptions = TextOptions()
    reasoning: ResponseReasoning = ResponseReasoning()
    tools: Annotated[list[ResponseTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolMode | ChosenTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def items(self) -> list[Item]:
        """The input as a list of items. A plain string becomes one user message."""
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def summary(self) -> _Summary | None:
        """The kind of reasoning summary asked for, in `reasoning.summary` or the older `generate_summary`."""
        return self.reasoning.summary or self.reasoning.generate_summary

    def with_updates(self, history: History) -> "ResponsesBody":
        """Return the body with any reasoning effort or output format that the input's items have set."""
        updates: dict[str, object] = {}
        if history.effort:
            updates["reasoning_effort"] = history.effort
        if history.format:
            updates["text"] = self.text.model_copy(update={"format": history.format})
        return self.model_copy(update=updates) if updates else self

    def read_request(self, history: History, tools: Tools | None) -> Request:
        """Build the internal request from this body's settings and the conversation in `history`."""
        # Reasoning comes back as text, so there is nothing to encrypt.
        ignored = [name for name in self.include if name not in (_LOGPROBS, "reasoning.encrypted_content")]
        leave_out(*(f"include:{name}" for name in ignored), *["text.verbosity"] * bool(self.text.verbosity))
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (history.messages or (instructions and "input" in self.model_fields_set)):
            raise InvalidRequest("input is required, with at least one message.", param="input")
        layout = self.text.format
        chat = Conversation(
            messages=(*instructions, *history.messages),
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


class OneOffBody(ResponsesBody):
    """A conversation to count or to compact. The answer comes whole, and is not kept."""

    IGNORED: ClassVar[tuple[str, ...]] = (*ResponsesBody.IGNORED, "personality")
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        **ResponsesBody.REFUSED,
        **dict.fromkeys(("stream", "background", "store"), Refusal("use /v1/responses", (False,))),
    }
