"""Keeps a model file sent over HTTP from running code, reading the server's files or sending secrets."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from aviary.config.loader import HUB_ID
from aviary.config.schema import ModelConfig
from aviary.errors import Forbidden

# Keys that are refused at any depth of a file, each with the reason.
GUARDED_KEYS = {
    "trust_remote_code": "runs the checkpoint's code",
    "runtime_env": "can run code",
    "vllm_args": "can run code and read the server's files",
    "endpoint_url": "sends the service's AWS credentials there",
}


def check_sent_file(config: ModelConfig, allowed: Collection[str]) -> None:
    """Raise Forbidden if a model file could run code, read local files or call another server.

    `allowed` holds the operator's --admin-allow values: the keys, folders and URLs that are permitted anyway.
    """
    if config.is_remote:
        return _check_remote(config, allowed)
    for path, value in _walk_keys(config.model_dump(exclude_defaults=True)):
        key = path.rpartition(".")[2]
        if key in GUARDED_KEYS and key not in allowed:
            raise _refusal(config, f"{path} {GUARDED_KEYS[key]}", key)
        if key == "revision" and (str(value).startswith("/") or ".." in str(value)):
            raise Forbidden(f"{config.model_id}: {path} must be a branch, a tag or a commit.")
    engine, folders = config.engine_config, [Path(each).resolve() for each in allowed if each.startswith("/")]
    for part in filter(None, (engine, engine.draft, *engine.lora_adapters)):
        if not _is_allowed_source(part.source, folders):
            raise _refusal(
                config, f"{part.source!r} is no Hub id, and could be any of the server's files", "FOLDER"
            )
    source = engine.lora_source
    if source and not (source.startswith("s3://") or _is_in_folders(source, folders)):
        raise _refusal(config, "engine_config.lora_source could be any of the server's folders", "FOLDER")
    return None


def _check_remote(config: ModelConfig, allowed: Collection[str]) -> None:
    """Raise Forbidden unless `allowed` names a remote model's URL, with its API key variable if it has one.

    The entry `remote` permits any URL and variable.
    """
    url, variable = config.remote.url, config.remote.api_key_env
    pairs = [re.fullmatch(r"(?:(\w+)=)?(.*?)/*", each) for each in allowed]
    if "remote" in allowed or any(pair and pair[2] == url and variable in (None, pair[1]) for pair in pairs):
        return
    sent = f"prompts and the value of {variable}" if variable else "prompts"
    raise _refusal(
        config, f"engine_config.remote sends {sent} to {url}", f"{variable}={url}" if variable else url
    )


def _is_allowed_source(source: str, folders: Collection[Path]) -> bool:
    """Return whether a source is a Hub id that no local path shadows, or a path in one of `folders`."""
    if HUB_ID.fullmatch(source):
        return not Path(source).exists()  # A folder of that name would be read in place of the Hub.
    return _is_in_folders(source, folders)


def _is_in_folders(source: str, folders: Collection[Path]) -> bool:
    """Return whether `source` is an absolute path that resolves to within one of `folders`."""
    is_path = source.startswith("/") and source.isprintable()
    return is_path and any(Path(source).resolve().is_relative_to(folder) for folder in folders)


def _walk_keys(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of every key, at any depth, except the top-level `aliases`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if path or key != "aliases":  # Its keys are the operator's own names.
                yield f"{path}{key}", inner
                yield from _walk_keys(inner, f"{path}{key}.")
    elif isinstance(value, tuple):
        for inner in value:
            yield from _walk_keys(inner, path)


def _refusal(config: ModelConfig, reason: str, allowance: str) -> Forbidden:
    """Return the Forbidden error for a model file, naming the --admin-allow value that permits it."""
    return Forbidden(
        f"{config.model_id}: {reason}, so it cannot be sent over HTTP. Apply the file on the server, or "
        f"start the service with --admin-allow {allowance} (in a Serve config, `admin_allow`)."
    )
