"""Checks models' resource demands against the nodes that they can be placed on. It needs no Ray."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from aviary.cluster.placement import Demand, Resources, find_shortfall
from aviary.errors import SetupError
from aviary.machine import available_memory


class NoRoom(SetupError):
    """The models do not fit the cluster's nodes. More nodes would fix that."""


class Capacity(NamedTuple):
    """The resources of a cluster's nodes, and of those that its autoscaler can add."""

    nodes: list[Resources]
    addable: list[Resources]  # The nodes that the autoscaler can add.
    can_grow: bool = False  # There is an autoscaler, which has not said what it can add.

    def check(self, demands: Sequence[Demand]) -> str | None:
        """Return None if the demands fit the present nodes, or a note if the autoscaler must add some.

        Raise NoRoom if they can never fit.
        """
        if not (shortfall := find_shortfall(demands, self.nodes)):
            return None
        if not self.can_grow and (lasting := find_shortfall(demands, self.nodes + self.addable)):
            raise NoRoom(lasting)
        needs = "; ".join(line.rpartition(". Change ")[0] for line in shortfall.splitlines())
        return f"waiting for the autoscaler to add nodes: {needs}"


def one_machine(accelerators: Resources) -> Capacity:
    """Return the capacity of this machine's cores and free memory, plus `accelerators`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Capacity([{"CPU": cores, "memory": available_memory()} | accelerators], [])


def visible_gpus() -> list[str]:
    """Return the usable GPUs, as CUDA_VISIBLE_DEVICES names them. Asking torch would take seconds."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    present = [] if listed.returncode else listed.stdout.split()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    return [gpu for gpu in map(str.strip, chosen) if present and gpu not in ("", "-1")]


def without_ray() -> Capacity:
    """Return this machine's cores, free memory and visible GPUs as a capacity, without importing Ray."""
    return one_machine({"GPU": count} if (count := len(visible_gpus())) else {})
