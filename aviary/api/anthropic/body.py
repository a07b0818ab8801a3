"""The body of a /v1/messages request, read as a chat."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from aviary.api.anthropic.blocks import Blocks, History, Turn, text_of
from aviary.api.anthropic.tools import MessagesTool, MessagesToolChoice, Toolbox
from aviary.api.bodies import Body, Lenient, Refusal
from aviary.api.notices import leave_out
from aviary.api.openai.fields import GenerationBody, Stop
from aviary.api.openai.messages import MAX_MESSAGES, TemplateOptions
from aviary.api.openai.tools import MAX_TOOLS
from aviary.config.base import Count, Section
from aviary.engine.request import Constraint, Conversation, Effort, Request, Thinking
from aviary.errors import InvalidRequest, UnsupportedParameter


class ThinkingOptions(Lenient):
    PLACE: ClassVar[str] = "thinking"

    # "between_tools" is off too: it differs only in the notes that Anthropic's own models write.
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class OutputFormat(Lenient):
    PLACE: ClassVar[str] = "output_config.format"

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputOptions(Lenient):
    PLACE: ClassVar[str] = "output_config"

    effort: Effort | None = None
    format: OutputFormat | None = None


class Thread(Section):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class CountBody(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "billing_policy"),
        *(
            "diagnostics",
            "fallbacks",
            "fallback_credit_token",
            "server_timeout_minutes",
            "context_management",
        ),
    )
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "mcp_servers": Refusal("the client must run its tools", ([],)),
        "container": Refusal("the client must run its tools"),
        "compaction": Refusal("ask the model for a summary, and send that in place of the turns"),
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
    thread: Thread | None = None
    resumption: dict[str, Any] | None = None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit, from either field that can give one."""
        layout = self.output_config.format or self.output_format
        return layout.schema_ if layout else None

    def read_conversation(self) -> Conversation:
        """Convert the system prompt, turns and tools into the internal conversation."""
        if self.resumption and self.resumption.get("token"):
            raise UnsupportedParameter(
                "resumption.token is not supported. Send the unfinished answer as the last turn.",
                param="resumption",
            )
        if self.resumption and self.resumption.get("type") != "disabled":
            leave_out("resumption:enabled")
        toolbox = Toolbox(self.tools)
        history, system = History(self.messages, toolbox), text_of(self.system, "system")
        messages = [{"role": "system", "content": system}] * bool(system) + history.messages
        if not messages:
            raise InvalidRequest("messages has nothing for the model to read.", param="messages")
        last = messages[-1]
        is_prefill = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefill and not last["content"] and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        return Conversation(
            messages=tuple(messages),
            tools=toolbox.choose(self.tool_choice),
            template_options=self.chat_template_kwargs,
            ending="continue" if is_prefill and last["content"] else "turn",
            answer_schema=self.answer_schema,
            thinking=self._read_thinking(history.effort or self.output_config.effort),
        )

    def _read_thinking(self, effort: Effort | None) -> Thinking:
        """Combine the `thinking` field and the effort into the internal reasoning settings."""
        given = self.thinking
        if given and given.type in ("disabled", "between_tools"):
            return Thinking("none")
        if given and given.display != "summarized":
            leave_out("thinking.display")
        params = ("thinking",) * bool(given) + ("output_config.effort",) * bool(effort)
        return Thinking(effort, given.budget_tokens if given else None, bool(given), params)


class MessagesBody(CountBody, GenerationBody):
    stop_sequences: Annotated[list[Stop], Field(max_length=32)] = Field(default_factory=list)

    def read_request(self) -> Request:
        """Convert the body to the internal generation request."""
        if self.stop and self.stop_sequences:
            raise InvalidRequest("stop cannot be combined with stop_sequences.", param="stop")
        same = {"stop": self.stop or self.stop_sequences}
        schema = self.answer_schema
        constraint = None if schema is None else Constraint("json", schema, "output_config.format")
        return self.model_copy(update=same).to_request(
            constraint, prompts=(self.read_conversation(),), param="messages"
        )
