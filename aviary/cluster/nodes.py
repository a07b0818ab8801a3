"""The nodes that models can be placed on."""

import asyncio
import os
from collections import Counter

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aviary.cluster import ray_private
from aviary.cluster.capacity import Capacity, one_machine
from aviary.cluster.cpu_use import CpuUse, ProcessId, measure_cpu_use
from aviary.cluster.placement import Demand, find_shortfall

_MOST_NEW_NODES = 256  # Of one kind. Stands in for "any number".


def this_machine() -> Capacity:
    """What a private cluster would have."""
    return one_machine(ray_private.local_accelerators())


def connected_cluster() -> Capacity:
    alive = [node for node in ray.nodes() if node["Alive"]]
    kinds = Counter(node["Labels"].get("ray.io/node-group") for node in alive)
    types = ray_private.autoscaler_node_types()
    addable = [
        resources
        for kind, resources, most in types
        for _ in range(_MOST_NEW_NODES if most < 0 else min(most - kinds[kind], _MOST_NEW_NODES))
    ]
    # Ray's own autoscalers publish no node types, and its monitor runs on a fixed cluster too.
    can_grow = not types and os.environ.get("AVIARY_AUTOSCALED") == "1"
    return Capacity([dict(node["Resources"]) for node in alive], addable, can_grow)


def has_room_for(*demands: Demand) -> bool:
    """Whether they can start beside all that is running, on nodes that exist or can be added."""
    cluster = connected_cluster()
    nodes = [*ray_private.free_resources().values(), *cluster.addable]
    return cluster.can_grow or find_shortfall(demands, nodes) is None


async def measure_on_its_node(process: ProcessId | None) -> CpuUse:
    """Measure a process's use of the CPU anywhere in the cluster. On another machine, a Ray task does it."""
    if not process:
        return CpuUse()
    if process.is_local:
        return await measure_cpu_use(process.pid)
    there = NodeAffinitySchedulingStrategy(process.node, soft=False)
    try:
        cpu_use: CpuUse = await _measure.options(scheduling_strategy=there).remote(process.pid)
    except RayError:  # The node is dead.
        return CpuUse()
    return cpu_use


@ray.remote(num_cpus=0, max_retries=0)
def _measure(pid: int) -> CpuUse:
    return asyncio.run(measure_cpu_use(pid))
