"""Frees the placement groups of instances that die. Ray would keep them until the whole job ends."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

# An actor lives as long as the handle that created it, so a later handle must not replace that one.
_janitors: list[Any] = []


def _janitor_name() -> str:
    """Return the name of this Ray job's janitor: the actor that frees dead engines' placement groups."""
    return f"aviary-janitor-{ray.get_runtime_context().get_job_id()}"


def on_this_node() -> dict[str, Any]:
    """Return actor options that pin an actor to this node, and reserve no CPU."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


def start_janitor() -> None:
    """Start this Ray job's actor that frees dead instances' placement groups, unless it is running.

    Call this before any instance starts.
    """
    actor_class: Any = ray.remote(Janitor)
    _janitors.append(actor_class.options(name=_janitor_name(), get_if_exists=True, **on_this_node()).remote())


def register_placement(placement: PlacementGroup) -> None:
    """Have the job's cleanup actor remove this placement group if the calling engine actor dies.

    It replaces the caller's earlier group, which the caller removes itself.
    """
    context = ray.get_runtime_context()
    with suppress(ValueError):  # The janitor has died. The job can go on without one.
        ray.get_actor(_janitor_name()).keep.remote(context.get_actor_id(), context.current_actor, placement)


class Janitor:
    """A Ray actor that watches a job's instances, and removes a dead one's placement group."""

    def __init__(self) -> None:
        self._placements: dict[str, PlacementGroup] = {}
        self._watchers: set[asyncio.Task[None]] = set()

    async def keep(self, name: str, instance: Any, placement: PlacementGroup) -> None:
        """Record `placement`, to remove it when the engine actor `instance`, whose id is `name`, dies."""
        if name not in self._placements:
            self._watchers.add(watcher := asyncio.create_task(self._watch(name, instance)))
            watcher.add_done_callback(self._watchers.discard)
        self._placements[name] = placement

    async def _watch(self, name: str, instance: Any) -> None:
        """Wait until an instance dies or is unreachable, kill it, and remove its placement group."""
        with suppress(RayError):
            await instance.live.remote()
        ray.kill(instance)  # It may only be out of reach.
        ray.util.remove_placement_group(self._placements.pop(name))
