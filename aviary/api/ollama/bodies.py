"""Ollama's request bodies, and their conversion to Aviary's requests."""

import math
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from aviary.api.bodies import Body, Lenient, Refusal, at_most
from aviary.api.notices import leave_out
from aviary.api.openai.fields import MAX_JOBS, Stop, TopLogprobs
from aviary.api.openai.messages import MAX_MESSAGES, parse_arguments, tool_call
from aviary.api.openai.tools import MAX_TOOLS, Function, FunctionName, read_tools
from aviary.api.wire.encoding import Json
from aviary.config.base import PositiveCount
from aviary.config.dialects.ollama_options import ollama_option_name, sort_options
from aviary.config.schema import SamplingDefaults
from aviary.engine.request import (
    MAX_IMAGES,
    Constraint,
    Conversation,
    Effort,
    Request,
    Thinking,
    Tools,
    image_mark,
)
from aviary.errors import InvalidRequest, UnsupportedParameter

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h)"
_STOPS = TypeAdapter[list[str]](Annotated[list[Stop], Field(max_length=32)])


def _read_duration(given: Any) -> float:
    """Return the seconds in a number, or in a duration such as 1h30m. A negative one gives infinity."""
    text = str(given).strip()[:100]
    if re.fullmatch(f"[-+]?({_SPAN})+", text):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text))
    elif re.fullmatch(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", text):
        seconds = abs(float(text))
    else:
        raise ValueError('must be seconds, or a duration such as "10m"')
    return math.inf if seconds and text.startswith("-") else seconds


Duration = Annotated[float, BeforeValidator(_read_duration, json_schema_input_type=float | str)]
Images = Annotated[list[str], Field(max_length=MAX_IMAGES, fail_fast=True)]


def _with_images(text: str, images: Sequence[str]) -> Json:
    """Return a message's `content`, with image placeholders before its text, and any `images`."""
    sources = [image if image.startswith("data:") else f"data:;base64,{image}" for image in images]
    marks = list(map(image_mark, sources))
    return {"content": "".join(marks) + text} | (
        {"images": dict(zip(marks, sources, strict=True))} if marks else {}
    )


class CalledFunction(Lenient):
    PLACE: ClassVar[str] = "messages.tool_calls.function"

    name: str
    arguments: dict[str, Any] | str = ""
    index: int = 0


class ToolCall(Lenient):
    PLACE: ClassVar[str] = "messages.tool_calls"

    id: str = ""
    type: str = "function"
    function: CalledFunction


class Message(Lenient):
    PLACE: ClassVar[str] = "messages"

    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda r: str(r).lower())]
    content: str = ""
    thinking: str = ""
    images: Images = Field(default_factory=list)
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class ToolFunction(Lenient):
    PLACE: ClassVar[str] = "tools.function"

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Lenient):
    PLACE: ClassVar[str] = "tools"

    type: Literal["function", ""] = "function"
    function: ToolFunction


class ModelBody(Body):
    model: str
    options: Annotated[dict[str, Any], at_most(100)] = Field(default_factory=dict)
    keep_alive: Duration | None = None


class GenerationBody(ModelBody):
    IGNORED: ClassVar[tuple[str, ...]] = ("shift",)

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Effort | None = None
    truncate: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def _conversation(self, messages: Sequence[Json], tools: Tools | None = None) -> Conversation:
        """Build a conversation with this body's thinking, format and truncation settings.

        A final assistant message with text and no tool calls is a prefill, which the model continues.
        """
        if isinstance(self.think, bool):
            thinking = Thinking(is_wanted=True, params=("think",)) if self.think else Thinking("none")
        else:
            thinking = Thinking(self.think, params=("think",) * bool(self.think))
        last = messages[-1]
        is_prefill = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
        return Conversation(
            messages=tuple(messages),
            tools=tools,
            ending="continue" if is_prefill else "turn",
            answer_schema=self.format if isinstance(self.format, dict) else None,
            thinking=thinking,
            may_truncate=self.truncate,
        )

    def _request(self, prompt: str | Conversation, param: str, suffix: str | None = None) -> Request:
        """Build the internal request for a prompt. `param` names the prompt's field in errors."""
        sampling, stop = self._read_options()
        schema = {"type": "object"} if self.format == "json" else self.format
        return Request(
            prompts=(prompt,),
            param=param,
            suffix=suffix,
            sampling=sampling,
            stop=tuple(filter(None, stop)),
            constraint=Constraint("json", schema, "format", is_strict=False) if schema else None,
            logprobs=self.top_logprobs if self.logprobs else None,
            keep_alive_s=self.keep_alive,
        )

    def _read_options(self) -> tuple[SamplingDefaults, list[str]]:
        """Validate `options`, and return its sampling settings and stop strings.

        Unsupported samplers raise, and the remaining options are reported as ignored.
        """
        sampling, refused, others = sort_options(self.options)
        if refused:
            param = f"options.{refused[0]}"
            raise UnsupportedParameter(f"{param} is not supported. Use top_p or min_p.", param=param)
        leave_out(*(f"options.{name}" for name in others))
        stop = self.options.get("stop") or []
        try:
            return SamplingDefaults(**sampling), _STOPS.validate_python(
                [stop] if isinstance(stop, str) else stop
            )
        except ValidationError as error:
            mistake = error.errors()[0]
            name = ollama_option_name(str(mistake["loc"][0])) if error.title == "SamplingDefaults" else "stop"
            problem = mistake["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"options.{name}: {problem}.", param=f"options.{name}") from None


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field(
        default_factory=list
    )
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)

    def read_request(self) -> Request:
        """Convert the messages, tools and options to the internal request."""
        functions = [
            Function(**tool.function.model_dump(include={*ToolFunction.model_fields})) for tool in self.tools
        ]
        tools = read_tools(functions, "auto", None, parallel=True)
        return self._request(self._conversation(_read_history(self.messages), tools), "messages")


