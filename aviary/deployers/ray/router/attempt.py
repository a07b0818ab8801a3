"""One try at running a request on one replica."""

import asyncio
import secrets

from aviary.deployers.ray.router.dispatch import Dispatcher
from aviary.engine.request import Delta, Prepared
from aviary.errors import InvalidRequest
from aviary.workers.client import Receiver
from aviary.workers.messages import Cancel, Outcome, Retry, Work


class Attempt:
    """One attempt at a request on one replica.

    It ends with its last delta, the replica's outcome, a lost connection, or a table that drops the replica.
    """

    def __init__(self, dispatcher: Dispatcher, app: str, replica: str, receiver: Receiver) -> None:
        """Prepare an attempt on `replica` of the deployment `app`. Its outputs go to `receiver`."""
        self._dispatcher, self._app, self._replica, self._receiver = dispatcher, app, replica, receiver
        self.is_accepted = False
        self._outcome: asyncio.Future[Outcome] = asyncio.Future()

    async def run(self, work: Work, sequences: int) -> Outcome:
        """Send a request or a query to the replica, and wait for the outcome: None after its last delta.

        Otherwise that is a query's answer, an error, or `Retry`, as when the replica cannot be reached, and
        the work is cancelled there. `sequences` is added to the replica's load meanwhile.
        """
        loads, ticket = self._dispatcher.loads, secrets.token_hex(8)
        link, channel = self._dispatcher.link(self._app, self._replica), None
        loads[self._replica] += sequences
        try:
            if not (channel := await link.channel()):
                return Retry()
            link.recipients[ticket] = self
            try:
                channel.send((ticket, work))
            except TypeError as error:  # A Serve handle can pass any object.
                return InvalidRequest(f"{error} Use text, numbers, lists and mappings.")
            return await self._outcome
        finally:
            link.recipients.pop(ticket, None)
            loads[self._replica] -= sequences
            if not loads[self._replica]:
                del loads[self._replica]
            outcome = self._outcome
            has_ended_normally = outcome.done() and not outcome.cancelled() and outcome.result() is None
            if channel and not has_ended_normally:
                channel.send(Cancel(ticket))

    def end(self, outcome: Outcome) -> None:
        """Make `run` return `outcome`, unless the attempt has ended already."""
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        """Note that the replica has accepted the request, and pass its weights' id and tokenization on."""
        if not self._outcome.done():
            self.is_accepted = True
            self._receiver.accept(weights, prepared)

    def receive(self, index: int, delta: Delta) -> None:
        """Pass a delta to the receiver, unless the attempt has ended."""
        if not self._outcome.done():
            self._receiver.receive(index, delta)

    def disconnect(self) -> None:
        """End the attempt with a retry, since the connection to its replica was lost."""
        self.end(Retry(lost_worker=True) if self.is_accepted else Retry(dead_replica=self._replica))

    def review(self) -> None:
        """Recheck the attempt after a change of the routing table, and end it with `Retry` if it is stale.

        It is stale if its app is gone, or if its replica is no longer ready and has not accepted it.
        """
        replicas = self._dispatcher.table.apps.get(self._app)
        if not replicas or not (self.is_accepted or self._replica in replicas.ready):
            self.end(Retry())
