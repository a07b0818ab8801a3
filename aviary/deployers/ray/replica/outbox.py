"""Buffers a replica's outputs to one router, and sends those of all its requests together."""

import asyncio
import time

from aviary.engine.request import Delta
from aviary.workers.channel import Channel
from aviary.workers.messages import JobKey, Outputs

# Each chunk costs the router and the client some CPU, which the engine would rather have.
MERGE_WINDOW_S, _MAX_WINDOW_S = 0.05, 0.125
_CHUNKS_PER_SECOND = 2000  # Beyond that, the window grows.
MERGE_FROM_STREAMS = 4


class Outbox:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.attempts: dict[str, asyncio.Task[None]] = {}  # By ticket.
        self._held: dict[JobKey, Delta] = {}
        self._urgent: list[JobKey] = []  # A first or a last delta never waits.
        self._last_sent = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, key: JobKey, delta: Delta, *, first: bool) -> None:
        """Buffer a sequence's delta for the router, merged with any of its own that is already waiting.

        `key` is the request's id and the sequence's index. A `first` or a last delta is sent at the next
        `end_step`.
        """
        if first or delta.is_last:
            self._urgent.append(key)
        if key in self._held:
            self._held[key].extend(delta)
        else:
            self._held[key] = delta

    def end_step(self) -> None:
        """Send the buffered deltas to the router, or with many streams hold them 50 to 125 ms to merge more.

        A sequence's first and last deltas are always sent at once.
        """
        if not self._held:
            return
        window = min(max(len(self._held) / _CHUNKS_PER_SECOND, MERGE_WINDOW_S), _MAX_WINDOW_S)
        wait = self._last_sent + window - time.monotonic()
        if wait <= 0 or len(self._held) < MERGE_FROM_STREAMS:
            self._flush()
            return
        if self._urgent:
            self.channel.send(Outputs([(key, self._held.pop(key)) for key in dict.fromkeys(self._urgent)]))
            self._urgent = []
        if self._held and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(wait, self._flush)

    def _flush(self) -> None:
        """Send all buffered deltas to the router now, and restart the interval in which later ones merge."""
        if self._timer:
            self._timer.cancel()
        if self._held:
            self.channel.send(Outputs(list(self._held.items())))
        self._held, self._urgent, self._timer, self._last_sent = {}, [], None, time.monotonic()
