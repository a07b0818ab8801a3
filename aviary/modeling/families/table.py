"""Finds a checkpoint's family."""

from collections.abc import Mapping
from typing import Any, Final

from aviary.modeling.families.classic import CLASSIC
from aviary.modeling.families.family import Config, Family
from aviary.modeling.families.granite import GRANITE
from aviary.modeling.families.hybrid import HYBRID
from aviary.modeling.families.routed import ROUTED

FAMILIES: Final[Mapping[str, Family]] = CLASSIC | ROUTED | HYBRID | GRANITE  # By model_type.

# Multimodal model types, and the language model of each, unless its config names another.
WRAPPERS: Final = {
    "mistral3": "mistral",
    "kimi_k25": "deepseek_v3",
    "idefics3": "llama",
    "smolvlm": "llama",
} | {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")}


def family_of(given: Config) -> Family | None:
    """Return Aviary's own description of the architecture in a config.json, or None if it has none."""
    kind: str = given.get("model_type", "")
    if kind in WRAPPERS:
        kind = (given.get("text_config") or {}).get("model_type") or WRAPPERS[kind]
    return FAMILIES.get(WRAPPERS.get(kind, kind))


def _as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value in a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def language_config(given: Config) -> dict[str, Any]:
    """Flatten a config.json to its language model's settings, with the family's keys renamed to Llama's.

    `text_config` is merged in, the family's defaults are added, and null values are dropped.
    """
    family, text = family_of(given) or Family(), given.get("text_config") or {}
    outer = {
        key: given[key]
        for key in ("architectures", "quantization_config", "tie_word_embeddings")
        if given.get(key)
    }
    own = {**given, **text, **outer, "model_type": given.get("model_type", "")}
    if ends := [*_as_list(given.get("eos_token_id")), *_as_list(text.get("eos_token_id"))]:
        own["eos_token_id"] = list(dict.fromkeys(ends))  # The end of a turn may be named in only one.
    renamed = {ours: own[theirs] for theirs, ours in family.renamed.items() if own.get(theirs) is not None}
    merged = {**family.defaults, **own, **renamed}  # An explicit null switches a default off.
    if "layer_kinds" in merged:
        merged["num_hidden_layers"] = len(merged["layer_kinds"])
    return {key: value for key, value in merged.items() if value is not None}
