"""One request's life in a router. It keeps the tokens so far, so the request outlives any worker."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from aviary.api.observability.metrics import FAILOVERS
from aviary.engine.request import Delta, Prepared, Request
from aviary.errors import AviaryError, ModelNotFound, Overloaded, SetupError, Unavailable, WeightsGone
from aviary.serving.router.attempt import Attempt
from aviary.serving.router.balancing import choose_replica, prefix_key
from aviary.serving.router.dispatch import Dispatcher
from aviary.serving.table import Route
from aviary.workers.messages import (
    GIVE_UP_AFTER,
    SUSPECT_AFTER,
    Accepted,
    Answered,
    Outcome,
    Query,
    Resume,
    Retry,
)

MOST_LOSSES = 10


class RoutedRun:
    prepared: Prepared

    def __init__(self, dispatcher: Dispatcher, model: str, work: Request | Query) -> None:
        self._dispatcher, self._model, self._work = dispatcher, model, work
        self._settings = self._route().settings
        self._prefix = prefix_key(work) if isinstance(work, Request) else None
        self._sequences = len(work.prompts) * work.choices if isinstance(work, Request) else 1
        self._app = self._weights = ""
        self._generated: dict[int, list[int]] = {}  # For each unfinished job.
        self._unread: dict[int, Delta] = {}
        self._news = asyncio.Event()
        self._losses = self._strikes = 0
        self._shunned: set[str | None] = set()  # Replicas that have turned it away.
        self._pinned: str | None = None
        self._dead_replicas: set[str] = set()
        self._attempt: Attempt | None = None
        self._waiting = ExitStack()
        self._task = asyncio.create_task(self._fly())
        self._task.add_done_callback(self._landed)

    async def accepted(self) -> None:
        await self._news.wait()
        if not self._weights:
            self._task.result()

    async def answer(self) -> Any:
        return await self._task

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        while self._unread or not self._task.done():
            await self._news.wait()
            self._news.clear()
            unread, self._unread = self._unread, {}
            for news in unread.items():
                yield news
        self._task.result()

    def close(self) -> None:
        self._task.cancel()

    def _landed(self, task: asyncio.Task[object]) -> None:
        self._news.set()
        if not task.cancelled():
            task.exception()  # Nobody may be left to read it.

    async def _fly(self) -> object:
        patience = self._settings.worker_wait_timeout_s
        try:
            async with asyncio.timeout(patience) as self._deadline:
                while isinstance(outcome := await self._try(), Retry):
                    self._count_loss(outcome)
                    if self._deadline.when() is None:
                        self._deadline.reschedule(asyncio.get_running_loop().time() + patience)
        except TimeoutError:
            raise Unavailable(f"No worker of {self._model} was ready within {patience:g} s.") from None
        finally:
            self._move_to("")
            self._waiting.close()
        if isinstance(outcome, AviaryError):
            raise outcome
        return outcome.value if isinstance(outcome, Answered) else None

    async def _try(self) -> Outcome:
        dispatcher = self._dispatcher
        self._move_to(self._pick_app())
        ready = dispatcher.table.ready.get(self._app, frozenset())
        with self._waiting:
            if not ready and not self._weights:  # No replica is there to bound the queue.
                tenant, background = "", False
                if isinstance(self._work, Request):
                    tenant, background = self._work.tenant, self._work.background
                admission = dispatcher.waiting[self._model, background]
                self._waiting.enter_context(admission.hold(tenant, 1, self._settings))
            if not self._app:
                await dispatcher.changed.wait()
                return Retry()
            replica = self._pinned
            if ready and not replica:
                replica = choose_replica(ready - self._shunned or ready, dispatcher.loads, self._prefix)
            self._attempt = Attempt(dispatcher, self._model, self._app, replica, self._accept, self._receive)
            outcome = await self._attempt.run(self._remaining_work(), self._sequences)
        if isinstance(outcome, Overloaded | SetupError | WeightsGone):
            self._shunned.add(replica)
            self._pinned = None
            if ready - self._shunned:
                return Retry()
            if self._weights and isinstance(outcome, SetupError):  # A replacement may yet come.
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await dispatcher.changed.wait()
                return Retry()
        return outcome

    def _pick_app(self) -> str:
        """A request that has begun stays with its app while that exists. "" means wait."""
        table = self._dispatcher.table
        if self._weights and self._app in table.ready:
            return self._app
        if table.closing:
            raise Unavailable("The service is shutting down.")
        return self._route().app or ""

    def _route(self) -> Route:
        if not (route := self._dispatcher.table.routes.get(self._model)):
            raise ModelNotFound(f"The model {self._model!r} has been removed.", param="model")
        return route

    def _move_to(self, app: str) -> None:
        requests = self._dispatcher.requests
        requests.update(filter(None, [app]))
        requests -= Counter([self._app])
        self._app = app

    def _remaining_work(self) -> Request | Query | Resume:
        if not self._weights:
            return self._work
        jobs = {
            index: replace(self.prepared.jobs[index], generated=tuple(tokens))
            for index, tokens in self._generated.items()
        }
        return Resume(jobs, self._weights, suspect=self._strikes >= SUSPECT_AFTER)

    def _count_loss(self, retry: Retry) -> None:
        if retry.dead_replica:
            self._dead_replicas.add(retry.dead_replica)
        if retry.lost_worker and self._attempt:
            self._losses += 1
            self._strikes = max(self._strikes + 1, SUSPECT_AFTER if retry.crashed else 0)
            self._shunned = {self._attempt.replica}
            # A suspect stays on its replica, so that it can kill no other.
            self._pinned = self._attempt.replica if self._strikes >= SUSPECT_AFTER else None
        if max(self._strikes, len(self._dead_replicas)) >= GIVE_UP_AFTER or self._losses >= MOST_LOSSES:
            raise AviaryError("Workers kept failing while they ran this request, so it is not tried again.")
        self._dispatcher.tally.add(FAILOVERS, self._model, retry.lost_worker)

    def _accept(self, accepted: Accepted) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(None)
        self._waiting.close()
        if accepted.prepared:
            self.prepared, self._weights = accepted.prepared, accepted.weights
            self._generated = {index: [] for index in range(len(self.prepared.jobs))}
            self._news.set()

    def _receive(self, index: int, delta: Delta) -> None:
        assert self._attempt
        if delta.error:
            return self._attempt.end(delta.error)
        self._strikes, self._pinned = 0, None
        self._generated[index] += delta.tokens
        if index in self._unread:
            self._unread[index].extend(delta)
        else:
            self._unread[index] = delta
        self._news.set()
        if delta.finish:
            del self._generated[index]
        if not self._generated:
            self._attempt.end(None)
        return None
