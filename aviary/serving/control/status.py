"""The body of `aviary status --json`."""

from typing import Any

from aviary.engine.interface import Load
from aviary.serving.control.registry import Registry
from aviary.serving.table import ReplicaReport


def describe_models(registry: Registry) -> dict[str, Any]:
    models = {}
    for model, entry in registry.models.items():
        others = [app for app, release in registry.apps.items() if release.config.model_id == model]
        current = registry.replicas(entry.app)
        passing = [replica for app in others if app != entry.app for replica in registry.replicas(app)]
        loads = [replica.load for replica in current + passing]
        models[model] = {
            "state": registry.state_of(model),
            "load": _describe_load(Load(*map(sum, zip(*loads, strict=True)))),
            "replicas": [_describe_replica(replica) for replica in current],
            "rollover_replicas": [_describe_replica(replica) for replica in passing],
        }
    return models


def _describe_replica(replica: ReplicaReport) -> dict[str, Any]:
    fields = ("id", "state", "detail", "pid", "node", "restarts")
    worker_fields = ("pid", "node", "kernels", "weight_bytes")
    return {name: getattr(replica, name) for name in fields} | {
        "load": _describe_load(replica.load),
        "workers": [
            {"rank": rank} | {name: getattr(worker, name) for name in worker_fields}
            for rank, worker in enumerate(replica.workers)
        ],
    }


def _describe_load(load: Load) -> dict[str, int]:
    """Two counts also have the names that the first release gave them."""
    return load._asdict() | {"guesses": load.draft_tokens, "right_guesses": load.accepted_tokens}
