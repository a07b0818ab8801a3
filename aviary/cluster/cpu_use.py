"""Measures, from outside, whether a process that gives no sign of progress is working or hung."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

_SAMPLES, _SAMPLE_GAP_S = 5, 0.05
_RUNNABLE, _ON_DISK, _STOPPED = "R", "D", "T"
_MIN_NEW_PAGES = 64  # An idle interpreter and the kernel's NUMA balancing touch fewer.


class ProcessId(NamedTuple):
    machine: str  # Identifies a boot and a pid namespace. Processes that share it see each other's pids.
    pid: int
    node: str = ""  # Ray's id for its node, if it is on one.

    @property
    def is_local(self) -> bool:
        """Whether the process is in this machine's pid namespace, so that it can be measured from here."""
        return self.machine == _this_machine()


class CpuUse(NamedTuple):
    """What some processes did during a fraction of a second. The default is that of hung ones."""

    is_active: bool = False  # For most of the time, a thread ran, waited for a core, or waited for the disk.
    used: float = 0  # The share of the time for which the busiest thread had a core, or the disk.
    allocates: bool = False  # They touched new memory, as a compiler does and a spinning wait does not.


class _Thread(NamedTuple):
    state: str
    page_faults: int
    cpu_s: float


def this_process(node: str = "") -> ProcessId:
    """Return this process's id, with Ray's id for its `node` if it is on one."""
    return ProcessId(_this_machine(), os.getpid(), node)


async def measure_cpu_use(pid: int, *, with_descendants: bool = False) -> CpuUse:
    """Sample a local process's threads for a fifth of a second, and return how they used the CPU.

    A process that is stopped or gone, or any without Linux's /proc, counts as hung.
    """
    pids = [pid]
    with suppress(psutil.Error):
        pids += [child.pid for child in psutil.Process(pid).children(recursive=True) if with_descendants]
    began, samples = time.monotonic(), [_read_threads(pids)]
    while len(samples) < _SAMPLES:
        await asyncio.sleep(_SAMPLE_GAP_S)
        samples.append(_read_threads(pids))
    first, last, seconds = samples[0], samples[-1], time.monotonic() - began
    states = [{thread.state for thread in sample.values()} for sample in samples]
    if _STOPPED in states[-1]:  # The others may be spinning while they wait for that one.
        return CpuUse()
    seen = Counter(state for sample in states for state in sample)
    changes = [(thread, first.get(tid, _Thread("", 0, 0))) for tid, thread in last.items()]
    cpu_s = max((now.cpu_s - then.cpu_s for now, then in changes), default=0)
    return CpuUse(
        is_active=2 * sum(bool(sample & {_RUNNABLE, _ON_DISK}) for sample in states) > _SAMPLES,
        used=min(max(cpu_s / seconds, seen[_ON_DISK] / _SAMPLES), 1),
        allocates=sum(now.page_faults - then.page_faults for now, then in changes) >= _MIN_NEW_PAGES,
    )


def _read_threads(pids: list[int]) -> dict[str, _Thread]:
    """Read the state, page faults and CPU time of each thread of `pids` from /proc, by thread id."""
    threads, ticks_a_second = {}, os.sysconf("SC_CLK_TCK")
    for pid in pids:
        with suppress(OSError):  # The process has ended.
            for folder in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    # The fields of proc_pid_stat(5) that follow the name, which may hold any bytes.
                    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                    page_faults, cpu_ticks = (
                        int(fields[7]) + int(fields[9]),
                        int(fields[11]) + int(fields[12]),
                    )
                    threads[folder.name] = _Thread(
                        fields[0].decode(), page_faults, cpu_ticks / ticks_a_second
                    )
    return threads


@cache
def _this_machine() -> str:
    """Return an id of this boot and pid namespace, or "" without /proc."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    return ""
