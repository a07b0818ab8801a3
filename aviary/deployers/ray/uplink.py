"""A replica's or a router's line to the coordinator. Serving goes on while the line is down."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from aviary.workers.channel import Channel, connect

logger = logging.getLogger(__name__)

COORDINATOR_NAME, NAMESPACE = "coordinator", "aviary"
REPORT_PERIOD_S = 1.0
PULSE_PERIOD_S = 4.0  # The coordinator sends each router None so often, to show that it is not frozen.
_FROZEN_S = 20


def find_coordinator() -> Any:
    """Raises ValueError if Aviary is not running on the cluster."""
    return ray.get_actor(COORDINATOR_NAME, NAMESPACE)


def _restart_coordinator() -> None:
    with suppress(RayError, ValueError):
        ray.kill(find_coordinator(), no_restart=False)


class Uplink:
    def __init__(
        self, describe: Callable[[], object], receive: Callable[[Any], None], *, hears_pulse: bool = False
    ) -> None:
        self._describe, self._receive, self._hears_pulse = describe, receive, hears_pulse
        self._channel: Channel | None = None
        self._silent_s = 0.0  # Counted in turns, since this process may have been paused too.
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
                self.report()
                async for message in self._channel:
                    self._silent_s = 0
                    if message is not None:
                        self._receive(message)
            self._channel, self._silent_s = None, 0  # Counts wait for the next one.
            await asyncio.sleep(REPORT_PERIOD_S)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_PERIOD_S)
            if self._hears_pulse and self._channel:  # A dead coordinator's line would have closed.
                self._silent_s += REPORT_PERIOD_S
            if self._silent_s > _FROZEN_S:
                logger.warning("The coordinator has been silent for %d s, and is restarted.", _FROZEN_S)
                self._silent_s = 0
                await asyncio.to_thread(_restart_coordinator)
            self.report()
