"""What a request's body may hold beside the fields that its route honours."""

from collections.abc import Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from pydantic import ConfigDict, model_validator

from aviary.config.base import Section

_MOST_FIELDS = 100  # More than any body has. Each unknown one costs an error.
_NEAR = 0.8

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
    return name in _DECISIVE_WHEN_OFF or (name in _DECISIVE and bool(value))


class Refusal(NamedTuple):
    reason: str
    harmless: tuple[Any, ...] = ()  # Values that ask for what happens anyway.


class Body(Section):
    """A parameter is honoured, or refused by name, or listed as one that cannot change an answer."""

    IGNORED: ClassVar[tuple[str, ...]] = ("user",)
    REFUSED: ClassVar[Mapping[str, Refusal]] = {}

    @classmethod
    def set_aside_unknown(cls, data: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Clients add fields every month. Returns the body less the idle ones, and their names."""
        known = {*cls.model_fields, *cls.IGNORED, *cls.REFUSED}
        given = islice((name for name, value in data.items() if value is not None), _MOST_FIELDS)
        unknown = [name for name in given if name not in known]
        idle = [name for name in unknown if not cls._meant(name) and not _is_decisive(name, data[name])]
        return {name: value for name, value in data.items() if name not in idle} if idle else data, idle

    @classmethod
    def _meant(cls, name: str) -> str | None:
        names = {field.replace("_", ""): field for field in cls.model_fields}
        spelt = name[:100].lower().replace("_", "").replace("-", "")
        return next((names[match] for match in get_close_matches(spelt, names, 1, _NEAR)), None)

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        """A refused field is left in, with its reason for a value, to be reported beside the others."""
        if not isinstance(data, dict):
            return data
        kept: dict[str, Any] = {}
        for name, value in islice((each for each in data.items() if each[1] is not None), _MOST_FIELDS):
            if refusal := cls.REFUSED.get(name):
                kept |= {} if value in refusal.harmless else {name: refusal}
            elif name in cls.model_fields:
                kept[name] = value
            elif name not in cls.IGNORED:
                kept[name] = NearMiss(meant) if (meant := cls._meant(str(name))) else value
        return kept


class NearMiss(NamedTuple):
    meant: str


class Lenient(Section):
    """For what clients copy back from our answers, with fields of their own added."""

    model_config = ConfigDict(extra="ignore")
