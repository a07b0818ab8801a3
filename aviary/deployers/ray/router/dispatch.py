"""What the requests in one router share: the table, and the lines to the replicas."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from aviary.cluster import ray_private
from aviary.deployers.ray.router.balancing import Balancer
from aviary.deployers.ray.router.link import Link
from aviary.deployers.ray.table import POOLED_APP_PREFIX, RoutingTable, TableChange
from aviary.deployers.ray.uplink import find_coordinator
from aviary.errors import SetupError
from aviary.service.backend import ModelCard
from aviary.service.metrics import Counters
from aviary.workers.admission import Admission

MODEL_DEPLOYMENT = "model"
_SETTLE_S = 0.1  # For Serve or the table to catch up with a replica's arrival or death.


class Dispatcher:
    def __init__(self) -> None:
        self.table, self.coordinator = RoutingTable(), find_coordinator()
        self.cards: Mapping[str, ModelCard] = {}  # Adapters are among them.
        self.changed: asyncio.Future[None] = asyncio.Future()
        self.requests: Counter[str] = Counter()  # By app.
        self.loads: Counter[str] = Counter()  # Sequences, by replica.
        # For a worker, by model and by whether it is background work.
        self.waiting: defaultdict[tuple[str, bool], Admission] = defaultdict(Admission)
        self.counters, self.balancer = Counters(), Balancer()
        self._links: dict[tuple[str, str], Link] = {}  # By app and replica.
        self._handles: dict[str, Any] = {}

    def update(self, change: TableChange) -> None:
        table = self.table
        table.apply(change)
        if change.routes or change.is_whole:
            self.cards = {
                each.id: each for route in table.routes.values() for each in route.card.with_adapters()
            }
        for app in self._handles.keys() - table.apps.keys():
            self._retiring = asyncio.ensure_future(self._handles.pop(app).shutdown_async())
        for (app, replica), link in list(self._links.items()):
            for recipient in link.recipients.values() if change.is_whole or app in change.apps else ():
                recipient.review()
            if not self.knows(app, replica):  # A frozen node would never close it.
                self._links.pop((app, replica)).close()
        self.changed.set_result(None)
        self.changed = asyncio.Future()

    def knows(self, app: str, replica: str) -> bool:
        link = self._links.get((app, replica))
        is_listed = app in self.table.apps and replica in self.table.apps[app].addresses
        return is_listed and not (link and link.is_down)

    def ready(self, app: str) -> set[str]:
        listed = self.table.apps[app].ready if app in self.table.apps else ()
        return {replica for replica in listed if self.knows(app, replica)}

    def link(self, app: str, replica: str) -> Link:
        if not (link := self._links.get((app, replica))) or link.lost_at is not None:
            link = self._links[app, replica] = Link(self.table.apps[app].addresses[replica])
        return link

    async def wake(self, app: str) -> SetupError | None:
        """Ask the pool, or wait in Serve's queue, to bring a model up. Call from a task of its own."""
        ray_private.begin_own_request(secrets.token_hex(8))
        response, error = None, None
        try:
            if app.startswith(POOLED_APP_PREFIX):
                error = await self.coordinator.wake.remote(app)
            else:
                if app not in self._handles:
                    self._handles[app] = serve.get_deployment_handle(MODEL_DEPLOYMENT, app)
                error = await (response := self._handles[app].remote())
        except asyncio.CancelledError:
            if response is not None:
                response.cancel()
            raise
        except (RayError, RayServeException, KeyError):
            pass
        if not isinstance(error, SetupError):
            await asyncio.sleep(_SETTLE_S)
            return None
        return error
