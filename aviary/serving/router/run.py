"""One request's life in a router: which app and which replica each of its attempts goes to."""

import asyncio
from collections import Counter
from contextlib import ExitStack, suppress

from aviary.api.observability.metrics import FAILOVERS
from aviary.engine.request import Delta, Prepared, Request
from aviary.errors import ModelNotFound, Overloaded, SetupError, Unavailable, WeightsGone
from aviary.serving.router.attempt import Attempt
from aviary.serving.router.balancing import affinity_of
from aviary.serving.router.dispatch import Dispatcher
from aviary.serving.table import Route
from aviary.workers.messages import Outcome, Query, Retry, Work
from aviary.workers.resuming import ResumingRun


class RoutedRun(ResumingRun):
    _current: Attempt

    def __init__(self, dispatcher: Dispatcher, model: str, work: Request | Query) -> None:
        self._dispatcher, self._model = dispatcher, model
        self._affinity = affinity_of(work) if isinstance(work, Request) else None
        self._sequences = len(work.prompts) * work.choices if isinstance(work, Request) else 1
        self._app = ""
        self._shunned: set[str | None] = set()  # Replicas that have turned it away.
        self._pinned: str | None = None
        self._waiting = ExitStack()
        super().__init__(model, self._route().settings, work)

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        self._waiting.close()
        super().accept(weights, prepared)

    def _keep(self, index: int, delta: Delta) -> None:
        super()._keep(index, delta)
        self._pinned = None
        if self.is_complete:
            self._current.end(None)

    def _fail(self, index: int, delta: Delta) -> None:
        self._current.end(delta.error)

    def _note_lost_worker(self) -> None:
        self._shunned = {self._current.replica}
        # A suspect stays on its replica, so that it can kill no other.
        self._pinned = self._current.replica if self._losses.is_suspect else None
        self._dispatcher.tally.add(FAILOVERS, self._model)

    async def _run(self) -> object:
        try:
            return await super()._run()
        finally:
            self._move_to("")

    async def _attempt(self, work: Work) -> Outcome:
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
                replica = dispatcher.balancer.choose(
                    ready - self._shunned or ready, dispatcher.loads, self._affinity
                )
            self._current = Attempt(dispatcher, self._model, self._app, replica, self)
            outcome = await self._current.run(work, self._sequences)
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
