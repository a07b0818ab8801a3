"""Adds, replaces and removes models without failing a request. Each version of a model is one Serve app."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aviary.cluster.nodes import has_room_for
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.coordinator import apps
from aviary.deployers.ray.coordinator.pooling import PoolHandle, is_pooled
from aviary.deployers.ray.coordinator.registry import Declaration, ModelEntry, Registry
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import POOLED_APP_PREFIX
from aviary.errors import ModelNotFound, SetupError
from aviary.service.metrics import ROLLOVERS


class Rollouts:
    def __init__(self, registry: Registry, save: Callable[[], None]) -> None:
        self._registry, self._save = registry, save
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.pool = PoolHandle()
        self._arriving: dict[str, ModelConfig] = {}

    async def apply(self, version: ModelVersion, *, force: bool) -> str:
        """Return what was done, in a word or two."""
        model = version.config.model_id
        async with self._locks[model], self._claiming_ids(version.config):
            if not (old := self._registry.models.get(model)):
                await self._add(version)
                return "added"
            force = force or old.app is None
            if not force and old.version.config.model_dump() == version.config.model_dump():
                return "unchanged"
            scaling = version.config.autoscaling
            present = sum(replica.state != "parked" for replica in self._registry.replicas(old.app))
            replicas = max(scaling.first_replicas, min(present, scaling.most_replicas))
            if is_pooled(version.config):
                replicas = 0
            elif not (force or is_pooled(old.version.config)) and _apart_from_scale(
                old.version.config
            ) == _apart_from_scale(version.config):
                await self._rescale(old, version, replicas)
                return "rescaled"
            outcome = "failed"
            try:
                await self._roll_over(old, version, replicas, present)
                outcome = "done"
            finally:
                self._registry.counters.add(ROLLOVERS, model, label=outcome)
            return "rolled over"

    async def remove(self, model: str) -> None:
        async with self._locks[model]:
            if not (old := self._registry.models.get(model)):
                known = ", ".join(self._registry.models) or "none"
                raise ModelNotFound(f"There is no model {model!r}. The models are: {known}.")
            await self._point(model, None)
            await self.retire(old.app)

    async def drain(self, app: str, timeout_s: float | None = None) -> None:
        """Wait for the app's requests. Any that outlast the wait move on, or end with an error."""
        registry = self._registry
        if version := registry.apps.get(app):
            limit = version.config.deployment_config.graceful_shutdown_timeout_s
            await registry.until(
                lambda: not any(router.requests.get(app) for router in registry.routers()),
                limit if timeout_s is None else min(limit, timeout_s),
            )
            registry.apps.pop(app, None)
            await registry.announce()

    async def retire(self, app: str | None) -> None:
        if app:
            await self.drain(app)
            is_pooled_app = app.startswith(POOLED_APP_PREFIX)
            await (self.pool.remove(app) if is_pooled_app else asyncio.to_thread(apps.delete_app, app))

    async def restore(self, entry: ModelEntry, replicas: int) -> bool:
        """Return whether it started. It is the model's even if not, so that callers are told the cause."""
        app = await self._deploy(entry.version, replicas)
        await self._point(entry.version.config.model_id, entry._replace(app=app))
        with suppress(SetupError):
            await self._await_replicas(app, 0 if is_pooled(entry.version.config) else replicas)
            return True
        return False

    async def start_routers(self, service: ServiceConfig, listener: SharedListener | None) -> None:
        async with self._locks[""]:
            self.refuse_if_closing()
            await asyncio.to_thread(apps.deploy_router, service, listener)
            self._registry.declared[apps.OWN_ROUTERS] = Declaration(has_keys=bool(service.keys))
            self._save()
            while (state := await asyncio.to_thread(apps.app_state, apps.ROUTER_APP)) != "RUNNING":
                self.refuse_if_closing()
                if state == "DEPLOY_FAILED":
                    raise SetupError("The router could not start. The Serve controller's log has the cause.")
                await asyncio.sleep(0.2)

    async def delete_all(self) -> None:
        self._registry.closing = True
        await self._registry.announce()
        for lock in list(self._locks.values()):
            async with lock:  # Whatever was being deployed has now given up.
                pass
        self.pool.end()
        names = {apps.ROUTER_APP, *(owner.app for owner in self._registry.declared)}
        names.update(await asyncio.to_thread(apps.own_apps))
        await asyncio.gather(*(asyncio.to_thread(apps.delete_app, name) for name in names))

    @asynccontextmanager
    async def _claiming_ids(self, config: ModelConfig) -> AsyncIterator[None]:
        running = (entry.version.config for entry in self._registry.models.values())
        for other in (*running, *self._arriving.values()):
            if other.model_id != config.model_id and (taken := {*other.served_ids} & {*config.served_ids}):
                name = min(taken)
                holder = "a running model" if name == other.model_id else f"an adapter of {other.model_id}"
                raise SetupError(
                    f"{config.model_id}: the id {name!r} is already used by {holder}. "
                    "Give each model and adapter its own, or remove the other first."
                )
        self._arriving[config.model_id] = config
        try:
            yield
        finally:
            del self._arriving[config.model_id]

    def refuse_if_closing(self) -> None:
        if self._registry.closing:
            raise SetupError("The service is shutting down.")

    async def _point(self, model: str, entry: ModelEntry | None) -> None:
        if entry:
            self._registry.models[model] = entry
        else:
            del self._registry.models[model]
        self._save()
        await self._registry.announce()

    async def _add(self, version: ModelVersion) -> None:
        model = version.config.model_id
        replicas = version.config.autoscaling.first_replicas
        entry = ModelEntry(version, await self._deploy(version, replicas), int(time.time()))
        await self._point(model, entry)  # Listed as starting. Early requests wait for it.
        try:
            await self._await_replicas(str(entry.app), replicas)
        except SetupError:
            await self._point(model, None)
            await self.retire(entry.app)
            raise
        await self._registry.announce()

    async def _rescale(self, old: ModelEntry, version: ModelVersion, replicas: int) -> None:
        app, most = str(old.app), version.config.autoscaling.most_replicas
        await asyncio.to_thread(apps.deploy_model, app, version, replicas)
        self._registry.apps[app] = version
        try:
            await self._await_replicas(app, replicas)
        except SetupError:
            self._registry.apps[app] = old.version
            scaling = old.version.config.autoscaling
            await asyncio.to_thread(apps.deploy_model, app, old.version, scaling.first_replicas)
            raise
        await self._point(version.config.model_id, old._replace(version=version))
        await self._registry.until(lambda: len(self._registry.replicas(app)) <= most)

    async def _roll_over(self, old: ModelEntry, version: ModelVersion, replicas: int, present: int) -> None:
        if has_room_for(version.demand(replicas)):
            app = await self._launch(version, replicas)
            await self._point(version.config.model_id, old._replace(version=version, app=app))
            await self.retire(old.app)
        else:
            await self._swap(old, version, replicas, present)

    async def _swap(self, old: ModelEntry, version: ModelVersion, replicas: int, present: int) -> None:
        model = version.config.model_id
        await self._point(model, old._replace(app=None))
        await self.retire(old.app)
        try:
            app = await self._launch(version, replicas)
        except Exception as error:
            is_back = await self.restore(old, max(present, old.version.config.autoscaling.min_replicas))
            fate = (
                "has been restored" if is_back else "could not be restored either, and is being tried again"
            )
            raise SetupError(f"{error}\nThe previous version {fate}.") from None
        await self._point(model, old._replace(version=version, app=app))

    async def _deploy(self, version: ModelVersion, replicas: int) -> str:
        self.refuse_if_closing()
        if is_pooled(version.config):
            app = POOLED_APP_PREFIX + secrets.token_hex(6)
            self.pool.start()
        else:
            app = apps.MODEL_APP_PREFIX + secrets.token_hex(6)
            await asyncio.to_thread(apps.deploy_model, app, version, replicas)
        self._registry.apps[app] = version
        return app

    async def _launch(self, version: ModelVersion, replicas: int) -> str:
        app = await self._deploy(version, replicas)
        try:
            await self._await_replicas(app, replicas)
        except SetupError:
            await self.retire(app)
            raise
        return app

    async def _await_replicas(self, app: str, wanted: int) -> None:
        registry, config = self._registry, self._registry.apps[app].config
        deadline = time.monotonic() + config.scaling_config.pg_timeout_s + 30  # Its process must start, too.

        def failures() -> list[str]:
            return [replica.detail for replica in registry.replicas(app) if replica.state == "failed"]

        while not await registry.until(lambda: registry.count_ready(app) >= wanted or failures(), 2):
            state = await asyncio.to_thread(apps.app_state, app)
            self.refuse_if_closing()
            if state == "DEPLOY_FAILED":  # Serve's own message may quote the environment's secrets.
                raise SetupError(
                    f"Ray could not start a replica of {config.model_id}. Check its runtime_env and "
                    "ray_actor_options; the Serve controller's log has the cause."
                )
            scaling, present = config.autoscaling, registry.replicas(app)
            if state == "RUNNING" and scaling.min_replicas <= registry.count_ready(app) == len(present):
                return  # The autoscaler has settled for fewer.
            if len(present) < wanted and time.monotonic() > deadline:
                raise SetupError(
                    f"The cluster had no room for a replica of {config.model_id}. "
                    "Check deployment_config.ray_actor_options, or raise scaling_config.pg_timeout_s."
                )
        if failures():
            raise SetupError(f"{config.model_id} could not start: {failures()[0]}")


def _apart_from_scale(config: ModelConfig) -> object:
    return config.model_dump(exclude={"deployment_config": {"autoscaling_config"}})
