"""Finds a model's files, wherever its config says they are."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from aviary.config.schema import AdapterSource, EngineConfig, ModelInit, S3Mirror, Speculation
from aviary.errors import SetupError
from aviary.machine import cache_folder
from aviary.weights.config_overrides import with_overrides
from aviary.weights.gguf.folder import gguf_folder
from aviary.weights.snapshot import ADAPTER, CONFIG, MODEL, Layout, Progress, find_missing_or_damaged

Commits = Mapping[str, str]  # The commit that each Hub repository's NAME@REVISION stood for.
Revised = TypeVar("Revised", ModelInit, Speculation, AdapterSource)


def _ignore_progress(done: int, total: int) -> None:
    pass


class _Source(NamedTuple):
    """Where a checkpoint comes from (a Hub id, a path or an S3 mirror), and which files it has."""

    name: str
    revision: str | None
    mirror: S3Mirror | None
    layout: Layout

    @property
    def is_local(self) -> bool:
        """Whether the name is a filesystem path, rather than a Hub repository id."""
        return Path(self.name).expanduser().is_absolute() or self.name.startswith(".")

    @property
    def reference(self) -> str:
        """The string NAME@REVISION, by which the source's pinned Hub commit is looked up."""
        return f"{self.name}@{self.revision or 'main'}"


def _model_source(config: EngineConfig, layout: Layout = MODEL) -> _Source:
    """Return where the main model comes from. `layout` says which of its files are wanted."""
    return _Source(config.source, config.model_init_kwargs.revision, config.s3_mirror_config, layout)


def _draft_source(speculation: Speculation) -> _Source:
    """Return where the draft model or head comes from. Only a draft model must have a tokenizer."""
    assert speculation.model_id
    layout = MODEL._replace(has_tokenizer=speculation.method == "draft")
    return _Source(speculation.model_id, speculation.revision, speculation.s3_mirror_config, layout)


def _adapter_source(adapter: AdapterSource) -> _Source:
    return _Source(adapter.source, adapter.revision, adapter.s3_mirror_config, ADAPTER)


def fetch(config: EngineConfig, *, weights: bool, progress: Progress = _ignore_progress) -> Path:
    """Return a local folder with the model's config and tokenizer, and with the weights if asked.

    They are downloaded from the Hub or S3 if needed, and `config_overrides` is applied.
    """
    folder = _fetch(_model_source(config), weights=weights, progress=progress)
    return with_overrides(folder, config.model_init_kwargs.config_overrides)


def fetch_draft(config: EngineConfig, *, weights: bool, progress: Progress = _ignore_progress) -> Path:
    """Return the local folder of the draft model or draft head, downloading it if needed.

    The config must name one in `speculation`.
    """
    assert config.speculation
    return _fetch(_draft_source(config.speculation), weights=weights, progress=progress)


def fetch_config(config: EngineConfig) -> Path:
    """Return a local folder with the model's config.json, downloaded if needed and with its overrides.

    The weights and the tokenizer may be missing.
    """
    folder = Path(config.source)
    if not (folder.is_absolute() and (folder / CONFIG.config).is_file()):
        folder = _fetch(_model_source(config, CONFIG), weights=False)
    return with_overrides(folder, config.model_init_kwargs.config_overrides)


def fetch_adapters(config: EngineConfig, *, weights: bool) -> list[Path]:
    """Return a local folder for each listed LoRA adapter, downloaded if needed, with weights if asked."""
    return [_fetch(_adapter_source(adapter), weights=weights) for adapter in config.lora_adapters]


def resolve_commits(config: EngineConfig, known: Commits) -> dict[str, str]:
    """Return the commit hashes of the model, draft and adapters that are on the Hub, by NAME@REVISION.

    For each that is not in `known`, its small files are fetched, or for a GGUF model its whole file.
    """
    sources = [_model_source(config), *map(_adapter_source, config.lora_adapters)]
    if config.speculation and config.speculation.model_id:
        sources.append(_draft_source(config.speculation))
    on_hub = (source for source in sources if not (source.mirror or source.is_local))
    return {source.reference: known.get(source.reference) or _commit_of(source) for source in on_hub}


def pin_commits(config: EngineConfig, commits: Commits) -> EngineConfig:
    """Return the config with its Hub revisions replaced by hashes from `commits`, keyed by NAME@REVISION.

    It covers the model, the draft model and the LoRA adapters.
    """

    def pinned(section: Revised, source: _Source) -> Revised:
        """Return a config section with its revision replaced by the source's commit, if known."""
        commit = commits.get(source.reference)
        return section.model_copy(update={"revision": commit}) if commit else section

    if not commits:
        return config
    changes: dict[str, object] = {
        "model_init_kwargs": pinned(config.model_init_kwargs, _model_source(config)),
        "lora_adapters": tuple(pinned(adapter, _adapter_source(adapter)) for adapter in config.lora_adapters),
    }
    if config.speculation and config.speculation.model_id:
        changes["speculation"] = pinned(config.speculation, _draft_source(config.speculation))
    return config.model_copy(update=changes)


def _commit_of(source: _Source) -> str:
    """Fetch a Hub source's small files, or its GGUF file, and return the commit hash of their snapshot."""
    path = _fetch_from_hub(source, weights=False, progress=_ignore_progress)
    return next(folder.name for folder in (path, *path.parents) if folder.parent.name == "snapshots")


def _fetch(source: _Source, *, weights: bool, progress: Progress = _ignore_progress) -> Path:
    """Return a checkpoint's local folder, from S3, the Hub, a GGUF file or a folder on disk."""
    if source.mirror:
        from aviary.weights.s3 import fetch_from_s3  # boto3 is slow to import.

        return fetch_from_s3(source.mirror, cache_folder(), source.layout, weights=weights, progress=progress)
    if not source.is_local:
        path = _fetch_from_hub(source, weights=weights, progress=progress)
        return path if path.is_dir() else gguf_folder(path)
    path = Path(source.name).expanduser()
    if path.is_file() or path.suffix.lower() == ".gguf":
        return gguf_folder(path)
    if not path.is_dir():
        section = "engine_config" if source.layout is not ADAPTER else "engine_config.lora_adapters"
        raise SetupError(f"{path}: no such folder. Check {section}.hf_model_id.")
    if gap := find_missing_or_damaged(path, source.layout, weights=True):
        raise SetupError(f"{path}: {gap}.")
    return path


def _fetch_from_hub(source: _Source, *, weights: bool, progress: Progress) -> Path:
    """Download from the Hub if needed. Return the snapshot's folder, or for NAME:QUANTIZATION a GGUF file."""
    from aviary.weights.hub import fetch_from_hub, fetch_gguf

    name, _, quantization = source.name.partition(":")
    if quantization:
        return fetch_gguf(name, quantization, source.revision, progress)
    return fetch_from_hub(source.name, source.revision, source.layout, weights=weights, progress=progress)
