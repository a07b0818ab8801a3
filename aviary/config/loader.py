"""Turns `--model` arguments into model configs."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from aviary.config.catalog import catalog_files
from aviary.config.dialects import translate
from aviary.config.dialects.litellm import is_litellm, read_litellm
from aviary.config.dialects.modelfile import hub_id_of, is_modelfile, read_modelfile, read_stored_model
from aviary.config.dialects.ollama_store import find_manifest, list_store
from aviary.config.dialects.translation import Change, Translated
from aviary.config.dialects.vllm_options import OUR_KEYS
from aviary.config.document import MAX_BYTES, Document, document_of, parse_document
from aviary.config.schema import EngineConfig, ModelConfig
from aviary.config.validate import restore_text, validate
from aviary.errors import SetupError
from aviary.files import read_text

logger = logging.getLogger(__name__)

_SUFFIXES = (".yaml", ".yml", ".json")
# A Hub id may end in a GGUF file's quantization.
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:\w[\w.-]*)?", re.ASCII)
_YAML_TEXT = re.compile(r"\s*\{|\w+: |.*\n")

ModelSource = str | Path | Mapping[str, Any] | BaseModel


class LoadedFile(NamedTuple):
    origin: str
    config: ModelConfig
    dialect: str | None = None  # None for a file of ours.
    changes: tuple[Change, ...] = ()
    api_key: str | None = None  # One that the file asks of callers, as LiteLLM's `master_key` does.


def load_models(
    items: Iterable[ModelSource], on_disabled: Callable[[str], None] | None = None
) -> list[ModelConfig]:
    """Load model configs from `--model` arguments, YAML text, mappings or config objects.

    Disabled models are left out, and `on_disabled` is called with each one's id. Raise SetupError for a
    duplicate id, or if no model is left and there is no `on_disabled`.
    """
    warn_of_dialects(models := read_models(items, on_disabled))
    return [model.config for model in models]


def warn_of_dialects(models: Iterable[LoadedFile]) -> None:
    """Log a warning for the models that were translated from another tool's format."""
    by_dialect: dict[str | None, list[str]] = {}
    for model in models:
        by_dialect.setdefault(model.dialect, []).append(model.config.model_id)
    for dialect in filter(None, by_dialect):
        logger.warning(
            "%s: read as a file of %s. `aviary check` lists what was translated or dropped.",
            ", ".join(by_dialect[dialect]),
            dialect,
        )


def read_models(
    items: Iterable[ModelSource], on_disabled: Callable[[str], None] | None = None
) -> list[LoadedFile]:
    """Load the enabled models of `--model` arguments, each with its source file and translated keys.

    `on_disabled` is called with each disabled model's id. Raise SetupError for a duplicate id, or if no model
    is left and there is no `on_disabled`.
    """
    origins: dict[str, str] = {}
    models = []
    for number, item in enumerate(items, 1):
        for model in _read_item(item, f"inline model {number}"):
            if not model.config.enabled:
                if on_disabled:
                    on_disabled(model.config.model_id)
                continue
            for name in model.config.served_ids:
                if name in origins:
                    raise SetupError(
                        f"{model.origin}: engine_config.model_id: {name!r} is already used by "
                        f"{origins[name]}; give each model its own"
                    )
                origins[name] = model.origin
            models.append(model)
    if not models and not on_disabled:
        raise SetupError("Every model file has `enabled: false`, so there is nothing to serve.")
    return models


def _read_item(item: ModelSource, name: str) -> Iterable[LoadedFile]:
    """Load the models of one config object, mapping, YAML text or path. `name` labels inline ones."""
    if isinstance(item, ModelConfig):
        return [LoadedFile(name, item)]
    if isinstance(item, BaseModel):  # Ray's LLMConfig.
        item = item.model_dump(include=item.model_fields_set)
    if isinstance(item, Mapping):
        return _read(document_of(item, name), Path())
    if isinstance(item, str) and _YAML_TEXT.match(item):
        return _read(parse_document(item, name), Path())
    if not isinstance(item, str | Path):
        raise SetupError(f"{name}: must be a path, a Hub id, YAML text or a mapping")
    return _expand(str(item))


def _expand(argument: str) -> Iterator[LoadedFile]:
    """Yield the models that an argument names: a file, a folder, or a catalog, Ollama or Hub name."""
    path = Path(argument).expanduser()
    if (path / "config.json").is_file():
        engine = EngineConfig(model_id=path.absolute().name, hf_model_id=str(path.resolve()))
        yield LoadedFile(argument, ModelConfig(engine_config=engine))
    elif _is_gguf(path):
        name = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
        yield LoadedFile(
            argument, ModelConfig(engine_config=EngineConfig(model_id=name, hf_model_id=str(path.absolute())))
        )
    elif stored := list_store(path):
        yield from _read_store(stored)
    elif path.is_dir():
        if not (files := sorted(_model_files(path))):
            raise SetupError(f"{argument}: the folder has neither a model's config.json nor any .yaml file")
        yield from (model for file in files for model in _read_file(file))
    elif path.exists():
        yield from _read_file(path)
    elif listed := catalog_files().get(argument):
        yield from _read_file(listed)
    elif manifest := find_manifest(argument):
        yield _validated(read_stored_model(argument, manifest), "Ollama")
    elif on_hub := hub_id_of(argument):
        engine = EngineConfig(model_id=argument.removesuffix(":latest"), hf_model_id=on_hub)
        yield LoadedFile(argument, ModelConfig(engine_config=engine))
    elif (":" in argument or path.suffix.lower() not in (*_SUFFIXES, ".gguf")) and HUB_ID.fullmatch(argument):
        yield LoadedFile(argument, ModelConfig(engine_config=EngineConfig(model_id=argument)))
    else:
        nearest = get_close_matches(str(path), map(str, path.parent.glob("*")), n=1, cutoff=0.8)
        nearest = [path.stem] if path.stem in catalog_files() else nearest
        raise SetupError(
            f"{argument}: no such file or folder" + "".join(f"; did you mean {n}?" for n in nearest)
        )


