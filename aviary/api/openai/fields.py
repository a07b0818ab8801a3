"""The request fields that OpenAI's routes share. aviary/api/parameters.yaml describes each."""

from typing import Annotated, Any, Literal

from pydantic import Field, Json, PlainValidator, StrictInt

from aviary.api.bodies import Body
from aviary.api.notices import leave_out
from aviary.config.base import Integer, Number, Section
from aviary.config.schema import SamplingDefaults
from aviary.engine.request import MAX_REQUEST_TOKENS, Constraint, Request, Tokens
from aviary.errors import ContextTooLong, InvalidRequest

MAX_JOBS = 2048  # Prompts times choices.
LEGACY_MAX_TOKENS = 16  # OpenAI's default on /v1/completions.
_SAMPLING_FIELDS = tuple(SamplingDefaults.model_fields)
_KINDS: tuple[Literal["json", "regex", "choice", "grammar"], ...] = ("json", "regex", "choice", "grammar")

Choices = Annotated[Integer, Field(ge=1, le=128)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=20)]
Label = Annotated[str, Field(max_length=1024)]
Stop = Annotated[str, Field(max_length=1000)]
Texts = Annotated[list[str], Field(min_length=1, max_length=10_000, fail_fast=True)]


def _read_prompts(value: Any) -> tuple[str | Tokens, ...]:
    """Validate one prompt or a list of them, as texts or token ids, and return them as a tuple."""
    several = isinstance(value, list) and value and not isinstance(value[0], int)
    prompts = value if several else [value]
    if len(prompts) > MAX_JOBS:
        raise ValueError(f"at most {MAX_JOBS} prompts can be sent at once")
    if (count := sum(len(prompt) for prompt in prompts if isinstance(prompt, list))) > MAX_REQUEST_TOKENS:
        raise ContextTooLong(f"A request may have {MAX_REQUEST_TOKENS:,} tokens, and this one has {count:,}.")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError("must be a text, a list of token ids, or a list of either")
    return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts)


Prompts = Annotated[
    tuple[str | Tokens, ...],
    PlainValidator(_read_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
]


class JsonSchema(Section):
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(default_factory=lambda: {"type": "object"}, alias="schema")

    @property
    def described(self) -> dict[str, Any]:
        """The schema with its description, as it is shown to the model."""
        return ({"description": self.description} if self.description else {}) | self.schema_


class ResponseFormat(Section):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Constraint | None:
        """Return the JSON constraint that this format asks for, or None for plain text."""
        if self.type == "json_schema" and not self.json_schema:
            raise InvalidRequest("response_format.json_schema is required.", param="response_format")
        schema = self.json_schema.schema_ if self.json_schema else {"type": "object"}
        is_strict = bool(self.json_schema and self.json_schema.strict)
        return None if self.type == "text" else Constraint("json", schema, "response_format", is_strict)


class StructuredOutputs(Section):
    json_: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None


class StreamOptions(Section):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Padding against traffic analysis; it cannot change an answer.


class GenerationBody(Body, SamplingDefaults):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = Field(default_factory=list)
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=256)] = Field(default_factory=list)
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    priority: Annotated[Integer, Field(ge=-100, le=100)] = 0
    structured_outputs: StructuredOutputs = StructuredOutputs()
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    cache_salt: Label = ""
    prompt_cache_key: Label = ""
    # vLLM's older spellings of structured_outputs.
    guided_json: Json[dict[str, Any]] | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    def to_request(
        self, constraint: Constraint | None, max_tokens: int | None = None, **fields: Any
    ) -> Request:
        """Build the internal `Request` from the body's sampling, stop and structured output settings.

        `fields` are further `Request` fields, and `max_tokens` overrides the body's. `constraint` comes from
        a field such as `response_format`: raise InvalidRequest if the body has a second output constraint.
        """
        if self.stream_options.include_obfuscation:
            leave_out("stream_options.include_obfuscation")
        given = self.structured_outputs.model_dump(by_alias=True, exclude_none=True)
        constraints = [
            Constraint(kind, given[kind], f"structured_outputs.{kind}") for kind in _KINDS if kind in given
        ]
        guided = (Constraint(kind, getattr(self, f"guided_{kind}"), f"guided_{kind}") for kind in _KINDS)
        constraints += [each for each in guided if each.value is not None]
        constraints += [constraint] if constraint else []
        if len(constraints) > 1:
            first, second = (constraint.param for constraint in constraints[:2])
            raise InvalidRequest(f"{first} cannot be combined with {second}.", param=first)
        sampling = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if max_tokens is not None:
            sampling["max_tokens"] = max_tokens
        return Request(
            sampling=SamplingDefaults.unchecked(sampling),
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=tuple(self.stop_token_ids),
            logit_bias=self.logit_bias,
            priority=self.priority,
            shows_special=not self.skip_special_tokens,
            keeps_stop=self.include_stop_str_in_output,
            cache_salt=self.cache_salt,
            session=self.prompt_cache_key,
            constraint=constraints[0] if constraints else None,
            **fields,
        )


class CompletionBody(GenerationBody):
    n: Choices = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    beam_width: Annotated[Integer, Field(ge=1, le=32)] = 1
    length_penalty: Annotated[Number, Field(ge=-10, le=10)] = 1
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1, lt=2**31)] | None = None

    def to_request(
        self, constraint: Constraint | None, max_tokens: int | None = None, **fields: Any
    ) -> Request:
        """Build the internal request, adding the beam search and prompt truncation settings."""
        if self.beam_width > 1 and self.stream:
            raise InvalidRequest(
                "Beam search cannot be streamed: the best beam is known only at the end.", param="beam_width"
            )
        beams = {"beam_width": self.beam_width, "length_penalty": self.length_penalty}
        last_tokens = self.truncate_prompt_tokens
        return super().to_request(constraint, max_tokens, keep_last_tokens=last_tokens, **beams, **fields)


# These concern OpenAI's billing, abuse monitoring and cache placement.
BOOKKEEPING = (
    "user",
    "safety_identifier",
    "service_tier",
    "prompt_cache_options",
    "prompt_cache_retention",
)
