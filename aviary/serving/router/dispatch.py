"""What the requests in one router share: the table, the Serve handles, and the inbox for their tokens."""

import asyncio
from collections import Counter, defaultdict
from typing import Any, Protocol

import ray
from ray import serve

from aviary.api.observability.metrics import Tally
from aviary.cluster import ray_private
from aviary.engine.request import Delta
from aviary.serving.router.balancing import Balancer
from aviary.serving.table import RoutingTable
from aviary.workers.admission import Admission
from aviary.workers.channel import Channel, listen
from aviary.workers.messages import Accepted, Cancel, Outputs, Ticket

MODEL_DEPLOYMENT = "model"


class Recipient(Protocol):
    def accept(self, accepted: Accepted, channel: Channel) -> None: ...

    def receive(self, index: int, delta: Delta) -> None: ...

    def disconnect(self, channel: Channel) -> None: ...

    def review(self) -> None:
        """The table has changed."""


class Dispatcher:
    def __init__(self) -> None:
        self.table = RoutingTable()
        self.changed = asyncio.Event()
        self.recipients: dict[str, Recipient] = {}  # By ticket.
        self.requests: Counter[str] = Counter()  # By app.
        self.loads: Counter[str] = Counter()  # Sequences, by replica.
        # For a worker, by model and by whether it is background work.
        self.waiting: defaultdict[tuple[str, bool], Admission] = defaultdict(Admission)
        self.tally, self.balancer = Tally(), Balancer()
        self._handles: dict[str, Any] = {}

    async def open(self) -> None:
        self._server, self.inbox = await listen(ray.util.get_node_ip_address(), self._attend)

    def update(self, table: RoutingTable) -> None:
        self.table = table
        for app in self._handles.keys() - table.ready.keys():
            self._retiring = asyncio.ensure_future(self._handles.pop(app).shutdown_async())
        for recipient in self.recipients.values():
            recipient.review()
        self.changed.set()
        self.changed = asyncio.Event()

    def call(self, app: str, ticket: Ticket) -> Any:
        """Call from a task of the ticket's own."""
        ray_private.begin_own_request(ticket.id)
        if app not in self._handles:
            self._handles[app] = ray_private.by_actor_call(serve.get_deployment_handle(MODEL_DEPLOYMENT, app))
        return self._handles[app].remote(ticket)

    async def _attend(self, channel: Channel) -> None:
        message: Accepted | Outputs
        async for message in channel:
            if isinstance(message, Outputs):
                for (ticket, index), delta in message.deltas:
                    if recipient := self.recipients.get(ticket):
                        recipient.receive(index, delta)
            elif recipient := self.recipients.get(message.ticket):
                recipient.accept(message, channel)
            else:
                channel.send(Cancel(message.ticket))  # The client left while the ticket was on its way.
        for recipient in self.recipients.values():
            recipient.disconnect(channel)
