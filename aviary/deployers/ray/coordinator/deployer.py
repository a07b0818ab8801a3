"""Runs each deployment as a Serve app, or for a model on demand in the pool on the head node."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from aviary.cluster import ray_private
from aviary.cluster.nodes import connected_cluster, has_room_for
from aviary.cluster.placement import Demand
from aviary.cluster.preflight import Preflight
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.coordinator import apps, saved
from aviary.deployers.ray.coordinator.pool_handle import PoolHandle, is_pooled
from aviary.deployers.ray.coordinator.registry import Declaration, Registry
from aviary.deployers.ray.routers import place_routers
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import POOLED_APP_PREFIX, ROUTER_APP
from aviary.deployers.ray.uplink import find_coordinator
from aviary.errors import SetupError
from aviary.service.core import Service
from aviary.service.models.preflight import check_in_subprocess
from aviary.weights.fetch import Commits

GUARD_KEY = "guarded"  # This key is set in Ray's KV store while the service requires API keys.
_LAST_ANSWER_S = 0.5  # Time for the router that passed on a shutdown to answer it.


class RayDeployer:
    def __init__(self, service: Service) -> None:
        """Create the router and replica registry and the on-demand pool's handle, and attach to `service`."""
        self._service, self.registry = service, Registry(service)
        self.table, self.pool = self.registry.models, PoolHandle()
        self._starting_routers = asyncio.Lock()
        self._saved: object = None
        self._saving: asyncio.Handle | None = None
        self._saved_guard: bool | None = None
        service.deploy_with(self)

    async def preflight(
        self,
        configs: Sequence[ModelConfig],
        running: Sequence[ModelVersion],
        credentials: Mapping[str, str],
        commits: Mapping[str, Commits],
    ) -> Preflight:
        """Check the models against their checkpoints and the cluster's nodes, in a subprocess."""
        return await check_in_subprocess(
            configs, await asyncio.to_thread(connected_cluster), running, credentials, commits
        )

    async def has_room(self, demands: Sequence[Demand]) -> bool:
        """Return whether the replicas in `demands` fit the cluster beside all that is running."""
        return has_room_for(*demands)

    async def start(self, version: ModelVersion, replicas: int) -> str:
        """Begin to deploy a model version as a Serve app, and return the deployment's name.

        A model of the on-demand pool only gets a name, and loads in the pool's actor at its first request.
        """
        if is_pooled(version.config):
            self.pool.start()
            return POOLED_APP_PREFIX + secrets.token_hex(6)
        app = apps.MODEL_APP_PREFIX + secrets.token_hex(6)
        await asyncio.to_thread(apps.deploy_model, app, version, replicas)
        return app

    async def await_ready(self, deployment: str, replicas: int) -> None:
        """Wait until `replicas` replicas are ready, or until the autoscaler has settled for fewer.

        Raise SetupError if one fails, or finds no room in time.
        """
        registry, config = self.registry, self.table.deployments[deployment].config
        deadline = time.monotonic() + config.scaling_config.pg_timeout_s + 30  # Its process must start, too.

        def failures() -> list[str]:
            """Return the cause of each of the deployment's failed replicas."""
            return [replica.detail for replica in registry.replicas(deployment) if replica.state == "failed"]

        while not await registry.until(lambda: registry.count_ready(deployment) >= replicas or failures(), 2):
            state = await asyncio.to_thread(apps.app_state, deployment)
            self._service.rollouts.refuse_if_closing()
            if state == "DEPLOY_FAILED":  # Serve's own message may quote the environment's secrets.
                raise SetupError(
                    f"Ray could not start a replica of {config.model_id}. Check its runtime_env and "
                    "ray_actor_options; the Serve controller's log has the cause."
                )
            scaling, present = config.autoscaling, registry.replicas(deployment)
            are_all_ready = registry.count_ready(deployment) == len(present)
            if state == "RUNNING" and are_all_ready and len(present) >= scaling.min_replicas:
                return  # The autoscaler has settled for fewer.
            if len(present) < replicas and time.monotonic() > deadline:
                raise SetupError(
                    f"The cluster had no room for a replica of {config.model_id}. "
                    "Check deployment_config.ray_actor_options, or raise scaling_config.pg_timeout_s."
                )
        if failures():
            raise SetupError(f"{config.model_id} could not start: {failures()[0]}")

    def is_pooled(self, config: ModelConfig) -> bool:
        """Return whether the model runs in the pool of on-demand models, and not as a Serve app."""
        return is_pooled(config)

    async def rescale(self, deployment: str, version: ModelVersion, replicas: int) -> None:
        """Redeploy with new scaling settings, and wait until replicas beyond the maximum are gone."""
        await asyncio.to_thread(apps.deploy_model, deployment, version, replicas)
        max_replicas = version.config.autoscaling.most_replicas
        await self.registry.until(lambda: len(self.registry.replicas(deployment)) <= max_replicas)

    async def drain(self, deployment: str, timeout_s: float) -> None:
        """Wait until no router has requests on the deployment, or until the timeout."""
        routers = self.registry.routers
        await self.registry.until(lambda: not any(each.is_using(deployment) for each in routers()), timeout_s)

    async def stop(self, deployment: str) -> None:
        """Delete a deployment's Serve app, or remove it from the pool."""
        if deployment.startswith(POOLED_APP_PREFIX):
            await self.pool.remove(deployment)
        else:
            await asyncio.to_thread(apps.delete_app, deployment)

    def publish(self) -> None:
        """Send the routing table's changes to routers without waiting, and schedule a save of the models."""
        self._save_soon()
        self.registry.publish()

    async def announce(self) -> None:
        """Publish the routing table, schedule a save of the models, and wait until all routers apply it."""
        self._save_soon()
        await self.registry.announce()

    async def collect(self) -> None:
        """Get a fresh report from each router, so that counters and usage are up to date."""
        await self.registry.hear_routers()

    def waiting(self) -> Mapping[str, int]:
        """Count the requests that wait for a ready replica at all routers, by model."""
        return sum((Counter(router.waiting) for router in self.registry.routers()), Counter())

    def describe(self) -> dict[str, Any]:
        """Return the status fields `routers`, a count, and `delays`, why each Serve app has yet to start."""
        delays = {owner.app: cause for owner, cause in self.registry.delays.items()}
        return {"routers": len(self.registry.routers()), "delays": delays}

    def shut_down(self) -> None:
        """Begin, in the background, to delete all apps and kill the coordinator."""

        async def end() -> None:
            """Let the shutdown's answer go out, then delete all apps and kill this actor."""
            await asyncio.sleep(_LAST_ANSWER_S)
            await self.delete_all()
            ray.kill(find_coordinator())

        self._ending = asyncio.create_task(end())

    async def start_routers(self, settings: ServiceConfig, listener: SharedListener | None) -> str:
        """Deploy the routers of `aviary run`, and wait until they run. Return a note on their nodes, or "".

        Serve itself starts the routers of a Serve config.
        """
        refuse_if_closing = self._service.rollouts.refuse_if_closing
        async with self._starting_routers:
            refuse_if_closing()
            placement = await place_routers(settings)
            await asyncio.to_thread(apps.deploy_router, settings, listener, placement)
            self.registry.declared[apps.OWN_ROUTERS] = Declaration()
            self.publish()
            while (state := await asyncio.to_thread(apps.app_state, ROUTER_APP)) != "RUNNING":
                refuse_if_closing()
                if state == "DEPLOY_FAILED":
                    raise SetupError("The router could not start. The Serve controller's log has the cause.")
                await asyncio.sleep(0.2)
        return placement.note

    async def delete_all(self) -> None:
        """Delete Aviary's Serve apps and the pool, close the service, and forget its saved models."""
        self.table.is_closing = True
        await self.announce()
        await self._service.rollouts.await_quiet()
        async with self._starting_routers:
            self.pool.end()
        names = {ROUTER_APP, *(owner.app for owner in self.registry.declared)}
        names.update(await asyncio.to_thread(apps.own_apps))
        await asyncio.gather(*(asyncio.to_thread(apps.delete_app, name) for name in names))
        await self._service.close()
        saved.forget_all()
        ray_private.save_in_cluster(GUARD_KEY, None)

    def _save_soon(self) -> None:
        """Schedule `_save` on the event loop, so that changes that come together are saved once."""
        self._saving = self._saving or asyncio.get_running_loop().call_soon(self._save)

    def _save(self) -> None:
        """Write the models, and whether keys are required, to Ray's KV store if they have changed."""
        self._saving = None
        models = {**self.table.entries}, {**self.table.deployments}, {**self.registry.declared}
        if models != self._saved:
            ray_private.save_in_cluster(saved.KEY, saved.dump_models(models))
            self._saved = models
        if (is_guarded := self._service.directory.is_guarded) != self._saved_guard:
            ray_private.save_in_cluster(GUARD_KEY, b"yes" if is_guarded else None)
            self._saved_guard = is_guarded
