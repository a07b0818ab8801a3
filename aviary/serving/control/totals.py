"""The coordinator's share of the metrics: what the replicas' reports show."""

from collections.abc import Iterable

from aviary.api.observability import metrics
from aviary.api.observability.metrics import Tally
from aviary.engine.interface import Load
from aviary.serving.table import ReplicaReport

_ENGINE_COUNTS = {
    "preemptions": metrics.PREEMPTIONS,
    "draft_tokens": metrics.DRAFT_TOKENS,
    "accepted_tokens": metrics.ACCEPTED_TOKENS,
}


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
