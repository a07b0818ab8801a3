"""A router's line to one replica, which all their requests share."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from aviary.engine.request import Delta, Prepared
from aviary.workers.channel import Address, Channel, connect
from aviary.workers.messages import Accepted, Outcome, Outputs, unfold

_RECONNECT_S = 1


class Recipient(Protocol):
    def accept(self, weights: str, prepared: Prepared | None) -> None: ...

    def receive(self, index: int, delta: Delta) -> None: ...

    def end(self, outcome: Outcome) -> None: ...

    def disconnect(self) -> None: ...

    def review(self) -> None:
        """The table has changed."""


class Link:
    def __init__(self, address: Address) -> None:
        self.recipients: dict[str, Recipient] = {}  # By ticket.
        self.lost_at: float | None = None
        self._opening = asyncio.create_task(connect(address))
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(self._lose)

    @property
    def is_down(self) -> bool:
        """After a moment it is worth another try, if the table still lists the replica."""
        return self.lost_at is not None and time.monotonic() - self.lost_at < _RECONNECT_S

    async def channel(self) -> Channel | None:
        if not self._opening.done():
            await asyncio.wait([self._opening])
        is_open = self.lost_at is None and not (self._opening.cancelled() or self._opening.exception())
        return self._opening.result() if is_open else None

    def close(self) -> None:
        self._opening.cancel()
        self._reading.cancel()

    async def _read(self) -> None:
        message: Outputs | Accepted | tuple[str, Outcome]
        with suppress(OSError):
            async for message in await self._opening:
                if isinstance(message, Outputs):
                    for (ticket, index), delta in message.deltas:
                        if recipient := self.recipients.get(ticket):
                            recipient.receive(index, delta)
                elif not (recipient := self.recipients.get(message[0])):
                    continue
                elif isinstance(message, Accepted):
                    jobs = tuple(unfold(message.jobs).values())
                    recipient.accept(
                        message.weights, message.prepared and replace(message.prepared, jobs=jobs)
                    )
                else:
                    recipient.end(message[1])

    def _lose(self, _: object) -> None:
        self.lost_at = time.monotonic()
        for recipient in self.recipients.values():
            recipient.disconnect()
