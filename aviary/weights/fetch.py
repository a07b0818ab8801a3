"""Finds a model's files, wherever its config says they are."""

from pathlib import Path

from aviary.config.schema import EngineConfig, S3Mirror
from aviary.errors import SetupError
from aviary.machine import cache_folder
from aviary.weights.gguf.folder import gguf_folder
from aviary.weights.snapshot import ADAPTER, CONFIG, MODEL, Layout, Progress, find_gap


def fetch(config: EngineConfig, *, weights: bool, progress: Progress = lambda *_: None) -> Path:
    """Return a local folder with the config and tokenizer, and with the weights if asked."""
    source = (config.source, config.model_init_kwargs.revision, config.s3_mirror_config)
    return _fetch(*source, MODEL, weights=weights, progress=progress)


def fetch_draft(config: EngineConfig, *, weights: bool, progress: Progress = lambda *_: None) -> Path:
    """The same for its draft model, or its head, which has no tokenizer."""
    own = config.speculation
    assert own and own.model_id
    layout = MODEL._replace(has_tokenizer=own.method == "draft")
    return _fetch(
        own.model_id, own.revision, own.s3_mirror_config, layout, weights=weights, progress=progress
    )


def fetch_config(config: EngineConfig) -> Path:
    """Return a folder with the config, though the weights or the tokenizer may be missing."""
    if (folder := Path(config.source)).is_absolute() and (folder / CONFIG.config).is_file():
        return folder
    source = (config.source, config.model_init_kwargs.revision, config.s3_mirror_config)
    return _fetch(*source, CONFIG, weights=False, progress=lambda *_: None)


def fetch_adapters(config: EngineConfig, *, weights: bool) -> list[Path]:
    return [
        _fetch(
            each.source,
            each.revision,
            each.s3_mirror_config,
            ADAPTER,
            weights=weights,
            progress=lambda *_: None,
        )
        for each in config.lora_adapters
    ]


def _fetch(
    source: str,
    revision: str | None,
    mirror: S3Mirror | None,
    layout: Layout,
    *,
    weights: bool,
    progress: Progress,
) -> Path:
    if mirror:
        from aviary.weights.s3 import fetch_from_s3  # boto3 is slow to import.

        return fetch_from_s3(mirror, cache_folder(), layout, weights=weights, progress=progress)
    folder = Path(source).expanduser()
    if folder.is_absolute() or source.startswith("."):
        if folder.suffix.lower() == ".gguf":
            return gguf_folder(folder)
        if not folder.is_dir():
            section = "engine_config" if layout is not ADAPTER else "engine_config.lora_adapters"
            raise SetupError(f"{folder}: no such folder. Check {section}.hf_model_id.")
        if gap := find_gap(folder, layout, weights=True):
            raise SetupError(f"{folder}: {gap}.")
        return folder
    from aviary.weights.hub import fetch_from_hub, fetch_gguf

    if ":" in source:
        name, _, kind = source.partition(":")
        return gguf_folder(fetch_gguf(name, kind, revision, progress))
    return fetch_from_hub(source, revision, layout, weights=weights, progress=progress)
