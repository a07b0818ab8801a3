"""Hosts an engine client, with a connection from each router and one to the coordinator."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import ray

from aviary.deployers.ray.replica.autoscaling import Occupancy
from aviary.deployers.ray.replica.outbox import Outbox
from aviary.deployers.ray.uplink import Uplink
from aviary.engine.request import Delta, Prepared
from aviary.errors import AviaryError, SetupError
from aviary.workers.channel import Channel, listen
from aviary.workers.client import EngineClient
from aviary.workers.messages import Accepted, Cancel, Work, fold
from aviary.workers.reports import ReplicaReport

logger = logging.getLogger(__name__)


class _ToRouter:
    """Forwards one request's acceptance and deltas to its router."""

    def __init__(self, outbox: Outbox, ticket: str) -> None:
        self._outbox, self._ticket = outbox, ticket
        self._started: set[int] = set()

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        """Tell the router that the engine has accepted its request, on the weights whose id is `weights`.

        The message carries `prepared`, the tokenized request, which is None for a resumed one.
        """
        # The router has a recording already, and it may be large.
        sent = (
            replace(job, recording=None) if job.recording else job
            for job in (prepared.jobs if prepared else ())
        )
        jobs = fold(dict(enumerate(sent)))
        self._outbox.channel.send(
            Accepted(self._ticket, weights, prepared and replace(prepared, jobs=()), jobs)
        )

    def receive(self, index: int, delta: Delta) -> None:
        """Buffer a job's delta in the router's outbox."""
        self._outbox.add((self._ticket, index), delta, first=index not in self._started)
        self._started.add(index)


class ReplicaHost:
    """Serves one engine client to routers over sockets, and reports its state to the coordinator."""

    client: EngineClient

    def __init__(self, name: str, app: str, node: str) -> None:
        """Store the replica's `name`, deployment `app` and `node`. Nothing is started until `open`."""
        self._id, self._app, self._node = name, app, node
        self._actor_name = str(ray.get_runtime_context().get_actor_name())
        self._outboxes: set[Outbox] = set()
        self.occupancy, self._is_draining = Occupancy(), False

    async def open(self, new_client: Callable[..., EngineClient]) -> None:
        """Listen for routers, connect to the coordinator, and create the engine client with `new_client`."""
        self._server, self._address = await listen(ray.util.get_node_ip_address(), self._serve_router)
        self._uplink = Uplink(self._describe, lambda room: self.client.park_or_wake(room))
        self.client = new_client(on_change=self._uplink.report, on_step=self._end_step)

    async def wake(self) -> SetupError | None:
        """Wake the workers, and wait up to a second for them. Return the error if they cannot start.

        None does not mean that they are ready.
        """
        try:
            await self.client.hold()
        except SetupError as error:
            return error  # Ray would log a raised one.
        return None

    async def drain(self) -> None:
        """Tell the coordinator that this replica is leaving, let its requests finish, and stop it."""
        self._is_draining = True
        self._uplink.report()
        while attempts := [task for outbox in self._outboxes for task in outbox.attempts.values()]:
            await asyncio.wait(attempts)
        self.client.stop()

    def close(self) -> None:
        """Stop the workers, and close all connections without draining."""
        self.client.stop()
        self._server.close()
        self._uplink.close()
        for outbox in self._outboxes:
            outbox.channel.close()

    async def _serve_router(self, channel: Channel) -> None:
        """Read one router's requests and cancellations. When it hangs up, cancel them all."""
        self._outboxes.add(outbox := Outbox(channel))
        message: tuple[str, Work] | Cancel
        try:
            async for message in channel:
                if not isinstance(message, Cancel):
                    task = outbox.attempts[message[0]] = asyncio.create_task(self._attempt(outbox, *message))
                    task.add_done_callback(partial(self._forget, outbox, message[0]))
                    self.occupancy.add(1)
                elif message.ticket in outbox.attempts:
                    outbox.attempts[message.ticket].cancel()
        finally:
            self._outboxes.remove(outbox)
            for task in outbox.attempts.values():
                task.cancel()

    async def _attempt(self, outbox: Outbox, ticket: str, work: Work | AviaryError) -> None:
        """Submit a router's request to the engine client under the id `ticket`, and stream its deltas back.

        An error, a `Retry` or a query's answer is sent too. `work` is an error if it could not be decoded.
        """
        try:
            receiver = _ToRouter(outbox, ticket)
            outcome = (
                work if isinstance(work, AviaryError) else await self.client.submit(ticket, work, receiver)
            )
        except Exception:
            logger.exception("A request failed unexpectedly.")
            outcome = AviaryError("The model failed on this request. Its replica's log has the cause.")
        if outcome is not None:  # Otherwise its last deltas have said all.
            outbox.channel.send((ticket, outcome))

    def _forget(self, outbox: Outbox, ticket: str, _: object) -> None:
        """Drop a finished attempt from its outbox and the load count. This is a task's done callback."""
        del outbox.attempts[ticket]
        self.occupancy.add(-1)

    def _end_step(self) -> None:
        """Send each router an engine step's deltas, now or after a short wait to merge in later ones."""
        for outbox in self._outboxes:
            outbox.end_step()

    def _describe(self) -> ReplicaReport:
        """Return this replica's report for the coordinator."""
        return self.client.report(self._id, self._node)._replace(
            app=self._app,
            actor_name=self._actor_name,
            address=self._address,
            is_draining=self._is_draining,
        )
