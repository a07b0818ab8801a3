"""Makes a folder that is a checkpoint with changed settings: its own config.json, and links to the rest.

Every reader then sees the same settings, transformers and vLLM included. It is kept under overrides-v1.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from aviary.errors import SetupError
from aviary.files import replacing
from aviary.machine import cache_folder
from aviary.weights import caches
from aviary.weights.snapshot import CONFIG, read_json

_KEY = "engine_config.model_init_kwargs.config_overrides"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# A config may lack these. Any other key that it lacks is more likely a typo.
_OPTIONAL_KEYS = (
    *(*_ROPE_KEYS, "rope_theta", "original_max_position_embeddings", "max_position_embeddings"),
    *("sliding_window", "is_matryoshka", "matryoshka_dimensions"),
)
# These name code to run or files to read, as do the keys that begin with an underscore.
_UNSAFE_KEYS = ("auto_map", "attn_implementation", "transformers_weights", "quantization_config")


def with_overrides(checkpoint: Path, overrides: Mapping[str, Any]) -> Path:
    """Return a cached folder that links to the checkpoint's files, with `overrides` in its own config.json.

    The checkpoint is not changed. With no overrides, it is returned itself.
    """
    if not overrides:
        return checkpoint
    content = json.dumps(
        _overridden(read_json(checkpoint / CONFIG.config), overrides), indent=2, default=str
    ).encode()
    folder = cache_folder() / "overrides-v1" / xxh3_64_hexdigest(bytes(checkpoint.absolute()) + content)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            _bring_up_to_date(folder, checkpoint.absolute(), content)
    except OSError as error:
        raise SetupError(
            f"{folder}: {error.strerror}. Run `aviary cache prune`, or set AVIARY_CACHE."
        ) from None
    caches.mark_used(folder / CONFIG.config)
    return folder


def _bring_up_to_date(folder: Path, checkpoint: Path, config: bytes) -> None:
    """Make `folder` hold symlinks to the checkpoint's files, and `config` as its own config.json.

    The checkpoint gains files over time, since its weights are fetched after its config.
    """
    links = {path.name: path for path in checkpoint.glob("[!.]*") if path.name != CONFIG.config}
    for path in folder.glob("[!.]*"):
        if path.is_symlink() and path.readlink() == links.get(path.name):
            del links[path.name]
        elif path.is_symlink() or path.name != CONFIG.config:
            path.unlink()
    for name, target in links.items():
        (folder / name).symlink_to(target)
    with suppress(FileNotFoundError):
        if (folder / CONFIG.config).read_bytes() == config:
            return
    with replacing(folder / CONFIG.config) as file:
        file.write(config)


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `config` in place, nested configs included. Refuse unsafe or unknown keys."""
    for key, value in overrides.items():
        if key in _UNSAFE_KEYS or key.startswith("_"):
            raise SetupError(f"{_KEY} cannot set {key}. Change it in a copy of the checkpoint.")
        language = config.get("text_config")
        if key.endswith("_config") and isinstance(config.get(key), dict) and isinstance(value, dict):
            config[key] = _overridden(config[key], value)
        elif isinstance(language, dict) and (key in language or key not in config):
            config["text_config"] = _overridden(language, {key: value})
        elif key in _ROPE_KEYS and isinstance(value, dict):
            _override_rope(config, value)
        elif key == "rope_theta" and "rope_parameters" in config:
            _override_rope(config, {key: value})
        elif key in config or key in _OPTIONAL_KEYS:
            config[key] = value
        else:
            raise SetupError(
                f"{_KEY} has {key!r}, which the checkpoint's config does not. Check its spelling."
            )
    return config


def _override_rope(config: dict[str, Any], given: dict[str, Any]) -> None:
    """Merge RoPE settings into `config` in place, under the keys that its transformers version uses.

    Those are rope_parameters from transformers 5 on, and rope_theta and rope_scaling before.
    """
    given = {"rope_type" if key == "type" else key: value for key, value in given.items()}
    if isinstance(parameters := config.get("rope_parameters"), dict):
        parameters.get("full_attention", parameters).update(given)
        config.pop("rope_scaling", None)
        return
    if "rope_theta" in given:
        config["rope_theta"] = given.pop("rope_theta")
    if given:
        earlier = config.get("rope_scaling") or {}
        config["rope_scaling"] = {key: value for key, value in earlier.items() if key != "type"} | given
