"""Resolves what `aviary run` serves, from its arguments, another tool's config file and the state."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import typer

from aviary.cli.console import note
from aviary.config.dialects.litellm import is_litellm
from aviary.config.document import MAX_BYTES, parse_document
from aviary.config.key_file import key_file_settings
from aviary.config.loader import LoadedFile, read_models, warn_of_dialects
from aviary.config.overrides import override, read_assignments, read_vllm_config, split_arguments
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.errors import SetupError
from aviary.files import read_text
from aviary.service.accounts.kept_keys import check_access, read_kept_keys
from aviary.service.models.kept import KeptModels, find_kept_models, models_file
from aviary.storage.stores import open_store

Value = TypeVar("Value")


class Arguments:
    """The models and vLLM-style options of `aviary run`, from its command line and its --config file."""

    def __init__(self, context: typer.Context, words: Sequence[str], config: Path | None) -> None:
        """Split `words` into models and vLLM-style flags, which override those of the `config` file.

        A LiteLLM `config` counts as a model file instead. Raise SetupError for a misspelt flag of ours.
        """
        self._context = context
        self._models, flags = split_arguments(words)
        own = [flag for parameter in context.command.params for flag in parameter.opts]
        for name in flags.keys() - {"api_key", "tensor_parallel_size"}:
            if near := get_close_matches(flag := f"--{name.replace('_', '-')}", own, 1, 0.85):
                raise SetupError(f"There is no option {flag}. Did you mean {near[0]}?")
        if config and is_litellm(parse_document(read_text(config, MAX_BYTES), str(config))):
            self._models, config = [*self._models, str(config)], None
        self._options = (read_vllm_config(config) if config else {}) | flags
        if (named := self._options.pop("model", None)) and not self._models:
            self._models = [str(named)]

    def unless_flagged(self, name: str, value: Value, kind: type[Value], parameter: str = "") -> Value:
        """Resolve a server setting, such as the port, between Aviary's flag and vLLM's `--config` file.

        `value` is the flag's, and wins unless it is only the default and the file sets `name`. The file's
        option is consumed either way. `parameter` is the flag's name, if it is not `name`.
        """
        in_file, source = self._options.pop(name, None), self._context.get_parameter_source(parameter or name)
        if in_file is None or (source and source.name != "DEFAULT"):
            return value
        if not isinstance(in_file, kind) or (kind is int and in_file not in range(1, 65536)):
            raise SetupError(f"--config: {name}: {in_file!r} is not a {name}")
        return in_file

    def take_list(self, name: str) -> list[str]:
        """Consume the vLLM-style option `name`, and return its values as strings, or [] if it is not set."""
        value = self._options.pop(name, [])
        return list(map(str, value if isinstance(value, list) else [value]))

    def take_api_keys(self) -> list[str]:
        """Remove vLLM's `api_key` option, and return its keys with any LiteLLM file's `master_key`."""
        return [*self.take_list("api_key"), *(file.api_key for file in self._files if file.api_key)]

    @cached_property
    def _files(self) -> list[LoadedFile]:
        """The configs of the models that `aviary run` names. Warns of those in other tools' formats."""
        warn_of_dialects(files := read_models(self._models) if self._models else [])
        return files

    def add(self, **options: Any) -> None:
        """Set vLLM-style options that will override the models' settings. A None is skipped."""
        self._options |= {name: value for name, value in options.items() if value is not None}

    @property
    def names_models(self) -> bool:
        """Whether the command line or the config file names any model."""
        return bool(self._models)

    def models(
        self,
        kept: KeptModels,
        name: str | None,
        aliases: Sequence[str],
        quantize: str | None,
        assignments: Sequence[str],
        on_demand: bool,
    ) -> tuple[list[ModelConfig], KeptModels]:
        """Return the configs of the models on the command line, and the last run's other models from `kept`.

        The flags override the named models' settings, or the restored ones' if none is named.
        """
        configs = [file.config for file in self._files] or list(kept.serving.values())
        on_demand |= kept.on_demand and not self._models
        self.add(served_model_name=[name] if name else None)
        if len(configs) > 1 and (aliases or "served_model_name" in self._options):
            raise SetupError(
                "A name or an alias needs a single model. For several, put them in the models' files."
            )
        settings = {"engine_config.model_init_kwargs.quantize": quantize} if quantize else {}
        settings |= read_assignments(assignments)
        if self._options or settings or aliases:
            configs = [self._override(config, aliases, settings) for config in configs]
        changed = {config.model_id: config.as_on_demand() if on_demand else config for config in configs}
        if self._models:
            others = {model: config for model, config in kept.serving.items() if model not in changed}
            return list(changed.values()), kept.changed(serving=others, on_demand=on_demand)
        return [], kept.changed(serving=changed, on_demand=on_demand)

    def _override(self, config: ModelConfig, aliases: Sequence[str], settings: dict[str, Any]) -> ModelConfig:
        """Return a model's config with the vLLM flags, dotted `settings` and `aliases` applied.

        It prints a note for each flag that is ignored.
        """
        config, dropped = override(config, self._options, settings)
        for flag, what in dropped:
            note(f"Note: {flag} {what}.")
        return override(config, {}, {"aliases": dict.fromkeys(aliases, 1)})[0] if aliases else config


def read_state(settings: ServiceConfig, *, is_bare: bool, restore: bool) -> tuple[ServiceConfig, KeptModels]:
    """Read what the last run stored. Return `settings`, with its key file if needed, and its models.

    The models are read only if `restore` or `is_bare`, which means that the command named none. Raise
    SetupError if there is nothing to serve, or if the service would be left without keys by mistake.
    """
    store, name = open_store(settings.state_location), str(settings.service_name)
    keys, kept = read_kept_keys(settings, store), KeptModels()
    if restore:
        kept = models_file(store, name).read()
    elif is_bare:
        kept = find_kept_models(store, name)
    if is_bare and not (kept.serving or settings.admin_digest):
        raise SetupError(
            "No model was serving here. Name one: `aviary run HuggingFaceTB/SmolLM2-135M-Instruct`."
        )
    if is_bare and kept.key_file and keys.asks_for_keys and not settings.has_keys:
        note(f"Using the keys of {kept.key_file}, as last time.")
        settings = ServiceConfig(**vars(settings) | key_file_settings(kept.key_file))
    check_access(settings, keys)
    return settings, kept.changed(key_file=settings.key_file)
