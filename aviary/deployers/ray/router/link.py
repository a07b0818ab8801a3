"""A router's connection to one replica, shared by all the requests between them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from aviary.engine.request import Delta, Prepared
from aviary.workers.channel import Address, Channel, connect
from aviary.workers.messages import Accepted, Outcome, Outputs, unfold

logger = logging.getLogger(__name__)

_RECONNECT_S = 1


class Recipient(Protocol):
    """An attempt, as a link sees it: it is told of the replica's messages, and of a lost connection."""

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        """Note that the replica has accepted the request, on the weights whose id is `weights`.

        `prepared` is the tokenized request, or None for a resumed one.
        """

    def receive(self, index: int, delta: Delta) -> None: ...

    def end(self, outcome: Outcome) -> None:
        """End the attempt with the outcome that the replica has sent."""

    def disconnect(self) -> None:
        """Handle the loss of the connection to the replica."""

    def review(self) -> None:
        """Check, after a change of the routing table, whether the attempt can go on."""


class Link:
    """A connection to a replica that reconnects in the background, so no request waits on a dead one."""

    def __init__(self, address: Address, on_return: Callable[[], None]) -> None:
        """Begin connecting to `address`. `on_return` runs whenever a lost connection is restored."""
        self.recipients: dict[str, Recipient] = {}  # By ticket.
        self.is_down = False
        self._channel: Channel | None = None
        self._was_tried = asyncio.Event()
        self._connecting = asyncio.create_task(self._stay_connected(address, on_return))

    async def channel(self) -> Channel | None:
        """Wait for the first try at connecting, and return the channel, or None while it is down."""
        await self._was_tried.wait()
        return self._channel

    def close(self) -> None:
        """Close the connection to the replica for good, and have the requests on it retry."""
        self._connecting.cancel()
        self._lose()

    async def _stay_connected(self, address: Address, on_return: Callable[[], None]) -> None:
        """Connect and read messages for ever, and reconnect after each loss."""
        while True:
            try:
                self._channel = await connect(address, watches_host=True)
                self._was_tried.set()
                if self.is_down:
                    self.is_down = False
                    on_return()
                await self._read(self._channel)
            except OSError:
                pass
            except Exception:
                logger.exception("The line to a replica failed, and is opened again.")
            self._lose()
            await asyncio.sleep(_RECONNECT_S)

    async def _read(self, channel: Channel) -> None:
        """Pass each message from the replica to the request whose id it carries, until the channel closes."""
        message: Outputs | Accepted | tuple[str, Outcome]
        async for message in channel:
            if isinstance(message, Outputs):
                for (ticket, index), delta in message.deltas:
                    if recipient := self.recipients.get(ticket):
                        recipient.receive(index, delta)
            elif not (recipient := self.recipients.get(message[0])):
                continue
            elif isinstance(message, Accepted):
                jobs = tuple(unfold(message.jobs).values())
                recipient.accept(message.weights, message.prepared and replace(message.prepared, jobs=jobs))
            else:
                recipient.end(message[1])

    def _lose(self) -> None:
        """Mark the connection to the replica as down, and have the requests on it retry."""
        if self._channel:
            self._channel.close()
        self._channel, self.is_down = None, True
        self._was_tried.set()
        for recipient in self.recipients.values():
            recipient.disconnect()
