"""The nodes that models can be placed on."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import ray

from aviary.cluster import ray_private
from aviary.cluster.placement import Demand, Resources, find_shortfall
from aviary.errors import SetupError
from aviary.machine import available_memory

_MOST_NEW_NODES = 256  # Of one kind. Stands in for "any number".


class NoRoom(SetupError):
    """More nodes would mend it."""


class Capacity(NamedTuple):
    nodes: list[Resources]
    addable: list[Resources]  # By the autoscaler.
    can_grow: bool = False  # There is an autoscaler, which has not said what it can add.

    def check(self, demands: Sequence[Demand]) -> str | None:
        """Raise if the demands can never be met. If they need more nodes, say what for."""
        if not (shortfall := find_shortfall(demands, self.nodes)):
            return None
        if not self.can_grow and (lasting := find_shortfall(demands, self.nodes + self.addable)):
            raise NoRoom(lasting)
        needs = "; ".join(line.rpartition(". Change ")[0] for line in shortfall.splitlines())
        return f"waiting for the autoscaler to add nodes: {needs}"


def this_machine() -> Capacity:
    """What a private cluster would have."""
    node: Resources = {"CPU": os.cpu_count() or 1, "memory": available_memory()}
    if hasattr(os, "sched_getaffinity"):
        node["CPU"] = len(os.sched_getaffinity(0))
    return Capacity([node | ray_private.local_accelerators()], [])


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