def _is_gguf(path: Path) -> bool:
    """Detect a GGUF file by its suffix or its magic bytes, since Ollama names files by their hash."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return False


def _model_files(folder: Path) -> Iterator[Path]:
    """Yield the YAML, JSON and Modelfiles under a folder, skipping hidden entries and checkpoints."""
    for entry in folder.iterdir():
        if entry.name.startswith("."):  # Editors' and macOS's side files, and a Kubernetes volume's copies.
            continue
        if entry.is_dir() and not (entry / "config.json").exists():
            yield from _model_files(entry)
        elif entry.suffix.lower() in (*_SUFFIXES, ".modelfile") or entry.name.lower() == "modelfile":
            yield entry


def _read_store(manifests: Mapping[str, Path]) -> Iterator[LoadedFile]:
    """Yield the models in Ollama's store. Skip with a warning those that fail, or raise if all do."""
    problems = []
    for name, manifest in manifests.items():
        try:
            yield _validated(read_stored_model(name, manifest), "Ollama")
        except SetupError as error:
            problems.append(str(error))
    if len(problems) == len(manifests):
        raise SetupError("\n".join(problems))
    for problem in problems:
        logger.warning("A model is left out. %s", problem)


def _read_file(path: Path) -> list[LoadedFile]:
    """Load the models in a Modelfile or a YAML file."""
    if is_modelfile(path, text := read_text(path, MAX_BYTES)):
        return [_validated(read_modelfile(path, text), "Ollama")]
    return _read(parse_document(text, str(path)), path.parent)


def _validated(translated: Translated, dialect: str) -> LoadedFile:
    """Validate a model config translated from the tool `dialect`, and return it with its origin."""
    document, changes = translated
    return LoadedFile(document.place(("engine_config",)), validate(document, ModelConfig), dialect, changes)


def _read(document: Document, base: Path) -> list[LoadedFile]:
    """Translate and validate a document's models. Relative folders are looked for in `base` first.

    Upstream API keys that a LiteLLM file spells out are put into `os.environ`.
    """
    if is_litellm(document):
        models, master_key, upstream_keys = read_litellm(document)
        os.environ.update(upstream_keys)  # A config is kept and shown, so it only names its key's variable.
        return [_validated(model, "LiteLLM")._replace(api_key=master_key) for model in models]
    for keys in list(document.spellings):
        if keys[-3:-1] == ("runtime_env", "env_vars"):
            restore_text(document, keys)
    dialect, changes = translate(document)
    config = anchor_folders(validate(document, ModelConfig, OUR_KEYS), base)
    return [LoadedFile(document.place(("engine_config", "model_id")), config, dialect, changes)]


def anchor_folders(config: ModelConfig, base: Path) -> ModelConfig:
    """Return the config with its local model, draft and adapter paths made absolute, trying `base` first.

    Workers have other working directories.
    """
    if config.is_remote:
        return config
    engine = config.engine_config
    if folder := _find_folder(engine.source, base):
        engine = engine.model_copy(update={"hf_model_id": folder})
    if engine.speculation and engine.draft and (folder := _find_folder(engine.draft.source, base)):
        engine = engine.model_copy(
            update={"speculation": engine.speculation.model_copy(update={"model_id": folder})}
        )
    if engine.lora_adapters:
        folders = [_find_folder(entry.source, base, "adapter_config.json") for entry in engine.lora_adapters]
        adapters = tuple(
            adapter.model_copy(update={"hf_model_id": folder or adapter.hf_model_id})
            for adapter, folder in zip(engine.lora_adapters, folders, strict=True)
        )
        engine = engine.model_copy(update={"lora_adapters": adapters})
    if engine.lora_source and not engine.lora_source.startswith("s3://"):
        path = Path(engine.lora_source).expanduser()
        source = base / path if (base / path).is_dir() else path
        engine = engine.model_copy(update={"lora_source": str(source.absolute())})
    return config.model_copy(update={"engine_config": engine})


def _find_folder(source: str, base: Path, marker: str = "config.json") -> str | None:
    """Return the absolute path of `source` if it is a GGUF file or a folder that has `marker`, else None.

    A relative path is tried under `base`, and then in the working directory.
    """
    path = Path(source).expanduser()
    if file := next(filter(_is_gguf, (base / path, path)), None):
        return str(file.absolute())  # In the Hub's cache it is a link, whose target has no suffix.
    return next(
        (str(folder.resolve()) for folder in (base / path, path) if (folder / marker).is_file()), None
    )
