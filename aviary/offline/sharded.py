"""A worker group's engine. It runs by itself, and a step collects what it has made since the last."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from aviary.cluster.version import ModelVersion
from aviary.engine.request import Delta, Job, Prepared, Request
from aviary.errors import SetupError, Unavailable
from aviary.workers.group import WorkerGroup
from aviary.workers.messages import Cancel, JobKey, Outputs, Submit
from aviary.workers.supervisor import Supervisor

_LONGEST_STEP_S = 0.5

Value = TypeVar("Value")


class ShardedStepper:
    """The process must have joined its cluster."""

    def __init__(self, release: ModelVersion) -> None:
        self._news: SimpleQueue[tuple[JobKey, Delta]] = SimpleQueue()
        self._unfinished: set[JobKey] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._run(self._start(release))

    def prepare(self, request: Request) -> Prepared:
        limits = self._run(self._group()).workers[0].limits
        return self._supervisor.intake.prepare(request, limits)

    def submit(self, ticket: str, jobs: tuple[Job, ...]) -> None:
        self._run(self._submit(ticket, jobs))

    def cancel(self, ticket: str, jobs: int) -> None:
        self._loop.call_soon_threadsafe(self._cancel, ticket, jobs)

    def step(self) -> list[tuple[JobKey, Delta]]:
        with suppress(Empty):
            first = self._news.get(timeout=_LONGEST_STEP_S)
            return [first, *(self._news.get() for _ in range(self._news.qsize()))]
        return []

    def close(self) -> None:
        self._run(self._stop())

    def _run(self, work: Coroutine[Any, Any, Value]) -> Value:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, release: ModelVersion) -> None:
        self._supervisor = Supervisor(release, self._deliver, self._fail_lost_jobs)
        self._supervising = asyncio.create_task(self._supervisor.run())
        await self._group()

    async def _stop(self) -> None:
        self._supervising.cancel()
        self._supervisor.stop()

    async def _group(self) -> WorkerGroup:
        await self._supervisor.settle()
        if self._supervisor.state != "ready" or not self._supervisor.group:
            raise SetupError(f"The model cannot start: {self._supervisor.detail}")
        return self._supervisor.group

    async def _submit(self, ticket: str, jobs: tuple[Job, ...]) -> None:
        (await self._group()).send(Submit(ticket, dict(enumerate(jobs))))
        self._unfinished.update((ticket, index) for index in range(len(jobs)))

    def _cancel(self, ticket: str, jobs: int) -> None:
        self._unfinished.difference_update((ticket, index) for index in range(jobs))
        if self._supervisor.state == "ready" and self._supervisor.group:
            self._supervisor.group.send(Cancel(ticket))

    def _deliver(self, news: Outputs) -> None:
        for key, delta in news.deltas:
            self._news.put((key, delta))
            if delta.is_last:
                self._unfinished.discard(key)

    def _fail_lost_jobs(self) -> None:
        if self._supervisor.state != "ready":
            error = Unavailable(f"{self._supervisor.detail} The workers are being replaced.")
            self._deliver(Outputs([(key, Delta(error=error)) for key in self._unfinished]))
