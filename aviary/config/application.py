"""The `args` of a Serve application. docs/ray-serve.md describes each."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from aviary.config.base import PositiveCount
from aviary.config.document import document_of
from aviary.config.key_file import key_file_settings
from aviary.config.loader import load_models
from aviary.config.schema import ModelConfig, Name
from aviary.config.service import (
    ServiceConfig,
    ServiceOptions,
    admin_digests,
    anchor_state,
    environment_keys,
    read_telemetry,
)
from aviary.config.validate import validate
from aviary.errors import SetupError

# The keys that may list models: ours, RayLLM's two, and Ray Serve LLM's.
MODEL_LISTS = ("models", "embedding_models", "trtllm_models", "llm_configs")
_SECTIONS_OF_A_MODEL = {"engine_config", "model_loading_config"}


class _Arguments(ServiceOptions):
    api_keys: Name | None = None
    keep_trying: bool = False
    direct_port: Annotated[PositiveCount, Field(le=65535)] | None = None
    revision: Annotated[str, BeforeValidator(str)] = ""  # Unread. Serve builds an app anew if it changes.
    # These are declared only so that a misspelling of them gets the right hint.
    model: None = None
    models: None = None


class Application(NamedTuple):
    models: list[ModelConfig]
    service: ServiceConfig
    key_file: Path | None
    keep_trying: bool
    direct_port: int | None

    def complete_service(self, host: str) -> ServiceConfig:
        """Return the service's settings with `host`, and this process's API keys, state and telemetry.

        Call it on the head node: the Serve application may have been built on any node, or off the cluster.
        """
        added = {
            "host": host,
            "keys": (*self.service.keys, *environment_keys()),
            "state": self.service.state or _state(None),
            "telemetry": read_telemetry() | self.service.telemetry,
        }
        key_file = key_file_settings(self.key_file or _key_file(None))
        return ServiceConfig(**vars(self.service) | added | key_file | admin_digests())


def read_arguments(args: Mapping[str, Any], model_keys: tuple[str, ...]) -> Application:
    """Validate a Serve application's `args`, and return its models and service settings.

    The models are loaded from `model_keys`. API keys, admin keys and telemetry come from the environment.
    """
    for key in {"model", *MODEL_LISTS} - {*model_keys}:
        if key in args:
            raise SetupError(f"args: {key}: this application takes `{model_keys[0]}`")
    settings = {key: value for key, value in args.items() if key not in model_keys}
    if "keys" in settings:
        raise SetupError(
            "args: keys: Ray logs the arguments. Set AVIARY_API_KEYS, or name a file as api_keys."
        )
    if "grpc_port" in settings:
        raise SetupError("args: grpc_port: set the Serve config's grpc_options, as docs/ray-serve.md shows")
    arguments = validate(document_of(settings, "args"), _Arguments)
    if arguments.tls_cert and not arguments.direct_port:
        raise SetupError("args: tls_cert: it applies to the routers' own port, so set direct_port too")
    groups = [_read_models(key, args[key]) for key in model_keys if args.get(key)]
    if not groups:
        raise SetupError(f"args: {model_keys[0]}: give a model file's path, a Hub id or an inline model")
    options = arguments.model_dump(include=set(ServiceOptions.model_fields))
    options["state"] = _state(arguments.state)
    service = ServiceConfig(**options, keys=environment_keys(), **admin_digests(), telemetry=read_telemetry())
    models = load_models(config for group in groups for config in group)
    return Application(
        models, service, _key_file(arguments.api_keys), arguments.keep_trying, arguments.direct_port
    )


def _read_models(key: str, value: Any) -> list[ModelConfig]:
    """Load the models under one key of `args`: one model, a list, or a mapping of ids to files."""
    if not isinstance(value, Mapping) or value.keys() & _SECTIONS_OF_A_MODEL:
        return load_models(value if isinstance(value, list | tuple) else [value])
    if not all(isinstance(item, str | Path) for item in value.values()):
        return load_models([value])  # An inline model with a mistake, which the loader words.
    configs = load_models(value.values())  # Aviary 0.2 maps each id to its file.
    for name, config in zip(value, configs, strict=False):
        if len(configs) == len(value) and config.model_id not in (name, str(name).replace("--", "/")):
            raise SetupError(f"args: {key}: {name!r} names a file whose model_id is {config.model_id!r}")
    return configs


def _key_file(path: str | None) -> Path | None:
    """Return the key file's absolute path, from `path` or AVIARY_API_KEYS_FILE. None if neither is set."""
    path = path or os.environ.get("AVIARY_API_KEYS_FILE")
    return Path(path).expanduser().absolute() if path else None


def _state(state: str | None) -> str | None:
    """Return where the service stores its data, from `state` or AVIARY_STATE, or None if neither is set.

    It is an absolute path or an s3:// URI.
    """
    return anchor_state(state or os.environ.get("AVIARY_STATE"))
