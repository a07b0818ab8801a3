"""All-gathers rows between the CPU ranks of one Linux machine, through shared memory.

Gloo hands each collective to other threads and a TCP socket, which takes longer than a small layer does.
Here each rank copies its rows to a slot in one memory file, and writes a byte to a pipe of each other rank.
The pipes also order the memory accesses, and end when a rank dies.
"""

import mmap
import os
import select
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

SLOT_BYTES = 16 << 20  # Pages are committed only when used.
_SPIN_S = 0.002  # Ranks do equal work, so the others are rarely later than this, and sleeping is slow.

AllGather = Callable[[Any], list[Any]]


class _Descriptor(NamedTuple):
    """A file that one process has open, as another finds it in /proc. Only its user may open it there."""

    path: Path
    target: Path  # What the link reads as in the owner's own /proc.

    @classmethod
    def describe(cls, number: int) -> "_Descriptor":
        """Describe one of this process's file descriptors."""
        path = Path(f"/proc/{os.getpid()}/fd/{number}")
        return cls(path, path.readlink())

    def open(self, flags: int) -> int:
        """Open the file. Raise OSError if the path means another here, as it may on another machine."""
        if self.path.readlink() != self.target:
            raise FileNotFoundError(self.path)
        return os.open(self.path, flags)


class SharedMemoryGroup:
    """One rank's end of an all-gather through shared memory. `join` makes it."""

    def __init__(self, column: int, memory: mmap.mmap, incoming: list[int], outgoing: list[int]) -> None:
        """Use `memory` as rank number `column`, with a pipe from and a pipe to each other rank."""
        self._column, self._incoming, self._outgoing = column, incoming, outgoing
        # Two sets of slots take turns, since a rank may begin a round while another still reads the last.
        sets = torch.frombuffer(memory, dtype=torch.uint8).view(2, -1, SLOT_BYTES)
        self._slots = lru_cache(maxsize=256)(partial(_view_slots, sets))
        self._turn = 0
        self._pollers = [select.poll() for _ in incoming]
        for poller, pipe in zip(self._pollers, incoming, strict=True):
            poller.register(pipe, select.POLLIN)

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return each rank's `rows`, which must fit SLOT_BYTES. The next call may overwrite them.

        Raise ConnectionError if a rank has ended.
        """
        self._turn ^= 1
        slots = self._slots(self._turn, rows.shape, rows.dtype)
        slots[self._column].copy_(rows)
        for pipe in self._outgoing:
            os.write(pipe, b".")
        deadline = time.monotonic() + _SPIN_S
        for poller, pipe in zip(self._pollers, self._incoming, strict=True):
            while not poller.poll(0) and time.monotonic() < deadline:
                os.sched_yield()
            if not os.read(pipe, 1):
                raise ConnectionError("Another rank has ended.")
        return slots


def _view_slots(
    sets: torch.Tensor, turn: int, shape: torch.Size, dtype: torch.dtype
) -> Sequence[torch.Tensor]:
    """Return one set of slots as a tensor for each rank."""
    return [slot[: shape.numel() * dtype.itemsize].view(dtype).view(shape) for slot in sets[turn]]


def join(column: int, width: int, all_gather: AllGather) -> SharedMemoryGroup | None:
    """Link `width` ranks, or return None on all of them unless each can open the others' files.

    Every rank calls this with its number, `column`. `all_gather` returns each rank's value of its argument.
    """
    if not all(all_gather(sys.platform == "linux")):
        return None
    others = [other for other in range(width) if other != column]
    with ExitStack() as while_joining, ExitStack() as unless_joined:
        # Only the first rank's is used. Its random name shows that this is the same machine.
        file = _closed_by(while_joining, os.memfd_create(f"aviary-{os.urandom(16).hex()}"))
        os.ftruncate(file, 2 * width * SLOT_BYTES)
        incoming, write_ends = [], {}
        for other in others:
            read_end, write_end = os.pipe()
            incoming.append(_closed_by(unless_joined, read_end))
            write_ends[other] = _Descriptor.describe(_closed_by(while_joining, write_end))
        files, pipes = zip(*all_gather((_Descriptor.describe(file), write_ends)), strict=True)
        group = None
        with suppress(OSError):
            memory = mmap.mmap(_closed_by(while_joining, files[0].open(os.O_RDWR)), 0)
            outgoing = [_closed_by(unless_joined, pipes[other][column].open(os.O_WRONLY)) for other in others]
            group = SharedMemoryGroup(column, memory, incoming, outgoing)
        if not all(all_gather(group is not None)):
            return None
        unless_joined.pop_all()
        return group


def _closed_by(stack: ExitStack, descriptor: int) -> int:
    """Have `stack` close a file descriptor, and return it."""
    stack.callback(os.close, descriptor)
    return descriptor
