"""A replica's or a router's connection to the coordinator. Serving continues while it is down."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from aviary.cluster import ray_private
from aviary.cluster.cpu_use import ProcessId, this_process
from aviary.cluster.nodes import measure_on_its_node
from aviary.service.periodic import repeat
from aviary.workers.channel import Channel, connect
from aviary.workers.watchdog import StallTimer

logger = logging.getLogger(__name__)

COORDINATOR_NAME, NAMESPACE = "coordinator", "aviary"
REPORT_PERIOD_S = 1.0
# The coordinator sends each router its ProcessId so often, to show that it is not frozen.
PULSE_PERIOD_S = 4.0
_FROZEN_S = 20


def find_coordinator() -> Any:
    """Return the coordinator's actor handle. Raise ValueError if Aviary is not running."""
    return ray.get_actor(COORDINATOR_NAME, NAMESPACE)


def own_process() -> ProcessId:
    """Return this process's id with its Ray node, by which a peer measures its CPU use if it falls silent."""
    return this_process(ray.get_runtime_context().get_node_id())


def _restart_coordinator(frozen: ProcessId) -> None:
    """Restart the coordinator's actor, if it is still the `frozen` process."""
    with suppress(RayError, ValueError):
        ray_private.restart_actor(find_coordinator(), frozen.node, frozen.pid)


class Uplink:
    """Sends reports to the coordinator, and receives its messages.

    Calls to Ray's control plane run on threads, since they block while the head is down.
    """

    def __init__(
        self, describe: Callable[[], object], receive: Callable[[Any], None], *, hears_pulse: bool = False
    ) -> None:
        """Start connecting. `describe` makes each report, and `receive` takes each message.

        With `hears_pulse`, it expects the coordinator's heartbeats, and restarts a frozen one.
        """
        self.coordinator: Any = None  # The actor's handle, while the connection is up.
        self.lost: asyncio.Future[None] = asyncio.Future()  # Done once the current connection has ended.
        self._describe, self._receive = describe, receive
        self._channel: Channel | None = None
        self._process: ProcessId | None = None
        self._silence = StallTimer(lambda: measure_on_its_node(self._process))
        chores = [self._stay_connected(), repeat(REPORT_PERIOD_S, self.report)]
        chores += [repeat(REPORT_PERIOD_S, self._restart_if_frozen)] if hears_pulse else []
        self._tasks = list(map(asyncio.create_task, chores))

    def report(self) -> None:
        """Send the coordinator this router's or replica's current report, or do nothing if disconnected."""
        if self._channel:
            self._channel.send(self._describe())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._channel:
            self._channel.close()

    async def _stay_connected(self) -> None:
        """Connect to the coordinator for ever, and resolve `lost` each time the connection ends."""
        while True:
            with suppress(OSError, RayError, ValueError):
                await self._converse(await asyncio.to_thread(find_coordinator))
            self.coordinator = self._channel = self._process = None
            self.lost.set_result(None)
            self.lost = asyncio.Future()
            self._silence.reset()
            await asyncio.sleep(REPORT_PERIOD_S)

    async def _converse(self, coordinator: Any) -> None:
        """Connect, send a first report, and handle the coordinator's messages until the channel closes."""
        self._channel = await connect(await coordinator.address.remote(), watches_host=True)
        self.coordinator = coordinator
        self._channel.send(own_process())
        self.report()
        async for message in self._channel:
            self._silence.reset()
            if isinstance(message, ProcessId):
                self._process = message
            else:
                self._receive(message)

    async def _restart_if_frozen(self) -> None:
        """Restart the coordinator if it has been silent too long and is not merely slow."""
        if self._process and self._silence.tick(REPORT_PERIOD_S, _FROZEN_S):
            logger.warning("The coordinator has been silent for %d s, and is restarted.", _FROZEN_S)
            await asyncio.to_thread(_restart_coordinator, self._process)
