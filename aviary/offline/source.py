"""Loads one model's config from any of the ways to name a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aviary.config.loader import ModelSource, load_models
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError


def one_model(source: ModelSource, changes: Mapping[str, Any] | None = None) -> ModelConfig:
    """Load exactly one model's config, and overlay `changes`, which has the model file's layout.

    A None in `changes` changes nothing. Raise SetupError for a remote model, or for several models.
    """
    config, *others = load_models([source])
    if others:
        raise SetupError(f"{source}: this holds {len(others) + 1} models. Name the file of one.")
    if config.is_remote:
        raise SetupError(
            f"{config.model_id} is a remote model, which only a service calls. Start one with `aviary run`, "
            "and send it requests, or a file at /v1/batches."
        )
    given = config.model_dump(mode="json", exclude_unset=True)
    changed = _overlay(given, changes or {})
    return config if changed == given else load_models([changed])[0]


def _overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` merged in at every depth. A None changes nothing."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(inner := base.get(key) or {}, Mapping):
            value = _overlay(inner, value) or None
        if value is not None:
            merged[key] = value
    return merged


def save_checkpoint(model: Any, tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Save an in-memory transformers model and its tokenizer to `folder`, and return a model file's dict."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise SetupError("A model in memory needs its tokenizer too: LLM(model, tokenizer).")
    if hasattr(model, "merge_and_unload"):
        raise SetupError("This is a PEFT model. Pass the result of its merge_and_unload().")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    precision = {"dtype": str(model.dtype).removeprefix("torch.")}
    name = model.name_or_path or type(model).__name__
    return {"engine_config": {"model_id": name, "hf_model_id": str(folder), "model_init_kwargs": precision}}
