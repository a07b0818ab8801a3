"""What replicas report of themselves, and the status, model cards and metrics that are made of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aviary.api import metrics
from aviary.api.backend import ModelCard
from aviary.api.metrics import Tally
from aviary.cluster.version import ModelVersion
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.workers.channel import Address
from aviary.workers.messages import WorkerInfo
from aviary.workers.state import ReplicaState

_ENGINE_COUNTS = {
    "preemptions": metrics.PREEMPTIONS,
    "draft_tokens": metrics.DRAFT_TOKENS,
    "accepted_tokens": metrics.ACCEPTED_TOKENS,
}


class ReplicaReport(NamedTuple):
    id: str
    app: str
    actor_name: str
    pid: int
    node: str
    state: ReplicaState
    detail: str
    workers: tuple[WorkerInfo, ...]
    load: Load
    requests: int
    restarts: int
    address: Address | None = None  # Where routers send it requests.
    is_draining: bool = False
    prefill_workers: tuple[WorkerInfo, ...] = ()


def count_changes(tally: Tally, model: str, before: ReplicaReport, report: ReplicaReport) -> None:
    """An engine counts from its own start. Between two engines, a report shows none."""
    tally.add(metrics.WORKER_RESTARTS, model, report.restarts - before.restarts)
    earlier = before.load if before.workers == report.workers else Load()
    for name, metric in _ENGINE_COUNTS.items():
        tally.add(metric, model, max(getattr(report.load, name) - getattr(earlier, name), 0))


def add_gauges(tally: Tally, model: str, replicas: Iterable[ReplicaReport], *, healthy: bool) -> None:
    ready = [replica for replica in replicas if replica.workers and replica.state in ("ready", "parked")]
    tally.add(metrics.HEALTHY, model, healthy)
    tally.add(metrics.REPLICAS_READY, model, sum(replica.state == "ready" for replica in ready))
    tally.add(metrics.RUNNING, model, sum(replica.load.running for replica in ready))
    tally.add(metrics.QUEUED, model, sum(replica.load.queued for replica in ready))
    tally.add(metrics.KV_IN_USE, model, sum(replica.load.kv_tokens_in_use for replica in ready))
    tally.add(metrics.KV_CAPACITY, model, sum(replica.workers[0].limits.kv_tokens for replica in ready))


def model_card(
    version: ModelVersion, created: int, state: str, loaded: Sequence[Limits], *, healthy: bool
) -> ModelCard:
    config, footprint = version.config, version.footprint
    limits = loaded or ([footprint.limits] if footprint else [])
    return ModelCard(
        id=config.model_id,
        created=created,
        context=min((each.context for each in limits), default=None),
        description=config.engine_config.model_description,
        url=config.engine_config.model_url,
        state=state,
        healthy=healthy,
        config=config,
        max_input=min((each.max_input for each in limits), default=None),
        task=footprint.task if footprint else None,
        revision=_revision(version),
    )


def is_healthy(version: ModelVersion, state: str) -> bool:
    return state == "ready" or (
        version.config.autoscaling.min_replicas == 0 and state not in ("failed", "stopping")
    )


def _revision(version: ModelVersion) -> str | None:
    return (
        version.footprint and version.footprint.revision
    ) or version.config.engine_config.model_init_kwargs.revision


def describe_model(
    version: ModelVersion,
    state: str,
    current: list[ReplicaReport],
    passing: list[ReplicaReport],
    waiting: int,
) -> dict[str, Any]:
    """A model's part of `aviary status --json`.

    `passing` are the replicas of its other versions, and `waiting` the requests that wait for a ready one.
    """
    loads = [Load(queued=waiting), *(replica.load for replica in current + passing)]
    return {
        "state": state,
        "checkpoint": version.config.engine_config.checkpoint,
        "revision": _revision(version),
        "load": _describe_load(Load(*map(sum, zip(*loads, strict=True)))),
        "moved_blocks": sum(load.moved_blocks for load in loads),
        "replicas": [_describe_replica(replica) for replica in current],
        "rollover_replicas": [_describe_replica(replica) for replica in passing],
    }


def _describe_replica(replica: ReplicaReport) -> dict[str, Any]:
    fields = ("id", "state", "detail", "pid", "node", "restarts")
    return {name: getattr(replica, name) for name in fields} | {
        "load": _describe_load(replica.load),
        "workers": [{"rank": rank} | _describe_worker(each) for rank, each in enumerate(replica.workers)],
        "prefill_workers": list(map(_describe_worker, replica.prefill_workers)),
    }


def _describe_worker(worker: WorkerInfo) -> dict[str, Any]:
    return {name: getattr(worker, name) for name in ("pid", "node", "kernels", "weight_bytes")}


def _describe_load(load: Load) -> dict[str, int]:
    """Two counts also have the names that the first release gave them."""
    return load._asdict() | {"guesses": load.draft_tokens, "right_guesses": load.accepted_tokens}
