"""Finds a model's files, wherever its config says they are."""

import os
from pathlib import Path

from aviary.config.schema import EngineConfig
from aviary.errors import SetupError
from aviary.weights.snapshot import Progress, find_gap


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aviary"
    return Path(os.environ.get("AVIARY_CACHE") or default)


def fetch(config: EngineConfig, *, weights: bool, progress: Progress = lambda *_: None) -> Path:
    """Return a local folder with the config and tokenizer, and with the weights if asked."""
    if config.s3_mirror_config:
        from aviary.weights.s3 import fetch_from_s3  # boto3 is slow to import.

        return fetch_from_s3(config.s3_mirror_config, cache_folder(), weights=weights, progress=progress)
    folder = Path(config.source).expanduser()
    if folder.is_absolute() or config.source.startswith("."):
        if not folder.is_dir():
            raise SetupError(f"{folder}: no such folder. Check engine_config.hf_model_id.")
        if gap := find_gap(folder, weights=True):
            raise SetupError(f"{folder}: {gap}.")
        return folder
    from aviary.weights.hub import fetch_from_hub

    return fetch_from_hub(
        config.source, config.model_init_kwargs.revision, weights=weights, progress=progress
    )
