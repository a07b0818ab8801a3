"""Serializes the coordinator's models and settings to Ray's KV store, for its next incarnation.

`models-v3` is plain data, so that classes can move. `models-v2` pickled the classes of release 7607552.
"""

import io
import json
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from aviary.cluster import ray_private
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.coordinator.registry import Declaration
from aviary.deployers.ray.table import Owner
from aviary.engine.footprint import Footprint
from aviary.engine.limits import Limits
from aviary.service.models.kept import DEFAULT_NAME
from aviary.service.models.table import ModelEntry

KEY, OLDER_KEY = "models-v3", "models-v2"
SETTINGS_KEY, OLDER_SETTINGS_KEY = "state-v2", "state-v1"

SavedModels = tuple[dict[str, ModelEntry], dict[str, ModelVersion], dict[Owner, Declaration]]


def dump_models(saved: SavedModels) -> bytes:
    """Pickle the models, deployments and Serve apps' model lists as plain data, for Ray's KV store.

    The format is `models-v3`, and includes the models' credentials.
    """

    def plain(version: ModelVersion) -> dict[str, Any]:
        """Convert a model version to a dict of built-in types."""
        return {
            "config": version.config.model_dump(exclude_unset=True),
            "footprint": version.footprint and asdict(version.footprint),
            "credentials": version.credentials,
            "trace_folder": version.trace_folder and str(version.trace_folder),
        }

    models, apps, declared = saved
    return pickle.dumps(
        (
            {model: (plain(version), *rest) for model, (version, *rest) in models.items()},
            {app: plain(version) for app, version in apps.items()},
            {tuple(owner): tuple(declaration) for owner, declaration in declared.items()},
        )
    )


def load_models(content: bytes) -> SavedModels:
    """Unpickle the coordinator's models, deployments and Serve apps' model lists, of format v2 or v3."""

    def build(plain: dict[str, Any]) -> ModelVersion:
        """Rebuild a model version from its saved dict."""
        footprint, folder = plain["footprint"], plain["trace_folder"]
        if not (engine := plain["config"]["engine_config"]).get("remote"):
            engine.setdefault("runner", "torch")  # Saved before `auto` was the default.
        return ModelVersion(
            config=ModelConfig.model_validate(plain["config"]),
            footprint=footprint and Footprint(**footprint | {"limits": Limits(**footprint["limits"])}),
            credentials=plain["credentials"],
            trace_folder=folder and Path(folder),
        )

    models, apps, declared = _AsPlainData(io.BytesIO(content)).load()
    return (
        {model: ModelEntry(build(version), *rest) for model, (version, *rest) in models.items()},
        {app: build(version) for app, version in apps.items()},
        {Owner(*owner): Declaration(*declaration[:2]) for owner, declaration in declared.items()},
    )


def dump_settings(settings: dict[str, ServiceConfig]) -> bytes:
    """Pickle each Serve app's service settings as plain data, without `telemetry`.

    The order is kept, since the first app's settings say where the stored state is after a restart.
    """
    return pickle.dumps({owner: each.model_dump(exclude={"telemetry"}) for owner, each in settings.items()})


def load_settings(content: bytes) -> dict[str, ServiceConfig]:
    """Deserialize each Serve app's service settings, from the format `state-v2` or `state-v1`.

    The older one is JSON for one unnamed app, and has no API keys.
    """
    if not content.startswith(b"["):
        return {owner: ServiceConfig(**plain) for owner, plain in pickle.loads(content).items()}
    location, keeps_models, on_demand_gb = json.loads(content)
    name = DEFAULT_NAME if keeps_models else None
    return {"": ServiceConfig(state=location, service_name=name, on_demand_gb=on_demand_gb)}


def forget_all() -> None:
    """Delete the saved models and settings, in both formats, from Ray's KV store."""
    for key in (KEY, OLDER_KEY, SETTINGS_KEY, OLDER_SETTINGS_KEY):
        ray_private.save_in_cluster(key, None)


_OLDER_FIELDS = {
    "Release": ("config", "footprint", "credentials", "trace_folder"),
    "Footprint": ("task", "limits", "worker_bytes", "path", "lacks"),
    "Limits": ("context", "max_input", "kv_tokens", "prefill_tokens", "max_sequences"),
}


class _OlderObject(dict[str, Any]):
    """Unpickles an old dataclass, or the explicitly set keys of a config section, as a dict."""

    fields: ClassVar[tuple[str, ...]] = ()

    def __setstate__(self, state: Any) -> None:
        """Fill the dict from a pickled dataclass's fields, or a pydantic model's state."""
        if self.fields:
            self.update(zip(self.fields, state, strict=True))
        else:
            self.update({key: state["__dict__"][key] for key in state["__pydantic_fields_set__"]})


class _OlderTuple(tuple[Any, ...]):
    def __new__(cls, *values: Any) -> "_OlderTuple":
        """Build a plain tuple from a pickled NamedTuple's values."""
        return super().__new__(cls, values)


class _AsPlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Replace each of Aviary's pickled classes with a dict or tuple stand-in."""
        if not module.startswith("aviary."):
            return super().find_class(module, name)
        if name in ("Entry", "Owner", "Declaration"):
            return _OlderTuple
        return type(name, (_OlderObject,), {"fields": _OLDER_FIELDS.get(name, ())})
