"""The nodes that models can be placed on."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from typing import TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aviary.cluster import ray_private
from aviary.cluster.capacity import Capacity, one_machine
from aviary.cluster.cpu_use import CpuUse, ProcessId, measure_cpu_use
from aviary.cluster.placement import Demand, find_shortfall

_MAX_NEW_NODES = 256  # For each node type. It stands in for "any number".

Result = TypeVar("Result")


def this_machine() -> Capacity:
    """Return this machine's cores, free memory and GPUs, as a Ray node started here would have them."""
    return one_machine(ray_private.local_accelerators())


def connected_cluster() -> Capacity:
    """Return the joined Ray cluster's capacity: each live node's total resources, and the addable nodes."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    kinds = Counter(node["Labels"].get("ray.io/node-group") for node in alive)
    types = ray_private.autoscaler_node_types()
    addable = [
        resources
        for kind, resources, max_count in types
        for _ in range(_MAX_NEW_NODES if max_count < 0 else min(max_count - kinds[kind], _MAX_NEW_NODES))
    ]
    # Ray's own autoscalers publish no node types, and its monitor runs on a fixed cluster too.
    can_grow = not types and os.environ.get("AVIARY_AUTOSCALED") == "1"
    return Capacity([dict(node["Resources"]) for node in alive], addable, can_grow)


def has_room_for(*demands: Demand) -> bool:
    """Return whether these models' replicas fit the free resources of present and addable nodes.

    It is always True under an autoscaler that does not say what it can add.
    """
    cluster = connected_cluster()
    nodes = [*ray_private.free_resources().values(), *cluster.addable]
    return cluster.can_grow or find_shortfall(demands, nodes) is None


def live_node_ids() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


async def run_on_node(node_id: str, function: Callable[..., Result], *arguments: object) -> Result:
    """Call a function in a Ray task on that node. Raises RayError if the node is dead."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    # A process's first task is registered with the head, which may be away.
    call = await asyncio.to_thread(_call.options(scheduling_strategy=there).remote, function, *arguments)
    return cast(Result, await call)


def run_on_head(function: Callable[..., Result], *arguments: object) -> Result:
    """Call a function on the head node, with this process's runtime environment. This blocks."""
    own_node = ray.get_runtime_context().get_node_id()
    [resources] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == own_node]
    if resources.keys() >= ray_private.HEAD_NODE.keys():
        return function(*arguments)
    try:
        return cast(
            Result, ray.get(_call.options(resources=ray_private.HEAD_NODE).remote(function, *arguments))
        )
    except RayTaskError as error:
        raise error.cause from None


@ray.remote(num_cpus=0, max_retries=0)
def _call(function: Callable[..., object], *arguments: object) -> object:
    """Run any function as a Ray task that reserves no CPU and is not retried."""
    return function(*arguments)


async def measure_on_its_node(process: ProcessId | None) -> CpuUse:
    """Sample a process's CPU use anywhere in the cluster, through a Ray task if it is not local.

    With no process, or a dead node, return an empty CpuUse, which means hung.
    """
    if not process:
        return CpuUse()
    if process.is_local:
        return await measure_cpu_use(process.pid)
    try:
        return await run_on_node(process.node, _measure, process.pid)
    except RayError:  # The node is dead.
        return CpuUse()


def _measure(pid: int) -> CpuUse:
    """Sample a local process's CPU use, blocking, so that a Ray task can run it."""
    return asyncio.run(measure_cpu_use(pid))
