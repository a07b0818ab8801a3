"""One try at running a request on one replica."""

import asyncio
import secrets

from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from aviary.engine.request import Delta
from aviary.errors import AviaryError
from aviary.serving.router.dispatch import Dispatcher
from aviary.workers.channel import Channel
from aviary.workers.client import Receiver
from aviary.workers.messages import Accepted, Cancel, Outcome, Retry, Ticket, Work


class Attempt:
    """It ends at the first of: its last delta, its call's result, its channel's end, or a new table."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: str,
        app: str,
        replica: str | None,
        receiver: Receiver,
    ) -> None:
        self.replica = replica
        self._dispatcher, self._model, self._app = dispatcher, model, app
        self._receiver = receiver
        self._was_current = self._is_current()
        self._channel: Channel | None = None
        self._outcome: asyncio.Future[Outcome] = asyncio.Future()

    async def run(self, work: Work, sequences: int) -> Outcome:
        dispatcher, chosen = self._dispatcher, self.replica or ""
        ticket = Ticket(secrets.token_hex(12), dispatcher.inbox, self.replica, work)
        dispatcher.recipients[ticket.id] = self
        dispatcher.loads[chosen] += sequences
        calling = asyncio.create_task(self._call(ticket))
        try:
            return await self._outcome
        finally:
            del dispatcher.recipients[ticket.id]
            dispatcher.loads[chosen] -= sequences
            if not dispatcher.loads[chosen]:
                del dispatcher.loads[chosen]
            if not self._channel:
                calling.cancel()
            elif self._outcome.cancelled() or self._outcome.result() is not None:
                self._channel.send(Cancel(ticket.id))  # The call then returns by itself.

    def end(self, outcome: Outcome) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def accept(self, accepted: Accepted, channel: Channel) -> None:
        if self._outcome.done():
            channel.send(Cancel(accepted.ticket))
        else:
            self._channel, self.replica = channel, accepted.replica
            self._receiver.accept(accepted.weights, accepted.prepared)

    def receive(self, index: int, delta: Delta) -> None:
        if not self._outcome.done():
            self._receiver.receive(index, delta)

    def disconnect(self, channel: Channel) -> None:
        if channel is self._channel:
            self.end(Retry(lost_worker=True))

    def review(self) -> None:
        ready = self._dispatcher.table.ready.get(self._app)
        if ready is None:
            self.end(Retry())
        elif not self._channel:
            misdirected = self.replica is not None and self.replica not in ready
            if misdirected or (self._was_current and not self._is_current()):
                self.end(Retry())

    def _is_current(self) -> bool:
        table = self._dispatcher.table
        return (
            not table.closing and self._model in table.routes and table.routes[self._model].app == self._app
        )

    async def _call(self, ticket: Ticket) -> None:
        response = None
        try:
            response = self._dispatcher.call(self._app, ticket)
            outcome: Outcome = await response
        except asyncio.CancelledError:
            if response is not None:
                response.cancel()
            self.end(Retry())
            raise
        except RayTaskError:
            outcome = AviaryError("The model failed on this request. Its replica's log has the cause.")
        except (RayError, RayServeException, KeyError) as error:
            await asyncio.sleep(0.1)  # Serve may take a moment to stop offering a replica that has gone.
            dead = error.actor_id if isinstance(error, ActorDiedError) else None
            outcome = Retry(lost_worker=True) if self._channel else Retry(dead_replica=dead)
        if outcome is not None:  # Otherwise the last deltas are on their way.
            self.end(outcome)
