"""Each router's search for batches that nobody is running.

A router holds a batch by a lease that it keeps renewing. If it dies, the lease runs out and another takes
over. Two may believe that they hold one until the next renewal; that only repeats a few rows.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aviary.api.batches.execution import Execution
from aviary.api.batches.state import State, StoredBatch
from aviary.api.keys import Keyring
from aviary.api.names import list_aliases
from aviary.config.service import ApiKey, ServiceConfig, owner_of
from aviary.errors import NotFound
from aviary.service.backend import Backend
from aviary.storage.store import StorageError

logger = logging.getLogger(__name__)

POLL_S = 3
MOST_AT_ONCE = 4  # On each router: for each key and model, and of those that only have to be wound up.

_SWEEP_S = 600

_Lane = tuple[str, str] | None


class BatchRunner:
    def __init__(self, state: State, backend: Backend, service: ServiceConfig) -> None:
        self._state, self._backend, self._service = state, backend, service
        self._name = secrets.token_hex(8)
        self._keyring, self._keys = Keyring(service), dict[str, ApiKey | None]()
        self._running: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._lanes: Counter[_Lane] = Counter()
        self._woken = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._complaint = ""

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        searching = asyncio.create_task(self._search())
        yield
        tasks = [searching, *self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def wake(self) -> None:
        """Call from any thread."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._woken.set)

    async def _search(self) -> None:
        swept = 0.0
        while True:
            self._woken.clear()
            try:
                models = {*self._backend.models(), *list_aliases(self._backend)}
                keys = self._keyring.keys(self._backend.directory)
                self._keys = {owner_of(key): key for key in ([None] if keys is None else keys.values())}
                free = await asyncio.to_thread(
                    self._find_free, set(self._running), self._lanes.copy(), models
                )
                for batch, lane in free:
                    self._lanes[lane] += 1
                    self._running[batch.owner, batch.id] = asyncio.create_task(self._run(batch, lane))
                if time.time() - swept > _SWEEP_S:
                    await asyncio.to_thread(self._state.delete_expired_files)
                    swept = time.time()
            except Exception as error:
                self._complain(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):  # Python 3.11's wait_for can swallow a cancellation.
                    await self._woken.wait()

    def _find_free(
        self, running: set[tuple[str, str]], lanes: Counter[_Lane], models: set[str]
    ) -> list[tuple[StoredBatch, _Lane]]:
        """A batch waits for its key and its model: they may come back, or be another service's."""
        found = []
        for owner, name in self._state.queue():
            if (owner, name) in running or owner not in self._keys:
                continue
            if (lease := self._state.lease(owner, name)) is None or lease.until > time.time():
                continue
            with suppress(NotFound):  # It is still being created.
                batch = self._state.batch(owner, name)
                lane = None if batch.is_over or batch.must_stop else (owner, batch.shown["model"])
                if lanes[lane] < MOST_AT_ONCE and (lane is None or lane[1] in models):
                    lanes[lane] += 1
                    found.append((batch, lane))
        return found

    async def _run(self, batch: StoredBatch, lane: _Lane) -> None:
        key = self._keys[batch.owner]  # No search has begun since it was found.
        try:
            await Execution(batch, self._name, self._state, self._backend, self._service, key).run()
            self._woken.set()
        except Exception as error:
            self._complain(error)
        finally:
            del self._running[batch.owner, batch.id]
            self._lanes[lane] -= 1

    def _complain(self, error: Exception) -> None:
        if self._complaint != repr(error):
            self._complaint = repr(error)
            is_known = isinstance(error, StorageError)
            logger.error("Batches are held up: %s", error, exc_info=None if is_known else error)
