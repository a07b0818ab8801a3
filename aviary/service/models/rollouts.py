"""Adds, replaces and removes one model at a time, without failing a request."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import ModelNotFound, NameTaken, SetupError
from aviary.service.metrics import ROLLOVERS, Counters
from aviary.service.models.deployer import Deployer
from aviary.service.models.table import REMOTE_PREFIX, ModelEntry
from aviary.service.suggestions import unknown_name_message

Outcome = Literal["added", "unchanged", "updated", "rescaled", "rolled over", "removed"]

# Only routers read these keys of a model file, so a change of them restarts nothing.
_ROUTING_KEYS: dict[str, Any] = {"aliases": True, "fallbacks": True, "price": True}
_SCALING_KEYS: dict[str, Any] = {"deployment_config": {"autoscaling_config"}}


class Rollouts:
    def __init__(self, deployer: Deployer, counters: Counters) -> None:
        self._deployer, self._table, self._counters = deployer, deployer.table, counters
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # By model id.
        self._arriving: dict[str, ModelConfig] = {}

    def plan(self, version: ModelVersion, *, force: bool) -> Outcome:
        """Return what applying this model version would do, such as "rescaled", without changing anything.

        "updated" means that only aliases, fallbacks or the price differ. `force` makes a running model roll
        over.
        """
        config = version.config
        if not (old := self._table.entries.get(config.model_id)):
            return "added"
        before = old.version.config

        def is_same_but_for(keys: dict[str, Any]) -> bool:
            """Return whether the old and new configs are equal apart from `keys`."""
            return before.model_dump(exclude=keys) == config.model_dump(exclude=keys)

        if force or old.deployment is None or version.upstream_key != old.version.upstream_key:
            return "rolled over"
        if is_same_but_for(_ROUTING_KEYS):
            return "unchanged" if is_same_but_for({}) else "updated"
        can_rescale = not (self._deployer.is_pooled(before) or self._deployer.is_pooled(config))
        return "rescaled" if can_rescale and is_same_but_for(_ROUTING_KEYS | _SCALING_KEYS) else "rolled over"

    async def apply(self, version: ModelVersion, *, force: bool = False) -> Outcome:
        """Deploy a model version by adding, updating, rescaling or rolling over, and return which it was.

        `force` restarts the model even if nothing changed. Raise SetupError if the version cannot start.
        """
        model = version.config.model_id
        async with self._locks[model]:
            self.refuse_if_closing()
            with self._claiming_ids(version.config):
                outcome, old = self.plan(version, force=force), self._table.entries.get(model)
                if not old:
                    await self._add(version)
                elif outcome == "rolled over":
                    await self._roll_over(old, version)
                elif outcome != "unchanged":
                    await self._change_in_place(old, version.config, rescales=outcome == "rescaled")
                return outcome

    async def remove(self, model: str) -> None:
        """Stop routing to a model, let its requests finish, and stop its deployment."""
        async with self._locks[model]:
            if not (old := self._table.entries.get(model)):
                raise ModelNotFound(unknown_name_message("model", model, self._table.entries))
            await self._route_to(model, None)
            await self._retire(old.deployment)

    async def drain_all(self, timeout_s: float | None) -> None:
        """Mark the service as closing, which refuses new requests, and wait for those in flight.

        Each deployment gets its model's graceful shutdown timeout, or `timeout_s` if that is shorter.
        """
        self._table.is_closing = True
        await self._deployer.announce()
        await asyncio.gather(*(self._drain(name, timeout_s) for name in list(self._table.deployments)))

    async def await_quiet(self) -> None:
        """Wait for the rollouts in progress. They abort if the service is closing."""
        for lock in list(self._locks.values()):
            async with lock:
                pass

    async def recover(self, strays: Collection[str]) -> None:
        """Clean up the rollouts that a coordinator's crash interrupted.

        Stop the `strays`, deployments that no model routes to. Restart each model whose old version had been
        stopped to make room for a new one.
        """
        await asyncio.gather(*map(self._retire, strays))
        for entry in list(self._table.entries.values()):
            if entry.deployment is None:
                await self._restore(entry, entry.version.config.autoscaling.first_replicas)

    def refuse_if_closing(self) -> None:
        """Raise SetupError if the service is shutting down."""
        if self._table.is_closing:
            raise SetupError("The service is shutting down.")

    @contextmanager
    def _claiming_ids(self, config: ModelConfig) -> Iterator[None]:
        """Reserve a config's model and adapter ids for the block, or raise NameTaken."""
        refuse_taken_ids(config, [*self._table.configs, *self._arriving.values()])
        self._arriving[config.model_id] = config
        try:
            yield
        finally:
            del self._arriving[config.model_id]

    async def _add(self, version: ModelVersion) -> None:
        """Deploy a new model and wait until it is ready. If it fails, remove it again."""
        model, replicas = version.config.model_id, version.config.autoscaling.first_replicas
        deployment = await self._start(version, replicas)
        # It is listed as starting, and early requests wait for it.
        await self._route_to(model, ModelEntry(version, deployment, int(time.time())))
        try:
            await self._await_ready(deployment, replicas)
        except SetupError:
            await self._route_to(model, None)
            await self._retire(deployment)
            raise
        await self._deployer.announce()

    async def _change_in_place(self, old: ModelEntry, config: ModelConfig, *, rescales: bool) -> None:
        """Give a deployment a new config without a restart, and undo that if rescaling fails."""
        deployment, replicas = str(old.deployment), self._replicas_for(config)

        async def change_to(version: ModelVersion, replicas: int) -> None:
            """Put a version into the table under the same deployment, and rescale that if needed."""
            self._table.deployments[deployment] = version
            await self._route_to(config.model_id, old._replace(version=version))
            if rescales:
                await self._deployer.rescale(deployment, version, replicas)

        try:
            await change_to(old.version.with_config(config), replicas)
            if rescales:
                await self._await_ready(deployment, replicas)
        except SetupError:
            await change_to(old.version, old.version.config.autoscaling.first_replicas)
            raise

    async def _roll_over(self, old: ModelEntry, version: ModelVersion) -> None:
        """Replace a model's version: beside the old one if both fit, and otherwise by stopping it first."""
        model, replicas, outcome = version.config.model_id, self._replicas_for(version.config), "failed"
        try:
            if await self._deployer.has_room([version.demand(replicas)]):
                await self._replace_beside(old, version, replicas)
            else:
                await self._swap(old, version, replicas)
            outcome = "done"
        finally:
            self._counters.add(ROLLOVERS, model, label=outcome)

    async def _replace_beside(self, old: ModelEntry, version: ModelVersion, replicas: int) -> None:
        """Start the new version beside the old one, switch traffic to it, and stop the old one."""
        try:
            deployment = await self._launch(version, replicas)
        except SetupError as error:
            raise SetupError(f"{error}\nThe old version is still serving.") from None
        await self._route_to(version.config.model_id, old._replace(version=version, deployment=deployment))
        await self._retire(old.deployment)

    async def _swap(self, old: ModelEntry, version: ModelVersion, replicas: int) -> None:
        """Stop the old version to make room, and then start the new one. Requests wait meanwhile.

        If the new one fails, start the old one again, and raise SetupError.
        """
        model, old_replicas = version.config.model_id, self._replicas_for(old.version.config)
        await self._route_to(model, old._replace(deployment=None))
        await self._retire(old.deployment)
        try:
            deployment = await self._launch(version, replicas)
        except Exception as error:
            is_back = await self._restore(old, old_replicas)
            fate = (
                "has been restored" if is_back else "could not be restored either, and is being tried again"
            )
            raise SetupError(f"{error}\nThe previous version {fate}.") from None
        await self._route_to(model, old._replace(version=version, deployment=deployment))

    async def _restore(self, entry: ModelEntry, replicas: int) -> bool:
        """Deploy an entry's version again, route its model to it, and return whether it became ready.

        The route stays even if not, so that callers are told the cause.
        """
        deployment = await self._start(entry.version, replicas)
        await self._route_to(entry.version.config.model_id, entry._replace(deployment=deployment))
        with suppress(SetupError):
            await self._await_ready(deployment, replicas)
            return True
        return False

    def _replicas_for(self, config: ModelConfig) -> int:
        """Return how many replicas a new version starts with: its model's present count, within its bounds.

        A model of the on-demand pool starts with 0.
        """
        if self._deployer.is_pooled(config):
            return 0
        scaling = config.autoscaling
        present = sum(replica.state != "parked" for replica in self._table.replicas(config.model_id))
        return max(scaling.first_replicas, min(present, scaling.most_replicas))

    async def _start(self, version: ModelVersion, replicas: int) -> str:
        """Begin a deployment of a version and add it to the table, without waiting. Return its name."""
        self.refuse_if_closing()
        if version.config.is_remote:
            deployment = REMOTE_PREFIX + secrets.token_hex(6)
        else:
            deployment = await self._deployer.start(version, replicas)
        self._table.deployments[deployment] = version
        return deployment

    async def _await_ready(self, deployment: str, replicas: int) -> None:
        """Wait until `replicas` replicas are ready, or raise SetupError. A remote model is ready at once."""
        if not deployment.startswith(REMOTE_PREFIX):
            await self._deployer.await_ready(deployment, replicas)

    async def _launch(self, version: ModelVersion, replicas: int) -> str:
        """Start a deployment, wait until it is ready, and return its name. If it fails, stop it and raise."""
        deployment = await self._start(version, replicas)
        try:
            await self._await_ready(deployment, replicas)
        except SetupError:
            await self._retire(deployment)
            raise
        return deployment

    async def _route_to(self, model: str, entry: ModelEntry | None) -> None:
        """Set a model's entry in the table, or with None delete it, and wait until all routers follow."""
        if entry:
            self._table.entries[model] = entry
        else:
            del self._table.entries[model]
        await self._deployer.announce()

    async def _drain(self, deployment: str, timeout_s: float | None = None) -> None:
        """Wait for a deployment's requests, and then drop it from the table.

        The wait is at most the model's graceful shutdown timeout, or `timeout_s` if that is shorter. Requests
        that remain then migrate, or end with an error.
        """
        if version := self._table.deployments.get(deployment):
            limit_s = version.config.deployment_config.graceful_shutdown_timeout_s
            await self._deployer.drain(deployment, limit_s if timeout_s is None else min(limit_s, timeout_s))
            self._table.deployments.pop(deployment, None)
            await self._deployer.announce()

    async def _retire(self, deployment: str | None) -> None:
        """Drain a deployment, if there is one, and stop it."""
        if not deployment:
            return
        await self._drain(deployment)
        if not deployment.startswith(REMOTE_PREFIX):
            await self._deployer.stop(deployment)


def refuse_taken_ids(config: ModelConfig, others: Collection[ModelConfig]) -> None:
    """Raise NameTaken if another model or adapter already uses one of the config's ids."""
    for other in others:
        if other.model_id != config.model_id and (taken := {*other.served_ids} & {*config.served_ids}):
            name = min(taken)
            holder = "a running model" if name == other.model_id else f"an adapter of {other.model_id}"
            raise NameTaken(
                f"{config.model_id}: the id {name!r} is already used by {holder}. "
                "Give each model and adapter its own, or remove the other first."
            )
