"""Ollama's options, which its requests and its Modelfiles share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "seed")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
# Samplers that we lack, each with the value that turns it off.
_LACKING = {"mirostat": 0, "tfs_z": 1}
# These choose how Ollama loads a model, or tune what is off or absent here.
IDLE_OPTIONS = frozenset(
    """
    embedding_only f16_kv logits_all low_vram main_gpu mirostat_eta mirostat_tau num_batch num_gpu num_gqa
    num_keep num_thread numa penalize_newline repeat_last_n use_mlock use_mmap vocab_only
    """.split()  # noqa: SIM905
)


class SortedOptions(NamedTuple):
    sampling: dict[str, Any]  # Keyed by our names, and not yet validated.
    refused: list[str]
    others: list[str]


def sort_options(options: Mapping[str, Any]) -> SortedOptions:
    """Split Ollama's options into our sampling settings, unsupported samplers' names, and other names.

    `stop` is left to the caller.
    """
    given = {name: value for name, value in options.items() if value is not None and name != "stop"}
    sampling = {ours: given[name] for name, ours in _SAMPLING.items() if name in given}
    if sampling.get("max_tokens") in (0, -1, -2):  # No limit but the context.
        del sampling["max_tokens"]
    if sampling.get("seed") == -1:
        del sampling["seed"]
    if given.get("repeat_last_n") == 0:
        del given["repeat_last_n"]
        sampling["repetition_penalty"] = 1
    refused = [name for name, off in _LACKING.items() if given.get(name, off) != off]
    return SortedOptions(sampling, refused, [name for name in given if name not in _SAMPLING | _LACKING])


def ollama_option_name(ours: str) -> str:
    """Return Ollama's name for one of our sampling settings."""
    return next((name for name, translated in _SAMPLING.items() if translated == ours), ours)
