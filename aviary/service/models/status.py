"""Turns replicas' reports into the status, the model cards and the metrics."""

from collections.abc import Iterable, Sequence
from typing import Any

from aviary.cluster.version import ModelVersion
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.remote.health import Cooldown, UpstreamReport
from aviary.service import metrics
from aviary.service.metrics import Counters
from aviary.service.models.card import ModelCard
from aviary.workers.messages import WorkerInfo
from aviary.workers.reports import ReplicaReport

_ENGINE_COUNTS = {
    "preemptions": metrics.PREEMPTIONS,
    "draft_tokens": metrics.DRAFT_TOKENS,
    "accepted_tokens": metrics.ACCEPTED_TOKENS,
}


def count_changes(counters: Counters, model: str, before: ReplicaReport, report: ReplicaReport) -> None:
    """Add the growth of a replica's counters between two reports to the metrics.

    An engine counts from zero when it starts, and a report taken between two engines has no counts.
    """
    counters.add(metrics.WORKER_RESTARTS, model, report.restarts - before.restarts)
    earlier = before.load if before.workers == report.workers else Load()
    for name, metric in _ENGINE_COUNTS.items():
        counters.add(metric, model, max(getattr(report.load, name) - getattr(earlier, name), 0))


def add_gauges(
    counters: Counters,
    model: str,
    replicas: Iterable[ReplicaReport],
    upstream: UpstreamReport,
    *,
    healthy: bool,
) -> None:
    """Add a model's health, ready replicas, queue and KV cache use to the metrics."""
    ready = [replica for replica in replicas if replica.workers and replica.state in ("ready", "parked")]
    counters.add(metrics.HEALTHY, model, healthy)
    counters.add(metrics.REPLICAS_READY, model, sum(replica.state == "ready" for replica in ready))
    counters.add(metrics.RUNNING, model, upstream.running + sum(replica.load.running for replica in ready))
    counters.add(metrics.QUEUED, model, upstream.queued + sum(replica.load.queued for replica in ready))
    counters.add(metrics.KV_IN_USE, model, sum(replica.load.kv_tokens_in_use for replica in ready))
    counters.add(metrics.KV_CAPACITY, model, sum(replica.workers[0].limits.kv_tokens for replica in ready))


def model_card(
    version: ModelVersion, created: int, state: str, loaded: Sequence[Limits], cooldown: Cooldown | None
) -> ModelCard:
    """Build a model's API metadata: its id, state, health, task and token limits.

    The limits are the smallest of the `loaded` workers', or with none loaded, the preflight's estimate.
    """
    config, footprint = version.config, version.footprint
    limits = loaded or ([footprint.limits] if footprint else [])
    stated = config.engine_config.scheduler.policy.max_total_tokens if config.is_remote else None
    return ModelCard(
        id=config.model_id,
        created=created,
        context=min((each.context for each in limits), default=stated),
        description=config.engine_config.model_description,
        url=config.engine_config.model_url,
        state=state,
        healthy=is_healthy(version, state),
        config=config,
        max_input=min((each.max_input for each in limits), default=None),
        task=version.task,
        revision=_revision(version),
        cooldown=cooldown,
        size_bytes=sum(footprint.worker_bytes) if footprint else 0,
        family=footprint.family if footprint else "",
        abilities=footprint.abilities if footprint else (),
    )


def is_healthy(version: ModelVersion, state: str) -> bool:
    """Return whether a model is ready, or may scale to zero and is neither failed nor stopping."""
    return state == "ready" or (
        version.config.autoscaling.min_replicas == 0 and state not in ("failed", "stopping")
    )


def _revision(version: ModelVersion) -> str | None:
    """Return the checkpoint's resolved revision, or else the one that the model file names."""
    return (
        version.footprint and version.footprint.revision
    ) or version.config.engine_config.model_init_kwargs.revision


def describe_model(
    version: ModelVersion,
    state: str,
    current: list[ReplicaReport],
    passing: list[ReplicaReport],
    waiting: int,
    upstream: UpstreamReport,
) -> dict[str, Any]:
    """Return a model's part of `aviary status --json`.

    `passing` are the replicas of its other versions during a rollover. `waiting` is the number of requests
    that wait for a ready replica.
    """
    loads = [
        Load(upstream.running, upstream.queued + waiting),
        *(replica.load for replica in current + passing),
    ]
    remote, detail = version.config.engine_config.remote, upstream.cooldown.cause if upstream.cooldown else ""
    return {
        "state": state,
        "remote": remote and {"url": remote.url, "protocol": remote.protocol, "detail": detail},
        "checkpoint": version.config.engine_config.checkpoint,
        "revision": _revision(version),
        "load": Load(*map(sum, zip(*loads, strict=True)))._asdict(),
        "moved_blocks": sum(load.moved_blocks for load in loads),
        "replicas": [_describe_replica(replica) for replica in current],
        "rollover_replicas": [_describe_replica(replica) for replica in passing],
    }


def _describe_replica(replica: ReplicaReport) -> dict[str, Any]:
    fields = ("id", "state", "detail", "pid", "node", "restarts")
    return {name: getattr(replica, name) for name in fields} | {
        "load": replica.load._asdict(),
        "workers": [{"rank": rank} | _describe_worker(worker) for rank, worker in enumerate(replica.workers)],
        "prefill_workers": list(map(_describe_worker, replica.prefill_workers)),
    }


def _describe_worker(worker: WorkerInfo) -> dict[str, Any]:
    return {name: getattr(worker, name) for name in ("pid", "node", "kernels", "weight_bytes")}
