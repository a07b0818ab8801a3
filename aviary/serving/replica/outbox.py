"""A replica's line to one router, which carries the outputs of all their requests together."""

import asyncio
import time

from aviary.engine.request import Delta
from aviary.workers.channel import Channel
from aviary.workers.messages import JobKey, Outputs

# Each chunk costs the router, the proxy and the client some CPU, which the engine would rather have.
MERGE_WINDOW_S = 0.05
MERGE_FROM_STREAMS = 4


class Outbox:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.tickets: set[str] = set()
        self._held: dict[JobKey, Delta] = {}
        self._urgent = False
        self._last_sent = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, key: JobKey, delta: Delta, *, first: bool) -> None:
        self._urgent |= first or delta.is_last
        if key in self._held:
            self._held[key].extend(delta)
        else:
            self._held[key] = delta

    def end_step(self) -> None:
        if not self._held:
            return
        wait = self._last_sent + MERGE_WINDOW_S - time.monotonic()
        if self._urgent or wait <= 0 or len(self._held) < MERGE_FROM_STREAMS:
            self._flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(wait, self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.channel.send(Outputs(list(self._held.items())))
        self._held, self._urgent, self._timer, self._last_sent = {}, False, None, time.monotonic()
