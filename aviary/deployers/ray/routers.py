"""Decides on which nodes routers run. One off the head must see the same state as the head does."""

import asyncio
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ray.exceptions import RayError

from aviary.cluster import ray_private
from aviary.cluster.nodes import connected_cluster, live_node_ids, run_on_node
from aviary.config.service import ANY_NODE, HEAD, ServiceConfig
from aviary.errors import SetupError
from aviary.storage.store import StorageError
from aviary.storage.stores import open_store

_PROBE_S = 60
# How long a router on a node of its own fails its probes before it stops, so that load balancers hear of it.
_NOTICE_S = 10


class RouterPlacement(NamedTuple):
    """Where routers run: on the head, on any node, or on nodes that have a named Ray resource."""

    nodes: str = HEAD
    max_per_node: int | None = None
    note: str = ""  # For the operator.

    @property
    def resources(self) -> dict[str, Any]:
        """The Ray resources that each router asks for, to be placed there."""
        return {HEAD: ray_private.HEAD_NODE, ANY_NODE: {}}.get(self.nodes, {self.nodes: 1})


def notice_s(settings: ServiceConfig) -> float:
    """Return how many seconds a stopping router keeps serving while it fails load balancers' probes.

    It is 0 unless routers have nodes of their own, since otherwise the successor shares its port.
    """
    return 0 if settings.router_nodes in (None, HEAD, ANY_NODE) else _NOTICE_S


async def place_routers(settings: ServiceConfig) -> RouterPlacement:
    """Decide on which nodes the routers of `aviary run` go, or raise SetupError. Nothing is deployed.

    Unless `router_nodes` is set, they go on the head. Several are spread over all nodes instead, if the
    cluster does not autoscale, TLS is off, and every node can read the state folder or bucket.
    """
    node_ids, cluster = await asyncio.to_thread(lambda: (live_node_ids(), connected_cluster()))
    spread = RouterPlacement(ANY_NODE, math.ceil(settings.routers / len(node_ids)))
    if settings.router_nodes == ANY_NODE:
        await require_state(settings, node_ids)
        return spread
    if nodes := settings.router_nodes:
        available = sum(node.get(nodes, 0) // 1 for node in (*cluster.nodes, *cluster.addable))
        if nodes != HEAD and available < settings.routers and not cluster.can_grow:
            raise SetupError(
                f"--router-nodes: each router needs one of the Ray resource {nodes!r}, and the cluster has "
                f"{available:g}. Give more nodes that resource, or use {HEAD} or {ANY_NODE}."
            )
        return RouterPlacement(nodes)
    # A router would keep an autoscaler from removing its node. With TLS, clients connect to routers directly.
    is_autoscaled = cluster.addable or cluster.can_grow
    if settings.routers == 1 or len(node_ids) == 1 or is_autoscaled or settings.tls_cert:
        return RouterPlacement()
    try:
        await require_state(settings, node_ids)
    except SetupError as error:
        return RouterPlacement(note=f"All routers run on the head node. {error}")
    return spread


async def require_state(settings: ServiceConfig, node_ids: Sequence[str]) -> None:
    """Raise SetupError unless these nodes can read the service's state folder or bucket.

    It writes a probe file there for them to find, and deletes it.
    """
    store, name = open_store(settings.state_location), f"probe-{secrets.token_hex(8)}"
    try:
        await asyncio.to_thread(store.write, name, b"")
        async with asyncio.timeout(_PROBE_S):
            seen = await asyncio.gather(
                *(run_on_node(node, _sees, settings.state, name) for node in node_ids)
            )
    except (StorageError, RayError, TimeoutError) as error:
        reason = str(error).strip().rpartition("\n")[2] or "a node did not answer."
        raise SetupError(f"Whether other nodes have the state could not be checked: {reason}") from None
    finally:
        with suppress(StorageError):
            await asyncio.to_thread(store.delete, name)
    if blind := [node for node, sees in zip(node_ids, seen, strict=True) if not sees]:
        raise SetupError(
            f"The node {blind[0][:8]} does not see the head's state, {settings.state_location}. Routers on "
            "other nodes need --state to be a folder that they all mount, or a bucket that they all can use."
        )


def _sees(state: str | None, name: str) -> bool:
    """Return whether this node finds the file `name` in the state folder or bucket `state`."""
    with suppress(StorageError):
        return open_store(ServiceConfig(state=state).state_location).size(name) is not None
    return False
