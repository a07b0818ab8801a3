"""A replica's or a router's line to the coordinator. Serving goes on while the line is down."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from aviary.cluster.cpu_use import ProcessId, this_process
from aviary.cluster.nodes import measure_on_its_node
from aviary.workers.channel import Channel, connect
from aviary.workers.watchdog import StallTimer

logger = logging.getLogger(__name__)

COORDINATOR_NAME, NAMESPACE = "coordinator", "aviary"
REPORT_PERIOD_S = 1.0
PULSE_PERIOD_S = (
    4.0  # The coordinator sends each router its ProcessId so often, to show that it is not frozen.
)
_FROZEN_S = 20


def find_coordinator() -> Any:
    """Raises ValueError if Aviary is not running on the cluster."""
    return ray.get_actor(COORDINATOR_NAME, NAMESPACE)


def own_process() -> ProcessId:
    """Identify this process to a peer, which measures its use of the CPU if it falls silent."""
    return this_process(ray.get_runtime_context().get_node_id())


def _restart_coordinator() -> None:
    with suppress(RayError, ValueError):
        ray.kill(find_coordinator(), no_restart=False)


class Uplink:
    def __init__(
        self, describe: Callable[[], object], receive: Callable[[Any], None], *, hears_pulse: bool = False
    ) -> None:
        self._describe, self._receive, self._hears_pulse = describe, receive, hears_pulse
        self._channel: Channel | None = None
        self._coordinator: ProcessId | None = None
        self._silence = StallTimer(lambda: measure_on_its_node(self._coordinator))
        self._tasks = [
            asyncio.create_task(self._stay_connected()),
            asyncio.create_task(self._keep_reporting()),
        ]

    def report(self) -> None:
        if self._channel:
            self._channel.send(self._describe())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._channel:
            self._channel.close()

    async def _stay_connected(self) -> None:
        while True:
            with suppress(OSError, RayError, ValueError):
                self._channel = await connect(await find_coordinator().address.remote())
                self._channel.send(own_process())
                self.report()
                async for message in self._channel:
                    self._silence.reset()
                    if isinstance(message, ProcessId):
                        self._coordinator = message
                    else:
                        self._receive(message)
            self._channel = None  # Counts wait for the next one.
            self._silence.reset()
            await asyncio.sleep(REPORT_PERIOD_S)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_PERIOD_S)
            expects_pulse = (
                self._hears_pulse and self._channel
            )  # A dead coordinator's line would have closed.
            if expects_pulse and self._silence.tick(REPORT_PERIOD_S, _FROZEN_S):
                logger.warning("The coordinator has been silent for %d s, and is restarted.", _FROZEN_S)
                await asyncio.to_thread(_restart_coordinator)
            self.report()
