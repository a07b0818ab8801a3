"""The state that a router's requests share: the routing table, and the replica connections."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from aviary.cluster import ray_private
from aviary.deployers.ray.router.balancing import Balancer
from aviary.deployers.ray.router.coordinator_client import CoordinatorAway, CoordinatorClient
from aviary.deployers.ray.router.link import Link
from aviary.deployers.ray.table import POOLED_APP_PREFIX, RoutingTable, TableChange
from aviary.errors import SetupError
from aviary.service.backend import ModelCard
from aviary.service.metrics import Counters
from aviary.service.models.card import ModelCards
from aviary.workers.admission import Admission

MODEL_DEPLOYMENT = "model"
_SETTLE_S = 0.1  # For Serve or the table to catch up with a replica's arrival or death.


class Dispatcher:
    def __init__(self, coordinator: CoordinatorClient) -> None:
        self.table, self.coordinator = RoutingTable(), coordinator
        self.cards: Mapping[str, ModelCard] = {}  # This includes LoRA adapters.
        self.changed: asyncio.Future[None] = asyncio.Future()
        self.requests: Counter[str] = Counter()  # Unfinished requests, by app.
        self.loads: Counter[str] = Counter()  # Sequences, by replica.
        # Requests that wait for a worker, by model and by whether they are background work.
        self.waiting: defaultdict[tuple[str, bool], Admission] = defaultdict(Admission)
        self.counters, self.balancer = Counters(), Balancer()
        self._links: dict[tuple[str, str], Link] = {}  # By app and replica.
        self._handles: dict[str, asyncio.Task[Any]] = {}  # Serve handles, by app.

    def update(self, change: TableChange) -> None:
        """Apply a routing table diff, retry the requests it strands, and disconnect unlisted replicas."""
        table = self.table
        table.apply(change)
        if change.routes or change.is_whole:
            self.cards = ModelCards(route.card for route in table.routes.values())
        for app in self._handles.keys() - table.apps.keys():
            self._retiring = asyncio.create_task(_shut_down(self._handles.pop(app)))
        for (app, replica), link in list(self._links.items()):
            for recipient in link.recipients.values() if change.is_whole or app in change.apps else ():
                recipient.review()
            if not self._is_listed(app, replica):  # A frozen node would never close it.
                self._links.pop((app, replica)).close()
        self._note_change()

    def knows(self, app: str, replica: str) -> bool:
        """Return whether the table lists a replica, and its connection is not down."""
        link = self._links.get((app, replica))
        return self._is_listed(app, replica) and not (link and link.is_down)

    def ready(self, app: str) -> set[str]:
        """Return the ids of an app's replicas that can take new requests."""
        listed = self.table.apps[app].ready if app in self.table.apps else ()
        return {replica for replica in listed if self.knows(app, replica)}

    def link(self, app: str, replica: str) -> Link:
        """Return the connection to a listed replica, opening it at the first use. It reconnects by itself."""
        if (app, replica) not in self._links:
            self._links[app, replica] = Link(self.table.apps[app].addresses[replica], self._note_change)
        return self._links[app, replica]

    async def wake(self, app: str) -> SetupError | None:
        """Ask the on-demand pool or Serve to start a replica of the deployment `app`. Return any failure.

        None does not mean that one is ready. Call it in its own task, since it sets the task's Serve request
        id.
        """
        error = None
        with suppress(CoordinatorAway, RayError, RayServeException, KeyError):
            if app.startswith(POOLED_APP_PREFIX):
                error = await self.coordinator.ask(lambda coordinator: coordinator.wake.remote(app))
            elif self.coordinator.is_connected:  # Otherwise no new replica would be heard of.
                error = await self._call_through_serve(app)
        if isinstance(error, SetupError):
            return error
        await asyncio.sleep(_SETTLE_S)
        return None

    async def _call_through_serve(self, app: str) -> object:
        """Call the app through a Serve handle, so that its autoscaler sees a waiting request."""
        opening = self._handles.get(app)
        if not opening or (opening.done() and opening.exception()):
            opening = asyncio.create_task(asyncio.to_thread(ray_private.open_handle, MODEL_DEPLOYMENT, app))
            self._handles[app] = opening
        handle = await asyncio.shield(opening)
        ray_private.begin_own_request(secrets.token_hex(8))
        response = handle.remote()
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise

    def _is_listed(self, app: str, replica: str) -> bool:
        """Return whether the routing table has an address for the replica."""
        return app in self.table.apps and replica in self.table.apps[app].addresses

    def _note_change(self) -> None:
        """Wake the requests that wait for a new routing table, or for a replica's connection to return."""
        self.changed.set_result(None)
        self.changed = asyncio.Future()


async def _shut_down(opening: asyncio.Task[Any]) -> None:
    """Shut down a Serve handle, once the task that opens it has finished."""
    with suppress(RayError, RayServeException, KeyError):
        await (await opening).shutdown_async()
