"""One deployment of an embedded service: an engine client, and its unfinished runs."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

from aviary.engine.request import Request
from aviary.errors import AviaryError
from aviary.service.metrics import Counters
from aviary.service.models.status import count_changes
from aviary.workers.client import EngineClient
from aviary.workers.messages import Query
from aviary.workers.reports import ReplicaReport
from aviary.workers.resuming import ClientRun
from aviary.workers.worker import Site

_LAST_EVENTS_S = 2


class LocalReplica:
    def __init__(self, client: EngineClient) -> None:
        self.client, self.id = client, secrets.token_hex(4)
        self.runs: set[ClientRun] = set()
        self._counted = self.report()

    def report(self) -> ReplicaReport:
        """Return the replica's current state, workers and load."""
        return self.client.report(self.id, Site().node)

    def count(self, counters: Counters) -> None:
        """Add the replica's restarts, preemptions and draft tokens since the last call to `counters`."""
        before, self._counted = self._counted, self.report()
        count_changes(counters, self.client.version.config.model_id, before, self._counted)

    def begin(self, work: Request | Query, on_lost_worker: Callable[[], None]) -> ClientRun:
        """Submit a request or a query to this replica, and return the handle to its output.

        `on_lost_worker` is called whenever a worker dies while running it.
        """
        self.runs.add(run := ClientRun(self.client, work, on_lost_worker))
        run.task.add_done_callback(lambda _: self.runs.discard(run))
        return run

    async def await_runs(self, timeout_s: float) -> None:
        """Wait until no request is running, or until the timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.runs:
                    await asyncio.wait([run.task for run in self.runs])

    async def fail_runs(self, error: AviaryError) -> None:
        """Fail every unfinished request with `error`, and wait up to 2 s for them to end."""
        for run in self.runs:
            run.fail(error)
        await self.await_runs(_LAST_EVENTS_S)
