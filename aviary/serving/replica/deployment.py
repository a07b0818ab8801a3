"""One replica of a model's Serve deployment: an engine client, with a line to each router."""

import asyncio
import logging

import ray
from ray import serve

from aviary.cluster import ray_private
from aviary.cluster.environment import adopt_credentials, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.engine.request import Delta, Prepared
from aviary.serving.replica.outbox import Outbox
from aviary.serving.uplink import Uplink
from aviary.workers.channel import Address, connect
from aviary.workers.client import EngineClient
from aviary.workers.launchers.actors import ActorLauncher
from aviary.workers.messages import Accepted, Cancel, Outcome, Retry, Ticket
from aviary.workers.reports import ReplicaReport


class _ToRouter:
    def __init__(self, outbox: Outbox, ticket: str, replica: str) -> None:
        self._outbox, self._ticket, self._replica = outbox, ticket, replica
        self._started: set[int] = set()

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        self._outbox.channel.send(Accepted(self._ticket, self._replica, weights, prepared))

    def receive(self, index: int, delta: Delta) -> None:
        self._outbox.add((self._ticket, index), delta, first=index not in self._started)
        self._started.add(index)


class ModelReplica:
    async def __init__(self, version: ModelVersion) -> None:  # type: ignore[misc]
        """Never raises: Serve would retry and give up, where a failed replica can tell callers the cause."""
        prepare_process()
        adopt_credentials(version.credentials)
        ray_private.keep_replica_on_node_address()
        logging.getLogger("aviary").handlers = logging.getLogger("ray.serve").handlers
        self._context = serve.get_replica_context()
        self._id = self._context.replica_id.unique_id
        runtime = ray.get_runtime_context()
        self._actor_name, self._node = str(runtime.get_actor_name()), runtime.get_node_id()
        self._outboxes: dict[Address, Outbox] = {}
        self._listeners: set[asyncio.Task[None]] = set()
        self._connecting = asyncio.Lock()
        self._uplink = Uplink(self._describe, lambda room: self._client.supervisor.obey(room))
        self._client: EngineClient = EngineClient(
            version, ActorLauncher, on_change=self._uplink.report, on_step=self._end_step
        )
        await self._client.supervisor.settle()

    def __del__(self) -> None:
        self._client.stop()

    async def __call__(self, ticket: Ticket) -> Outcome:
        """Errors are returned: Serve would log a raised one, and it may quote the request."""
        try:
            outbox = await self._outbox(ticket.inbox)
        except OSError:
            return Retry()
        outbox.tickets.add(ticket.id)
        try:
            return await self._client.submit(ticket.id, ticket.work, _ToRouter(outbox, ticket.id, self._id))
        finally:
            outbox.tickets.remove(ticket.id)

    def _end_step(self) -> None:
        for outbox in self._outboxes.values():
            outbox.end_step()

    async def _outbox(self, address: Address) -> Outbox:
        if address not in self._outboxes:
            async with self._connecting:
                if address not in self._outboxes:
                    self._outboxes[address] = Outbox(await connect(address))
                    listener = asyncio.create_task(self._listen(address))
                    self._listeners.add(listener)
                    listener.add_done_callback(self._listeners.discard)
        return self._outboxes[address]

    async def _listen(self, address: Address) -> None:
        outbox = self._outboxes[address]
        message: Cancel
        async for message in outbox.channel:
            self._client.abort(message.ticket)
        del self._outboxes[address]
        for ticket in outbox.tickets:
            self._client.abort(ticket)

    def _describe(self) -> ReplicaReport:
        return self._client.report(self._id, self._node)._replace(
            app=self._context.app_name, actor_name=self._actor_name
        )
