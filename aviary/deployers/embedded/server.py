"""An embedded service, as `aviary run` holds it. It has its own thread, which no print can stall."""

import asyncio
import importlib
import tempfile
from collections import deque
from concurrent.futures import wait
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from aviary.addresses import listening_socket, url_of
from aviary.cluster.records import EMBEDDED, recorded
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.control import CONTROL_HOST
from aviary.deployers.embedded.deployer import EmbeddedDeployer
from aviary.deployers.embedded.local_backend import LocalBackend
from aviary.errors import AviaryError, SetupError
from aviary.loop_thread import LoopThread
from aviary.service.control import Command, GetStatus, Result, StartModels, Watcher, local_actor
from aviary.service.core import Service
from aviary.service.history import MOST_LINES
from aviary.service.models.models import Applied
from aviary.workers.channel import Channel, listen

_WATCH_S = 0.1


class EmbeddedServer:
    def __init__(self, host: str, port: int, trace_folder: Path | None) -> None:
        """Bind the port and create the service and its thread. `start` begins serving."""
        self._url, self._listener = url_of(host, port), listening_socket(host, port)
        self._loop, self._cleanup = LoopThread(), AsyncExitStack()
        self._service = Service(self._url, trace_folder)
        self._deployer = EmbeddedDeployer(self._service)
        self._lines: deque[str] = deque(maxlen=MOST_LINES)
        self._starting: asyncio.Task[Any] | None = None

    def start(self, settings: ServiceConfig, command: StartModels, watch: Watcher) -> Applied:
        """Start the service and its first models, and pass `watch` the status until they are ready."""
        starting = self._loop.start(self._start(settings, command))
        while not wait([starting], _WATCH_S).done:
            watch(self.run(GetStatus()))
        watch(self.run(GetStatus()))
        return starting.result()

    def run(self, command: Command[Result]) -> Result:
        """Run a command on the service's thread, and return its result."""
        if self._deployer.is_shut_down:
            raise SetupError("The service was shut down.")
        return self._loop.call(self._carry_out(command, local_actor()))

    def await_events(self) -> None:
        """Return at once. An embedded service's status is cheap enough to poll."""

    def take_lines(self) -> list[str]:
        """Return the requests' log lines since the last call."""
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def close(self) -> None:
        """Stop the service without draining, and end its thread."""
        self._loop.call(self._close())
        self._loop.stop()

    async def _start(self, settings: ServiceConfig, command: StartModels) -> Applied:
        """Load the stored state and open the control port, then start the models and the API together."""
        self._starting = asyncio.current_task()
        self._cleanup.push_async_callback(self._service.close)
        await self._service.open(settings, owner="")
        server, address = await listen(CONTROL_HOST, self._serve_commands)
        self._cleanup.callback(server.close)
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="aviary-"))
        (token := Path(folder) / "token").write_bytes(address.secret)
        self._cleanup.enter_context(
            recorded(url=self._url, address=f"{EMBEDDED}{address.port}", token_path=str(token), logs="")
        )
        self._cleanup.push_async_callback(self._deployer.close)
        self._deployer.pool.limit(settings.on_demand_gb)
        applying = asyncio.create_task(command.send_to(self._service, local_actor()))
        self._cleanup.callback(applying.cancel)
        # The routes take a second to import, while the workers start.
        listeners = await asyncio.to_thread(importlib.import_module, "aviary.deployers.embedded.listeners")
        backend = LocalBackend(self._service, self._deployer)
        await self._cleanup.enter_async_context(
            listeners.listening(backend, settings, self._listener, self._log)
        )
        return await applying

    async def _close(self) -> None:
        """Cancel a start in progress, end all requests at once, and release everything."""
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        await self._service.drain(0)
        self._service.cancel_work()
        await self._cleanup.aclose()

    async def _carry_out(self, command: Command[Result], actor: str) -> Result:
        """Update the counters, and run a command on behalf of `actor`."""
        self._deployer.count()
        return await command.send_to(self._service, actor)

    def _log(self, line: str) -> None:
        """Record a request's log line, for `take_lines` and for the history."""
        self._lines.append(line)
        self._service.history.add_requests([line])

    async def _serve_commands(self, channel: Channel) -> None:
        """Run the commands that arrive on a control channel, and send back their results."""
        with closing(channel):
            async for command, actor in channel:
                try:
                    channel.send(await self._carry_out(command, actor))
                except AviaryError as error:
                    channel.send(error)
