"""An embedded service, as `aviary run` holds it. It has its own thread, which no print can stall."""

import asyncio
import importlib
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from aviary.addresses import listening_socket, url_of
from aviary.cluster.records import EMBEDDED, recorded
from aviary.cluster.version import ModelVersion
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.control import CONTROL_HOST, Status, await_watching
from aviary.deployers.embedded.local_backend import LocalBackend
from aviary.deployers.embedded.models import Models, wait_ready
from aviary.errors import AviaryError, SetupError
from aviary.workers.channel import Channel, listen
from aviary.workers.loop_thread import LoopThread

_MOST_UNREAD_LINES = 10_000


class EmbeddedService:
    """It has the methods of a cluster's `Service`."""

    def __init__(self, host: str, port: int, trace_folder: Path | None) -> None:
        self._url, self._listener = url_of(host, port), listening_socket(host, port)
        self._loop, self._backend, self._cleanup = LoopThread(), LocalBackend(), AsyncExitStack()
        self._models = Models(self._backend, trace_folder)
        self._lines: deque[str] = deque(maxlen=_MOST_UNREAD_LINES)
        self._starting: asyncio.Task[Any] | None = None
        self._is_deleted = False

    def start(
        self, settings: ServiceConfig, versions: Sequence[ModelVersion], watch: Callable[[Status], None]
    ) -> None:
        await_watching(self._loop.start(self._start(settings, versions)), self.status, watch)

    def status(self) -> Status:
        if self._is_deleted:
            raise SetupError("The service was shut down.")
        return self._loop.call(self._status())

    def await_events(self) -> None:
        """Its status costs too little to wait for."""

    def administer(self, command: str, *arguments: Any) -> Any:
        return self._loop.call(self._administer(command, *arguments))

    def take_lines(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def drain(self, timeout_s: float | None) -> None:
        self._loop.call(self._models.drain(timeout_s))

    def close(self) -> None:
        self._loop.call(self._close())
        self._loop.stop()

    async def _start(self, settings: ServiceConfig, versions: Sequence[ModelVersion]) -> None:
        self._starting = asyncio.current_task()
        await self._backend.administration.open(settings.state_location, keeps_models=True)
        self._cleanup.push_async_callback(self._save_usage)
        server, address = await listen(CONTROL_HOST, self._obey)
        self._cleanup.callback(server.close)
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="aviary-"))
        (token := Path(folder) / "token").write_bytes(address.secret)
        self._cleanup.enter_context(
            recorded(url=self._url, address=f"{EMBEDDED}{address.port}", token_path=str(token), logs="")
        )
        self._cleanup.push_async_callback(self._models.close)
        self._models.pool.limit(settings.on_demand_gb)
        replicas = [self._models.begin(version) for version in versions]
        # The routes take a second to import, while the workers start.
        listeners = await asyncio.to_thread(importlib.import_module, "aviary.deployers.embedded.listeners")
        listening = listeners.listening(self._backend, settings, self._listener, self._log)
        await self._cleanup.enter_async_context(listening)
        await asyncio.gather(*map(wait_ready, replicas))

    async def _close(self) -> None:
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        await self._models.drain(0)
        await self._cleanup.aclose()

    async def _status(self) -> Status:
        self._backend.count()
        return {"url": self._url, "routers": 1, "models": await self._backend.status(), "delays": {}}

    async def _versions(self) -> tuple[ModelVersion, ...]:
        """Without their credentials."""
        versions = (replica.client.version for replica in self._backend.replicas.values())
        return tuple(ModelVersion(config=each.config, footprint=each.footprint) for each in versions)

    async def _administer(self, command: str, *arguments: Any) -> Any:
        self._backend.count()
        return await self._backend.administration.obey(command, *arguments)

    async def _save_usage(self) -> None:
        self._backend.count()
        await self._backend.administration.save_usage()

    def _log(self, line: str) -> None:
        self._lines.append(line)
        self._backend.administration.history.add_requests([line])

    async def _delete(self) -> None:
        self._is_deleted = True

    async def _obey(self, channel: Channel) -> None:
        commands: dict[str, Callable[..., Awaitable[object]]] = {
            "status": self._status,
            "versions": self._versions,
            "apply": self._models.apply,
            "remove": self._models.remove,
            "drain": self._models.drain,
            "delete": self._delete,
            "administer": self._administer,
        }
        with closing(channel):
            async for name, *arguments in channel:
                try:
                    channel.send(await commands[name](*arguments))
                except AviaryError as error:
                    channel.send(error)
