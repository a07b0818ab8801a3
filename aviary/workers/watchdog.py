"""Tells a slow process from a hung one, once it has stopped showing progress."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from aviary.cluster.cpu_use import CpuUse

# Work with no sign of progress counts this much, so that an endless loop is ended too, after 60 timeouts.
_WORK_WEIGHT = 1 / 60
_MEASURE_AFTER = 0.25  # A share of the timeout. Shorter pauses are usual, and not worth a measurement.


def combine(uses: Sequence[CpuUse]) -> CpuUse:
    """Merge the CPU use of ranks that wait for each other. The group is active while any rank is."""
    active = [cpu_use for cpu_use in uses if cpu_use.is_active]
    return CpuUse(
        is_active=bool(active),
        used=max((cpu_use.used for cpu_use in active), default=0),
        allocates=any(cpu_use.allocates for cpu_use in active),
    )


def hung_share(cpu_use: CpuUse, *, waits_by_spinning: bool) -> float:
    """Return the fraction, 0 to 1, of a process's time without progress that counts towards its hang timeout.

    Sleeping counts in full, waiting for a core not at all, and computing a sixtieth. With
    `waits_by_spinning`, computing counts in full unless it allocates memory, since a host spins on a hung GPU
    or a missing rank.
    """
    if not cpu_use.is_active:
        return 1
    return cpu_use.used if waits_by_spinning and not cpu_use.allocates else cpu_use.used * _WORK_WEIGHT


class StallTimer:
    """Times how long a process has hung: since its last progress, less time working or awaiting a core.

    It counts its owner's ticks and not the clock: if the owner stalls, the watched process is not to blame.
    """

    def __init__(
        self, measure: Callable[[], Coroutine[Any, Any, CpuUse]], *, waits_by_spinning: bool = False
    ) -> None:
        """Create a timer for the process whose CPU use `measure` samples. Only `tick` advances it.

        With `waits_by_spinning`, a busy core may be a wait for a hung GPU, and so counts as hung.
        """
        self._measure, self._waits_by_spinning = measure, waits_by_spinning
        self._measuring: asyncio.Task[CpuUse] | None = None
        self.reset()

    def reset(self) -> None:
        """Restart the timer from zero, since the process has shown progress."""
        self._stalled_s = self._hung_s = self._unmeasured_s = 0.0
        if self._measuring:
            self._measuring.cancel()
            self._measuring = None

    def tick(self, seconds: float, timeout_s: float) -> bool:
        """Add `seconds` without progress, and return whether the process now counts as hung.

        A long stall starts a sample of its CPU use in the background. Returning True resets the timer.
        """
        self._stalled_s += seconds
        self._unmeasured_s += seconds
        if self._measuring and self._measuring.done():
            share = hung_share(self._measuring.result(), waits_by_spinning=self._waits_by_spinning)
            self._hung_s += self._unmeasured_s * share
            self._measuring, self._unmeasured_s = None, 0
        node_is_silent = self._unmeasured_s > timeout_s * (1 + _MEASURE_AFTER)
        if self._hung_s > timeout_s or node_is_silent:
            self.reset()
            return True
        if not self._measuring and self._stalled_s > timeout_s * _MEASURE_AFTER:
            self._measuring = asyncio.create_task(self._measure())
        return False
