"""The one actor, on the head node, that hosts the models on demand. A sleeping one is not in it at all."""

import asyncio
import secrets
import time
from functools import partial

from aviary.cluster.environment import adopt_credentials, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.deployers.on_demand.pool import Pool
from aviary.deployers.ray.replica.host import ReplicaHost
from aviary.errors import SetupError
from aviary.workers.worker import Site

_FORGET_S = 5  # A parked model stays hosted this long, so that a request on its way can wake it.


class PoolActor:
    async def __init__(self) -> None:  # type: ignore[misc]
        """Create an empty pool, and start preloading what its models' workers need."""
        prepare_process()
        self._pool, self._opening = Pool(), asyncio.Lock()
        self._hosts: dict[str, ReplicaHost] = {}  # By app.
        self._asked: dict[str, float] = {}
        self._pool.warm_up()
        self._forgetting = asyncio.create_task(self._forget_sleepers())

    async def wake(self, app: str, version: ModelVersion, gigabytes: float | None) -> SetupError | None:
        """Begin to load a model, evicting others to stay within `gigabytes`, and wait briefly for it.

        Return the error if it cannot start. None does not mean that it is ready.
        """
        self._pool.limit(gigabytes)
        self._asked[app] = time.monotonic()
        async with self._opening:
            if app not in self._hosts:
                adopt_credentials(version.credentials)
                host = ReplicaHost(secrets.token_hex(4), app, Site().node)
                await host.open(partial(self._pool.new_client, version))
                self._hosts[app] = host
        return await self._hosts[app].wake()

    async def remove(self, app: str) -> None:
        """Stop the on-demand deployment `app`'s workers and close its connections, if it is hosted here."""
        async with self._opening:
            if host := self._hosts.pop(app, None):
                host.close()
                del self._asked[app]

    async def _forget_sleepers(self) -> None:
        """Every few seconds, drop the deployments that are unloaded and have had no recent request."""
        while True:
            await asyncio.sleep(_FORGET_S)
            for app, host in list(self._hosts.items()):
                unused_s = time.monotonic() - max(self._asked.get(app, 0), host.client.last_used)
                if host.client.is_asleep and unused_s > _FORGET_S:
                    await self.remove(app)
