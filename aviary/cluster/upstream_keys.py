"""Finds the API keys of remote models. They are passed as credentials, never stored or shown."""

import os
from collections.abc import Iterable, Mapping

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError


def read_upstream_keys(configs: Iterable[ModelConfig]) -> dict[str, str]:
    """Return the remote models' API keys that this process's environment has, by variable name."""
    variables = (config.remote.api_key_env for config in configs if config.is_remote)
    return {name: os.environ[name] for name in variables if name and os.environ.get(name)}


def remote_version(
    config: ModelConfig, running: Iterable[ModelVersion], given: Mapping[str, str] | None = None
) -> ModelVersion:
    """Return a remote model's config together with its API key. Raise SetupError if that is missing.

    The key is taken from `given`, by variable name, or else from a running model with the same URL and
    variable, or else from this process's environment, which may be the most out of date.
    """
    remote, keys = config.remote, read_upstream_keys([config])
    if not (variable := remote.api_key_env):
        return ModelVersion(config=config, footprint=None)
    for version in sorted(running, key=lambda other: other.config.model_id == config.model_id):
        if version.config.is_remote and version.config.remote.url == remote.url:
            keys |= version.credentials
    key = {**keys, **(given or {})}.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        problem = "has a character that no key has" if key else "is not set"
        raise SetupError(
            f"{config.model_id}: engine_config.remote.api_key_env: the variable {variable} {problem}. Set it "
            "for `aviary run`, or for an `aviary apply` on the service's machine."
        )
    return ModelVersion(config=config, footprint=None, credentials={variable: key})
