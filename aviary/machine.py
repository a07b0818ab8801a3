"""What this process may use of its machine: cores and memory, within a container's limits, and a cache."""

import ctypes
import gc
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP, _NODES = Path("/sys/fs/cgroup"), Path("/sys/devices/system/node")


def usable_cores() -> int:
    """Return the number of physical cores, limited by the CPU affinity and the cgroup's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No cgroup, or "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def pin_to_numa_node(place: int, workers: int) -> None:
    """Pin this worker, number `place` of `workers` on the machine, to the cores of one NUMA node.

    It does nothing unless there are several equal nodes, among which the workers divide evenly. Call it
    before any compute thread starts, since memory comes from the node that first touches it.
    """
    if not hasattr(os, "sched_getaffinity"):
        return
    allowed = os.sched_getaffinity(0)
    listed = ({int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} for node in _NODES.glob("node[0-9]*"))
    nodes = sorted(filter(None, (cpus & allowed for cpus in listed)), key=min)
    if len(nodes) > 1 and workers % len(nodes) == 0 and len(set(map(len, nodes))) == 1:
        os.sched_setaffinity(0, nodes[place * len(nodes) // workers])


def available_memory() -> int:
    """Return the free memory in bytes, limited by the cgroup's."""
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return available


def release_freed_memory() -> None:
    """Collect garbage, and return freed heap memory to the OS, which glibc does not do unasked."""
    gc.collect()
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def cache_folder() -> Path:
    """Return AVIARY_CACHE, or by default the `aviary` folder in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aviary"
    return Path(os.environ.get("AVIARY_CACHE") or default)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
