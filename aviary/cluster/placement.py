"""Whether worker groups fit a set of nodes, and what to change if not. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from aviary.config.schema import ModelConfig
from aviary.engine.footprint import Footprint
from aviary.machine import format_bytes

Resources = dict[str, float]

_PROCESS_BYTES = 300_000_000  # Python and torch.
_SLACK = 1e-6  # Fractions of a GPU do not add up exactly.


class Demand(NamedTuple):
    """A model that needs resources for `replicas` replicas."""

    config: ModelConfig
    footprint: Footprint | None
    replicas: int


def worker_bundles(config: ModelConfig, footprint: Footprint | None) -> list[Resources]:
    """Return the placement group bundle of each of a model's workers.

    `footprint`, the model's estimated size, sets a CPU worker's memory. By default a worker reserves no CPU,
    so that several models can share a small machine.
    """
    scaling = config.scaling_config
    shared = {"CPU": scaling.num_cpus_per_worker or 0, "GPU": scaling.num_gpus_per_worker}
    shared |= scaling.resources_per_worker | (
        {"TPU": scaling.tpu.chips // scaling.tpu.hosts} if scaling.tpu else {}
    )
    on_cpu = footprint and not (scaling.num_gpus_per_worker or scaling.tpu)
    sizes = footprint.worker_bytes if footprint and on_cpu else (0,) * scaling.num_workers
    return [_without_zeros(shared | {"memory": size + _PROCESS_BYTES}) for size in sizes]


def group_bundles(config: ModelConfig, footprint: Footprint | None) -> list[list[Resources]]:
    """Return the placement group bundles that one replica starts with, as a list for each worker group.

    The main group comes first, and then any groups for disaggregated prefill.
    """
    prefill = config.scaling_config.prefill
    others = [worker_bundles(config.for_prefill(), footprint)] * prefill.replicas if prefill else []
    return [worker_bundles(config, footprint), *others]


def _replica_bundle(config: ModelConfig) -> Resources:
    """Return the resources that a replica's own actor needs, apart from its workers."""
    options = config.deployment_config.ray_actor_options
    label = {f"accelerator_type:{options.accelerator_type}": 0.001} if options.accelerator_type else {}
    own = {"CPU": options.num_cpus, "GPU": options.num_gpus, "memory": options.memory or 0}
    return _without_zeros(own | label | options.resources)


def _without_zeros(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if amount}


def find_shortfall(demands: Sequence[Demand], nodes: Sequence[Resources]) -> str | None:
    """Simulate placing each model's replicas on `nodes`, in order, and return None if all fit.

    Otherwise return a message on the first model that does not: what is short, and the keys to change.
    """
    free = [dict(node) for node in nodes]
    for index, demand in enumerate(demands):
        left = [dict(node) for node in free]
        groups, strategy = (
            group_bundles(demand.config, demand.footprint),
            demand.config.scaling_config.placement_strategy,
        )
        for _ in range(demand.replicas):
            placed = all(_place(bundles, strategy, free) for bundles in groups)
            if not (placed and _place([_replica_bundle(demand.config)], "PACK", free)):
                return _explain(demand, left, after_others=index > 0)
    return None


def total(bundles: Sequence[Resources]) -> Resources:
    """Sum bundles of resources."""
    sums: Counter[str] = Counter()
    for bundle in bundles:
        sums.update(bundle)
    return dict(sums)


def _holds(node: Resources, bundle: Resources) -> bool:
    """Return whether a node has enough of every resource in a bundle."""
    return all(node.get(name, 0) >= amount - _SLACK for name, amount in bundle.items())


def _place(bundles: Sequence[Resources], strategy: str, free: list[Resources]) -> bool:
    """Subtract the bundles from the nodes in `free`, by a placement strategy. Return whether all fitted.

    After a failure, `free` is left partly reduced.
    """
    # As Ray does, leave the nodes that have GPUs to those that need them.
    candidates = sorted(free, key=lambda node: "GPU" in node)
    for bundle in [total(bundles)] if strategy == "STRICT_PACK" else bundles:
        index = next((index for index, node in enumerate(candidates) if _holds(node, bundle)), None)
        if index is None:
            return False
        node = candidates.pop(index) if strategy == "STRICT_SPREAD" else candidates[index]
        for name, amount in bundle.items():
            node[name] -= amount
    return True


def _explain(demand: Demand, nodes: Sequence[Resources], *, after_others: bool) -> str:
    """Return a message on why a model's replicas do not fit `nodes`: what is short, and the keys to change.

    `after_others` says that `nodes` is what other models have left.
    """
    config, scaling = demand.config, demand.config.scaling_config
    workers = [bundle for bundles in group_bundles(config, demand.footprint) for bundle in bundles]
    replica = _replica_bundle(config)
    left = " left by the other models" if after_others else ""
    problems = []
    for name, amount in total([*workers, replica] * demand.replicas).items():
        available = sum(node.get(name, 0) for node in nodes)
        per_bundle = max(bundle.get(name, 0) for bundle in (*workers, replica))
        largest = max((node.get(name, 0) for node in nodes), default=0)
        if amount > available + _SLACK:
            gap = f"needs {_show(name, amount)}, but the cluster has {_show(name, available)}{left}"
        elif per_bundle > largest + _SLACK:
            gap = f"needs {_show(name, per_bundle)} on one node, but the most is {_show(name, largest)}{left}"
        else:
            continue
        keys = _keys_for(name, in_workers=name in workers[0], in_replica=name in replica)
        keys += ["deployment_config.autoscaling_config.min_replicas"] if demand.replicas > 1 else []
        keys += ["scaling_config.prefill"] if scaling.prefill else []
        problems.append(f"{config.model_id} {gap}. Change {' or '.join(keys)}.")
    return "\n".join(problems) or (
        f"{config.model_id} needs {demand.replicas} x {scaling.num_workers} workers placed by "
        f"{scaling.placement_strategy}, but the cluster's {len(nodes)} node(s) cannot hold them that way. "
        "Change scaling_config.placement_strategy or num_workers."
    )


def _show(name: str, amount: float) -> str:
    """Format an amount of a resource for a message."""
    return f"{format_bytes(amount)} of memory" if name == "memory" else f"{round(amount, 4):g} {name}"


def _keys_for(name: str, *, in_workers: bool, in_replica: bool) -> list[str]:
    """Return the model file's keys that set how much of a resource the workers or the replica need."""
    for_workers, for_replica = {
        "CPU": ("scaling_config.num_cpus_per_worker", "num_cpus"),
        "GPU": ("scaling_config.num_gpus_per_worker", "num_gpus"),
        "TPU": ("scaling_config.tpu", "resources"),
        "memory": (
            "engine_config.model_init_kwargs.quantize or the scheduler.policy's token limits",
            "memory",
        ),
    }.get(name, ("scaling_config.resources_per_worker", "accelerator_type or resources"))
    return [for_workers] * in_workers + [f"deployment_config.ray_actor_options.{for_replica}"] * in_replica
