"""Chooses the models that give up their room to another: in one machine's pool, or across a cluster."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from aviary.cluster.placement import Demand, Resources, find_shortfall, total, worker_bundles
from aviary.cluster.version import ModelVersion
from aviary.config.schema import DeploymentConfig
from aviary.workers.reports import ReplicaReport

Holder = TypeVar("Holder")


def choose_evictions(
    idle: Sequence[Holder], is_enough: Callable[[Sequence[Holder]], bool]
) -> Sequence[Holder] | None:
    """Return the shortest prefix of `idle` whose eviction frees enough, or None if even all would not."""
    return next((idle[:count] for count in range(len(idle) + 1) if is_enough(idle[:count])), None)


def choose_replica_to_evict(
    replicas: Sequence[ReplicaReport],
    versions: Mapping[str, ModelVersion],
    free: Mapping[str, Resources],
    addable: Sequence[Resources],
) -> ReplicaReport | None:
    """Return the next replica to evict for a model that waits for resources and has no ready replica.

    Only ready replicas of models that may scale to zero qualify. `replicas` has the idlest first, `free` is
    by node, and `addable` lists the nodes that the autoscaler could add. Return None if evicting is not
    needed or not enough, or if one is already leaving.
    """
    if any(replica.state == "parked" and replica.workers for replica in replicas):
        return None  # One is already leaving.
    served = {replica.app for replica in replicas if replica.state == "ready"}
    holders = [
        replica
        for replica in replicas
        if replica.state == "ready" and may_scale_to_zero(versions[replica.app])
    ]

    def fits(demand: Demand, leaving: Sequence[ReplicaReport]) -> bool:
        """Return whether a demand fits once the `leaving` replicas have freed their resources."""
        nodes = {node: dict(resources) for node, resources in free.items()}
        for holder in leaving:
            version = versions[holder.app]
            for worker, bundle in zip(
                holder.workers, worker_bundles(version.config, version.footprint), strict=True
            ):
                nodes[worker.node] = total([nodes.get(worker.node, {}), bundle])
        return find_shortfall([demand], [*nodes.values(), *addable]) is None

    for stranded in replicas:
        if stranded.state != "waiting" or stranded.app in served:
            continue
        version = versions[stranded.app]
        # Only its workers count, since the replica's own process is placed already.
        demand = Demand(
            version.config.model_copy(update={"deployment_config": DeploymentConfig()}), version.footprint, 1
        )
        leaving = [
            other for other in holders if versions[other.app].config.model_id != version.config.model_id
        ]
        if not fits(demand, leaving):
            continue
        for spared in reversed(list(leaving)):
            if fits(demand, rest := [holder for holder in leaving if holder is not spared]):
                leaving = rest
        if leaving:
            return leaving[0]
    return None


def may_scale_to_zero(version: ModelVersion) -> bool:
    """Return whether a model may scale to zero, and so may be evicted."""
    return version.config.autoscaling.min_replicas == 0
