"""TGI's request, and the internal one that it becomes."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import Field

from aviary.api.bodies import Body
from aviary.api.openai.fields import Stop
from aviary.api.single_model import RANDOM_SETTINGS, choose_sampling
from aviary.config.base import Amount, Count, Integer, Number, PositiveCount, Section
from aviary.config.schema import Penalty, SamplingDefaults, Share
from aviary.engine.request import Constraint, Request
from aviary.errors import InvalidRequest
from aviary.service.backend import ModelCard

MAX_BEST_OF = 16
MAX_STOPS = 32
MAX_TOP_TOKENS = 20
_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1}


class Grammar(Section):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: str | dict[str, Any]

    def constraint(self, param: str = "parameters.grammar") -> Constraint:
        """Convert the grammar to a regex or JSON constraint. `param` is its path, for errors."""
        value: Any = self.value
        if self.type == "regex":
            if not isinstance(value, str):
                raise InvalidRequest(f"{param}.value must be a regular expression, as text.")
            return Constraint("regex", value, param)
        try:
            value = pydantic_core.from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
        except ValueError as error:
            raise InvalidRequest(f"{param}.value is not valid JSON: {error}.") from None
        if self.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)
        if not isinstance(value, dict):
            raise InvalidRequest(f"{param}.value must be a JSON Schema object.")
        return Constraint("json", value, param)


class GenerateParameters(Body):
    IGNORED: ClassVar[tuple[str, ...]] = ()

    max_new_tokens: PositiveCount | None = None
    do_sample: bool = False
    temperature: Amount | None = None
    top_k: Count | None = None
    top_p: Annotated[Share, Field(gt=0)] | None = None
    typical_p: Annotated[Share, Field(gt=0)] | None = None
    repetition_penalty: Annotated[Number, Field(ge=1e-3, le=1e3)] | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[Integer, Field(ge=0, lt=2**64)] | None = None
    watermark: bool = False
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = Field(default_factory=list)
    grammar: Grammar | None = None
    truncate: PositiveCount | None = None
    best_of: Annotated[PositiveCount, Field(le=MAX_BEST_OF)] = 1
    adapter_id: str | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Annotated[Count, Field(le=MAX_TOP_TOKENS)] = 0

    @property
    def at_random(self) -> bool:
        """Whether to sample rather than decode greedily. A setting with a neutral value does not count."""
        given = {
            name for name in self.model_fields_set & RANDOM_SETTINGS if getattr(self, name) != _NEUTRAL[name]
        }
        return self.temperature != 0 and (self.do_sample or bool(given))

    @property
    def wants_details(self) -> bool:
        """Whether the response has `details`: the request set `details` or `decoder_input_details`."""
        return self.details or self.decoder_input_details


class GenerateBody(Body):
    IGNORED: ClassVar[tuple[str, ...]] = ("options",)  # Caching and waiting, on Hugging Face's hosted API.

    inputs: Annotated[str, Field(min_length=1)]
    parameters: GenerateParameters = GenerateParameters(do_sample=True)
    stream: bool = False  # Only the base URL reads it. The other routes' names say which they do.

    def to_request(self, card: ModelCard, *, streaming: bool) -> Request:
        """Check the parameters against the model, and convert the body to the internal request.

        `best_of` becomes that many copies of the prompt.
        """
        given = self.parameters
        _refuse_conflicts(given, card, streaming=streaming)
        sampling = given.model_dump(include=set(SamplingDefaults.model_fields), exclude_defaults=True)
        if not given.at_random:
            sampling.pop("temperature", None)
        if given.max_new_tokens:
            sampling["max_tokens"] = given.max_new_tokens
        # Log-probabilities cost time, but only they come with each token's text.
        by_token = streaming or given.wants_details or given.best_of > 1 or _has_stops(given, card)
        return Request(
            prompts=(self.inputs,) * given.best_of,  # Unlike a choice, each prompt has a seed of its own.
            param="inputs",
            sampling=choose_sampling(card, sampling, at_random=given.at_random),
            stop=tuple(filter(None, given.stop)),
            constraint=given.grammar.constraint() if given.grammar else None,
            keep_last_tokens=given.truncate,
            logprobs=given.top_n_tokens if by_token else None,
            echo=given.decoder_input_details,
        )


def _has_stops(given: GenerateParameters, card: ModelCard) -> bool:
    """Return whether the request or the model's file sets any stop sequence."""
    return bool(given.stop or card.config.engine_config.generation.stopping_sequences)


def _refuse_conflicts(given: GenerateParameters, card: ModelCard, *, streaming: bool) -> None:
    """Raise InvalidRequest for parameters that TGI does not allow together, or for this model."""
    several = given.best_of > 1
    conflicts = {
        "best_of above 1 needs sampling. Set do_sample.": several and not given.at_random,
        "best_of above 1 cannot be combined with seed.": several and given.seed is not None,
        "best_of above 1 cannot be streamed: the best is known only at the end.": several and streaming,
        "decoder_input_details cannot be streamed.": given.decoder_input_details and streaming,
        f"truncate must be at most {card.max_input}, the longest prompt that this model takes.": (
            card.max_input and (given.truncate or 0) > card.max_input
        ),
    }
    for message, found in conflicts.items():
        if found:
            raise InvalidRequest(f"parameters.{message}")
