"""A replica's or a router's line to the coordinator. Serving goes on while the line is down."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from aviary.workers.channel import Channel, connect

COORDINATOR_NAME, NAMESPACE = "coordinator", "aviary"
REPORT_PERIOD_S = 1.0


def find_coordinator() -> Any:
    """Raises ValueError if Aviary is not running on the cluster."""
    return ray.get_actor(COORDINATOR_NAME, NAMESPACE)


class Uplink:
    def __init__(self, describe: Callable[[], object], receive: Callable[[Any], None]) -> None:
        self._describe, self._receive = describe, receive
        self._channel: Channel | None = None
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
                    self._receive(message)
            self._channel = None  # Counts wait for the next one.
            await asyncio.sleep(REPORT_PERIOD_S)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_PERIOD_S)
            self.report()
