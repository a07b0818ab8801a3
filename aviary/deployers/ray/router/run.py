"""Routes one request: chooses the app and the replica for each of its attempts."""

import asyncio

from aviary.api.affinity import affinity_of
from aviary.deployers.ray.router.attempt import Attempt
from aviary.deployers.ray.router.dispatch import Dispatcher
from aviary.deployers.ray.table import Route
from aviary.engine.request import Delta, Request
from aviary.errors import ModelNotFound, Overloaded, SetupError, Unavailable, WeightsGone
from aviary.service.metrics import FAILOVERS
from aviary.workers.messages import Outcome, Query, Retry, Work
from aviary.workers.resuming import ResumingRun


class RoutedRun(ResumingRun):
    _current: Attempt

    def __init__(self, dispatcher: Dispatcher, model: str, work: Request | Query) -> None:
        """Start routing `work` to a replica of `model`. Raise ModelNotFound if it has no route."""
        self._dispatcher, self._model = dispatcher, model
        self._affinity = affinity_of(work) if isinstance(work, Request) else None
        self._sequences = len(work.prompts) * work.choices if isinstance(work, Request) else 1
        self._app = ""
        self._shunned: set[str] = set()  # Replicas that have turned it away.
        self._pinned = work.replica if isinstance(work, Request) else ""
        super().__init__(model, self._route().settings, work)

    def _keep(self, index: int, delta: Delta) -> None:
        """Record the delta of sequence `index` for the reader, and end the attempt once all have finished.

        Since the request has made progress, its retries are no longer tied to one replica.
        """
        super()._keep(index, delta)
        self._pinned = ""
        if self.is_complete:
            self._current.end(None)

    def _fail(self, index: int, delta: Delta) -> None:
        """End the current attempt, and so the run, with a job's error."""
        self._current.end(delta.error)

    def _interrupt(self) -> None:
        """Cancel the request on its replica, to be resumed once its slow reader has caught up."""
        self._current.end(Retry())

    def _note_lost_worker(self) -> None:
        """Count a failover, and avoid that replica in the next attempt.

        A request that is suspected of crashing workers is pinned to it instead.
        """
        self._shunned = {self.replica}
        # A suspect stays on its replica, so that it can kill no other.
        self._pinned = self.replica if self._losses.is_suspect else ""
        self._dispatcher.counters.add(FAILOVERS, self._model)

    async def _run(self) -> object:
        """Route and retry the request until it ends. Return a query's answer, or None for a request.

        Afterwards it no longer counts as in flight on its deployment.
        """
        try:
            return await super()._run()
        finally:
            self._move_to("")

    async def _attempt(self, work: Work) -> Outcome:
        """Run the work once, on the replica that it is tied to or the balancer picks. Return the outcome.

        If no replica is ready, wait for one and return `Retry`. A refusal also becomes `Retry` if another
        replica may accept.
        """
        dispatcher = self._dispatcher
        self._move_to(self._pick_app())
        ready = dispatcher.ready(self._app)
        if not ready:
            outcome = await self._await_replica()
        else:
            # A suspect waits for its replica to recover. A returning stream only prefers its own.
            if self._pinned in ready or (self._weights and dispatcher.knows(self._app, self._pinned)):
                self.replica = self._pinned
            else:
                choices = ready - self._shunned or ready
                self.replica = dispatcher.balancer.choose(choices, dispatcher.loads, self._affinity)
            self._current = Attempt(dispatcher, self._app, self.replica, self)
            outcome = await self._current.run(work, self._sequences)
            # While the coordinator is away, the table may list as ready a replica that is not.
            if isinstance(outcome, Retry) and not (self._current.is_accepted or self._losses.is_suspect):
                self._shunned.add(self.replica)
                self._pinned = ""
        if isinstance(outcome, Overloaded | SetupError | WeightsGone):
            self._shunned.add(self.replica)
            self._pinned = ""
            if ready - self._shunned:
                return Retry()
            if self._weights and isinstance(outcome, SetupError):  # A replacement may yet come.
                await asyncio.wait([dispatcher.changed], timeout=1)
                return Retry()
        return outcome

    async def _await_replica(self) -> Outcome:
        """Ask for a replica to start, and queue in the router until one is ready or the route changes.

        Return `Retry`, or the SetupError if it cannot start. Raise Overloaded if the queue is full.
        """
        dispatcher, app, work = self._dispatcher, self._app, self._work
        tenant, background = (work.tenant, work.background) if isinstance(work, Request) else ("", False)
        bounds = None if self._weights else self._settings  # No replica is there to bound the queue.
        with dispatcher.waiting[self._model, background].hold(tenant, int(not self._weights), bounds):
            waking = asyncio.create_task(dispatcher.wake(app)) if app else asyncio.Future[None]()
            try:
                while not (waking.done() or dispatcher.ready(app)) and self._pick_app() == app:
                    await asyncio.wait([waking, dispatcher.changed], return_when=asyncio.FIRST_COMPLETED)
                return (waking.done() and waking.result()) or Retry()
            finally:
                waking.cancel()

    def _pick_app(self) -> str:
        """Return the deployment for the request's next attempt, or "" while its model has none.

        A request that was accepted stays on its deployment while that exists. Any other raises if the service
        is closing, or the model has been removed or has become remote.
        """
        table = self._dispatcher.table
        if self._weights and self._app in table.apps:
            return self._app
        if table.closing:
            raise Unavailable("The service is shutting down.")
        if (route := self._route()).card.config.is_remote:
            raise WeightsGone(f"{self._model} is now a remote model. Send the request again.")
        return route.app or ""

    def _route(self) -> Route:
        """Return the model's route, or raise ModelNotFound if it has been removed."""
        if not (route := self._dispatcher.table.routes.get(self._model)):
            raise ModelNotFound(f"The model {self._model!r} has been removed.", param="model")
        return route

    def _move_to(self, app: str) -> None:
        """Count this request as in flight on the deployment `app`, or with "" on none. Drains wait for it."""
        requests = self._dispatcher.requests
        if app:
            requests[app] += 1
        if self._app:
            requests[self._app] -= 1
            if not requests[self._app]:
                del requests[self._app]
        self._app = app
