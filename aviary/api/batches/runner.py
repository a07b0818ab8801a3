"""Finds and runs the batches that no router holds, and cleans up the stored files.

A router holds a batch by a lease that it keeps renewing. If it dies, the lease runs out and another takes
over. Two may believe that they hold one until the next renewal; that only repeats a few rows.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from aviary.api.batches.execution import Execution
from aviary.api.batches.records import DataDamaged
from aviary.api.batches.stored_batches import StoredBatch, StoredBatches
from aviary.api.batches.stored_files import StoredFiles
from aviary.api.keys import Keyring
from aviary.api.names import list_aliases
from aviary.config.service import ApiKey, ServiceConfig, owner_of
from aviary.errors import AviaryError, NotFound
from aviary.service.backend import Backend

logger = logging.getLogger(__name__)

POLL_S = 3
# A router's limit for each key and model, and for the batches that only have to be finalized.
MAX_CONCURRENT_BATCHES = 4

_KEY_CHECK_S = 0.5
_SWEEP_S = 600
_REPAIR_S = 6 * 3600

_Keys = Mapping[str, ApiKey | None]  # By owner. A service that asks for no key has one owner, with None.


class _Lane(NamedTuple):
    """A key and a model, whose batches share a limit on how many run at once.

    Batches that only have to be finalized have no lane.
    """

    owner: str
    model: str


class _Running(NamedTuple):
    task: asyncio.Task[None]
    lane: _Lane | None
    key: ApiKey | None


class BatchRunner:
    """Takes queued batches for this router, and runs each as a task."""

    def __init__(
        self, files: StoredFiles, batches: StoredBatches, backend: Backend, service: ServiceConfig
    ) -> None:
        self._files, self._batches, self._backend, self._service = files, batches, backend, service
        self._name = secrets.token_hex(8)
        self._keyring = Keyring(service)
        self._running: dict[str, _Running] = {}  # By batch id.
        self._woken = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._last_error = ""

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """Run queued batches, delete expired files and repair indexes, while the application runs.

        On exit, this router's running batches stop, for another router to resume.
        """
        self._loop = asyncio.get_running_loop()
        loops = [
            self._repeat(self._start_free_batches, POLL_S, self._woken),
            self._repeat(self._stop_unauthorized, _KEY_CHECK_S),
            self._repeat(partial(asyncio.to_thread, self._files.delete_expired), _SWEEP_S),
            self._repeat(self._repair_indexes, _REPAIR_S),
        ]
        tasks = list(map(asyncio.create_task, loops))
        yield
        tasks += [running.task for running in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def wake(self) -> None:
        """Make the runner check the queue without waiting for its next poll. Any thread may call this."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._woken.set)

    async def _repeat(
        self, chore: Callable[[], Awaitable[None]], period_s: float, sooner: asyncio.Event | None = None
    ) -> None:
        """Run `chore` for ever, every `period_s` or as soon as `sooner` is set, and log its errors."""
        sooner = sooner or asyncio.Event()
        while True:
            sooner.clear()
            try:
                await chore()
            except Exception as error:
                self._log_error(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(period_s):  # Python 3.11's wait_for can swallow a cancellation.
                    await sooner.wait()

    def _valid_keys(self) -> _Keys:
        """Return the unexpired API keys, by the owner name under which their batches are stored.

        A service without keys has one owner, whose key is None.
        """
        keys = self._keyring.keys(self._backend.directory)
        if keys is None:
            return {owner_of(None): None}
        return {owner_of(key): key for key in keys.values() if not key.has_expired}

    async def _start_free_batches(self) -> None:
        """Start a task for each queued batch that no other process is running, up to the limits."""
        keys, models = self._valid_keys(), {*self._backend.models(), *list_aliases(self._backend)}
        for batch, lane in await asyncio.to_thread(self._find_free, dict(self._running), keys, models):
            key = keys.get(batch.owner)
            execution = Execution(
                batch, self._name, self._files, self._batches, self._backend, self._service, key
            )
            task = asyncio.create_task(execution.run(may_answer=lane is not None))
            task.add_done_callback(partial(self._on_batch_done, batch.id))
            self._running[batch.id] = _Running(task, lane, key)

    def _find_free(
        self, running: Mapping[str, _Running], keys: _Keys, models: set[str]
    ) -> list[tuple[StoredBatch, _Lane | None]]:
        """Return the queued batches that no process is running and that this one has room to start.

        Each comes with its (owner, model), or with None if it only has to be finalized. A batch is skipped
        while its owner is not in `keys` or its model is not in `models`, since they may come back.
        """
        found, in_lane = [], Counter(each.lane for each in running.values())
        for owner, name in self._batches.queue():
            if name in running or not (batch := self._read_if_free(owner, name)):
                continue
            lane = None if batch.is_over or batch.must_stop else _Lane(owner, batch.shown["model"])
            can_run = lane is None or (owner in keys and lane.model in models)
            if can_run and in_lane[lane] < MAX_CONCURRENT_BATCHES:
                in_lane[lane] += 1
                found.append((batch, lane))
        return found

    def _read_if_free(self, owner: str, name: str) -> StoredBatch | None:
        """Return a queued batch if no router holds its lease and it can be read, or else None."""
        lease = self._batches.lease(owner, name)
        if lease is None or lease.until > time.time():
            return None
        # It may still be being created. If it is damaged, that is logged, and it goes on once restored.
        with suppress(NotFound, DataDamaged):
            return self._batches.read(owner, name)
        return None

    def _on_batch_done(self, name: str, task: asyncio.Task[None]) -> None:
        """Forget a batch's ended task. Log its error, or else check the queue at once."""
        del self._running[name]
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._log_error(error)
        else:
            self._woken.set()

    async def _stop_unauthorized(self) -> None:
        """Cancel the task of each running batch whose API key is gone, expired or changed.

        The batch stays queued, so it resumes if its key is still valid.
        """
        keys = self._valid_keys() if self._running else {}
        for task, lane, key in self._running.values():
            is_authorized = lane is None or (lane.owner in keys and keys[lane.owner] == key)
            if not is_authorized and not task.cancelling():
                task.cancel()

    async def _repair_indexes(self) -> None:
        """Repair the file and batch indexes of every valid key."""
        for owner in self._valid_keys():
            for index in (self._files.index, self._batches.index):
                await asyncio.to_thread(index.repair, owner)

    def _log_error(self, error: Exception) -> None:
        """Log an error, unless it only repeats the last one."""
        if self._last_error != repr(error):
            self._last_error = repr(error)
            is_known = isinstance(error, AviaryError)
            logger.error("Batches are held up: %s", error, exc_info=None if is_known else error)
