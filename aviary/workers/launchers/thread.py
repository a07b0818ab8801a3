"""One worker as a thread of this process. Its messages are handed over as they are."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from aviary.cluster.version import ModelVersion
from aviary.workers.launchers.base import Attend, Launcher, Lose
from aviary.workers.worker import Assignment, Site, Worker

_END = object()


class _OwnerEnd:
    """The event loop's end of an in-process channel."""

    def __init__(self) -> None:
        self.incoming: asyncio.Queue[Any] = asyncio.Queue()
        self.outgoing: SimpleQueue[Any] = SimpleQueue()

    def send(self, message: object) -> None:
        self.outgoing.put(message)

    def close(self) -> None:
        self.outgoing.put(_END)
        self.incoming.put_nowait(_END)

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (message := await self.incoming.get()) is not _END:
            yield message


class _WorkerEnd:
    """The worker thread's end of an in-process channel."""

    def __init__(self, owner: _OwnerEnd, soon: Callable[..., None]) -> None:
        """Connect to `owner`. `soon` schedules a call on the owner's event loop."""
        self._owner, self._soon = owner, soon

    def send(self, message: object) -> None:
        self._soon(self._owner.incoming.put_nowait, message)

    def __iter__(self) -> Iterator[Any]:
        while (message := self._owner.outgoing.get()) is not _END:
            yield message


def _call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: object) -> None:
    """Schedule a call on `loop` from any thread, unless the loop has been closed."""
    with suppress(RuntimeError):  # The loop has been closed.
        loop.call_soon_threadsafe(function, *arguments)


class ThreadLauncher(Launcher):
    shares_interpreter = True

    def __init__(self, version: ModelVersion) -> None:
        super().__init__(version)
        self._channel, self._stopped = _OwnerEnd(), asyncio.Event()
        self._stopped.set()

    async def launch(self, attend: Attend, lose: Lose) -> None:
        """Start the one worker on a thread, and call `attend` with its in-process channel."""
        self._stopped.clear()
        self._attending = asyncio.ensure_future(attend(self._channel))
        soon = partial(_call_soon, asyncio.get_running_loop())
        threading.Thread(target=self._work, args=[soon], name="aviary-engine", daemon=True).start()

    def stop(self) -> None:
        self._channel.close()

    async def wait_stopped(self) -> None:
        await self._stopped.wait()

    def _work(self, soon: Callable[..., None]) -> None:
        """Run the worker on this thread until its channel closes, and then free its device memory.

        `soon` schedules a call on the launching event loop.
        """
        try:
            worker = Worker(Assignment(self.version), _WorkerEnd(self._channel, soon), Site(), lambda: None)
            worker.run(self.version.config.engine_config.env_vars)
            del worker
            from aviary.engine.devices import release_device_memory

            release_device_memory()
        finally:
            soon(self._channel.close)
            soon(self._stopped.set)