def _read_history(messages: Sequence[Message]) -> list[Json]:
    """Convert the messages, pairing each tool result with its call. Clients may omit the ids."""
    history: list[Json] = []
    unanswered: dict[str, deque[str]] = {}  # The ids of the last turn's calls, by their function.
    in_order: dict[str, None] = {}
    for at, message in enumerate(messages):
        turn: Json = {"role": message.role} | _with_images(message.content, message.images)
        turn |= {"reasoning_content": message.thinking} if message.thinking else {}
        if message.tool_calls:
            turn["tool_calls"], unanswered, in_order = [], {}, {}
        for index, call in enumerate(message.tool_calls):
            name, call_id = call.function.name, call.id or f"call_{at}_{index}"
            turn["tool_calls"].append(tool_call(call_id, name, parse_arguments(call.function.arguments)))
            unanswered.setdefault(name, deque()).append(call_id)
            in_order[call_id] = None
        if message.role == "tool":
            named = unanswered.get(message.tool_name)
            call_id = message.tool_call_id or (named.popleft() if named else next(iter(in_order), ""))
            in_order.pop(call_id, None)
            turn |= {"tool_call_id": call_id} | ({"name": message.tool_name} if message.tool_name else {})
        history.append(turn)
    return history


class GenerateBody(GenerationBody):
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "template": Refusal("write the whole prompt yourself, and set raw", ("",)),
        "context": Refusal("send the earlier turns to /api/chat", ([],)),
        **dict.fromkeys(("width", "height", "steps"), Refusal("the models write only text", (0,))),
    }

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Images = Field(default_factory=list)

    def read_request(self, *, can_chat: bool) -> Request:
        """Convert an /api/generate body to a one-turn chat request, or else to a plain completion.

        It is a plain completion with `raw` or `suffix`, or if the model has no chat template (not
        `can_chat`).
        """
        if can_chat and not (self.raw or self.suffix):
            system = [{"role": "system", "content": self.system}] * bool(self.system)
            asked = {"role": "user"} | _with_images(self.prompt, self.images)
            return self._request(self._conversation([*system, asked]), "prompt")
        if given := [name for name in ("system", "images", "think") if getattr(self, name)]:
            raise InvalidRequest(
                f"{given[0]} needs a chat template, and so no raw or suffix. Remove it.", param=given[0]
            )
        return self._request(self.prompt, "prompt", self.suffix or None)


class EmbedBody(ModelBody):
    input: str | Annotated[list[str], Field(max_length=MAX_JOBS, fail_fast=True)] = ""
    truncate: bool = True
    dimensions: PositiveCount | None = None

    def read_request(self) -> Request:
        """Convert the body to an embedding request, and report its options as ignored."""
        leave_out(*(f"options.{name}" for name, value in self.options.items() if value is not None))
        return Request(
            task="embed",
            prompts=(self.input,) if isinstance(self.input, str) else tuple(self.input),
            param="input",
            dimensions=self.dimensions,
            keep_first_tokens=-1 if self.truncate else None,
            keep_alive_s=self.keep_alive,
        )


class OlderEmbedBody(ModelBody):
    prompt: str = ""


class ShowBody(Body):
    IGNORED: ClassVar[tuple[str, ...]] = ("verbose", "system", "template", "options")

    model: str = ""
    name: str = ""  # The older name of `model`.
