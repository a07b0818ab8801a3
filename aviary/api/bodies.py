"""Base classes for request bodies, which decide whether an extra field is refused or ignored."""

from collections.abc import Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator

from aviary.api.notices import leave_out
from aviary.config.base import Section
from aviary.errors import InvalidRequest
from aviary.garbage import gc_paused

_MAX_FIELDS = 100  # More than any body has. Each unknown one costs an error.
_MAX_VALIDATION_ERRORS = 10_000  # Describing one takes a kilobyte.
_MISSPELLING_SIMILARITY = 0.8

# Other servers' parameters, and those of our other routes, that would change the answer.
_DECISIVE = frozenset(
    """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words beam_width best_of chat_template
    continue_final_message custom_logit_processor do_sample documents dry_multiplier dynatemp_range ebnf
    echo enable_thinking format grammar guided_decoding_backend guided_whitespace_pattern input input_type
    instruction json_schema length_penalty logits_processors logprobs lora_path lora_request
    max_completion_tokens max_new_tokens max_output_tokens messages min_new_tokens mirostat n n_predict
    no_repeat_ngram_size no_stop_trim normalize num_beams num_predict options prompt prompt_embeds
    reasoning_budget reasoning_effort regex repeat_last_n repeat_penalty response_format return_token_ids
    spaces_between_special_tokens stop_regex stop_sequences structural_tag suffix system task tfs_z think
    thinking tool_choice tools top_a top_n_sigma truncate_prompt_tokens use_beam_search xtc_probability
    """.split()  # noqa: SIM905
)


# These ask for something even when they are false or 0.
_DECISIVE_WHEN_OFF = (
    *("add_generation_prompt", "add_special_tokens", "do_sample", "enable_thinking", "normalize"),
    *("reasoning_budget", "think", "thinking"),
)


def _is_decisive(name: str, value: Any) -> bool:
    """Return whether ignoring this unknown parameter would change the answer."""
    return name in _DECISIVE_WHEN_OFF or (name in _DECISIVE and bool(value))


class Refusal(NamedTuple):
    """Why a parameter is not supported, and the values for which it is accepted anyway."""

    reason: str
    no_op_values: tuple[Any, ...] = ()  # Values that ask for what happens anyway.


class Body(Section):
    """A parameter is honoured, or refused by name, or ignored and named in a header."""

    IGNORED: ClassVar[tuple[str, ...]] = ("user",)
    REFUSED: ClassVar[Mapping[str, Refusal]] = {}

    @classmethod
    def set_aside_unknown(cls, data: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Return the body without the unknown fields that are safe to ignore, and their names.

        Clients often add such fields. One that looks misspelt, or would change the answer, stays in.
        """
        known = {*cls.model_fields, *cls.IGNORED, *cls.REFUSED}
        given = islice((name for name, value in data.items() if value is not None), _MAX_FIELDS)
        unknown = [name for name in given if name not in known]
        ignorable = [
            name for name in unknown if not cls._closest_field(name) and not _is_decisive(name, data[name])
        ]
        if ignorable:
            data = {name: value for name, value in data.items() if name not in ignorable}
        return data, ignorable

    @classmethod
    def _closest_field(cls, name: str) -> str | None:
        """Return the field of which `name` is probably a misspelling, or None."""
        names = {field.replace("_", ""): field for field in cls.model_fields}
        spelt = name[:100].lower().replace("_", "").replace("-", "")
        matches = get_close_matches(spelt, names, 1, _MISSPELLING_SIMILARITY)
        return names[matches[0]] if matches else None

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_many_mistakes(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate the body, and raise one InvalidRequest in place of over 10,000 validation errors."""
        try:
            with gc_paused():  # Walking new objects again and again would double a large body's time.
                return validate(data)
        except ValidationError as error:
            if error.error_count() <= _MAX_VALIDATION_ERRORS:
                raise
        raise InvalidRequest(
            f"The body has more than {_MAX_VALIDATION_ERRORS:,} unknown keys or values of the wrong type. "
            "Check its largest field."
        )

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        """Drop a raw body's nulls, its IGNORED fields, and REFUSED fields whose value has no effect.

        Other REFUSED fields, and misspelt ones, get marker values, so that validation reports them all.
        """
        if not isinstance(data, dict):
            return data
        screened: dict[str, Any] = {}
        for name, value in islice((item for item in data.items() if item[1] is not None), _MAX_FIELDS):
            if refusal := cls.REFUSED.get(name):
                screened |= {} if value in refusal.no_op_values else {name: refusal}
            elif name in cls.model_fields:
                screened[name] = value
            elif name in cls.IGNORED:
                leave_out(name)
            else:
                screened[name] = NearMiss(meant) if (meant := cls._closest_field(str(name))) else value
        return screened


class NearMiss(NamedTuple):
    """Replaces a misspelt field's value, so that the error can suggest the field that was meant."""

    meant: str


class Lenient(Section):
    """A part of a body to which clients add fields of their own. A response header names those."""

    model_config = ConfigDict(extra="allow")

    PLACE: ClassVar[str] = ""  # This part's path in the body, which prefixes its fields in that header.

    def names_unknown_fields(self) -> bool:
        """Return whether this nested object's unknown fields are listed in the x-aviary-ignored header."""
        return True

    @model_validator(mode="after")
    def _report_unknown_fields(self) -> Self:
        """List this nested object's non-empty unknown fields in the x-aviary-ignored header."""
        if self.model_extra and self.names_unknown_fields():
            given = (name for name, value in self.model_extra.items() if value not in (None, False, [], {}))
            leave_out(*(f"{self.PLACE}.{name}" for name in islice(given, _MAX_FIELDS)))
        return self


def at_most(count: int) -> BeforeValidator:
    """Return a validator that refuses a dict of more than `count` keys before validating its values.

    Pydantic's own bound is checked only after every value.
    """

    def check(given: Any) -> Any:
        """Raise ValueError if `given` is a dict with more than `count` keys."""
        if isinstance(given, dict) and len(given) > count:
            raise ValueError(f"it may have at most {count} keys")
        return given

    return BeforeValidator(check)
