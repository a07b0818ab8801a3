"""Adds, rolls over and removes an embedded service's models."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from aviary.cluster.capacity import without_ray
from aviary.cluster.placement import find_shortfall
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.embedded.local_backend import LocalBackend, LocalReplica
from aviary.deployers.on_demand.pool import Pool
from aviary.errors import ModelNotFound, SetupError, Unavailable, WeightsGone
from aviary.service.metrics import ROLLOVERS
from aviary.workers.client import EngineClient
from aviary.workers.launchers.processes import ProcessLauncher, keys_for_serve


def refuse_cluster_keys(configs: Sequence[ModelConfig]) -> None:
    for config in configs:
        if keys := keys_for_serve(config):
            raise SetupError(
                f"{config.model_id}: {keys[0]} needs a Ray cluster, and --embedded runs one replica of each "
                "model without one. Remove that key, or run without --embedded."
            )


class Models:
    """One change at a time."""

    def __init__(self, backend: LocalBackend, trace_folder: Path | None) -> None:
        self._backend, self._trace_folder = backend, trace_folder
        self.pool = Pool()
        self._changing = asyncio.Lock()

    def begin(self, version: ModelVersion) -> LocalReplica:
        """List a new model, and start its workers."""
        replica = self._backend.replicas[version.config.model_id] = self._start(version)
        return replica

    async def apply(self, version: ModelVersion, force: bool) -> str:
        """Return what was done, in a word or two."""
        backend, config = self._backend, version.config
        refuse_cluster_keys([config])
        async with self._changing:
            self._refuse_taken_ids(config)
            if not (old := backend.replicas.get(config.model_id)):
                try:
                    await wait_ready(self.begin(version))
                except SetupError:
                    await backend.replicas.pop(config.model_id).client.close()
                    raise
                await backend.administration.note_model(config.model_id, config)
                return "added"
            if not force and old.config.model_dump() == config.model_dump():
                return "unchanged"
            outcome = "failed"
            try:
                await self._roll_over(old, version)
                outcome = "done"
            finally:
                backend.counters.add(ROLLOVERS, config.model_id, label=outcome)
            await backend.administration.note_model(config.model_id, config)
        await self._retire(old, WeightsGone("The model was replaced before the answer ended. Send it again."))
        return "rolled over"

    async def remove(self, model: str) -> None:
        async with self._changing:
            if not (old := self._backend.replicas.pop(model, None)):
                known = ", ".join(self._backend.replicas) or "none"
                raise ModelNotFound(f"There is no model {model!r}. The models are: {known}.")
            await self._backend.administration.note_model(model, None)
        await self._retire(old, Unavailable(f"The model {model!r} has been removed."))

    async def drain(self, timeout_s: float | None) -> None:
        """Refuse new requests, and wait for the others."""
        self._backend.is_closing, error = True, Unavailable("The service is shutting down.")
        await asyncio.gather(*(replica.drain(timeout_s, error) for replica in self._all()))

    async def close(self) -> None:
        await asyncio.gather(*(replica.client.close() for replica in self._all()))
        self.pool.close()

    def _all(self) -> list[LocalReplica]:
        return [*self._backend.replicas.values(), *self._backend.passing]

    def _start(self, version: ModelVersion) -> LocalReplica:
        if self._backend.is_closing:
            raise Unavailable("The service is shutting down.")

        def note_state() -> None:
            client, history = replica.client, self._backend.administration.history
            history.add_state(version.config.model_id, replica.id, client.state, client.detail)

        version = replace(version, trace_folder=self._trace_folder)
        if version.config.deployment_config.on_demand:
            replica = LocalReplica(self.pool.new_client(version, on_change=note_state))
        else:
            replica = LocalReplica(EngineClient(version, ProcessLauncher, on_change=note_state))
        return replica

    def _refuse_taken_ids(self, config: ModelConfig) -> None:
        for model, replica in self._backend.replicas.items():
            if model != config.model_id and (taken := {*replica.config.served_ids} & {*config.served_ids}):
                raise SetupError(f"The id {min(taken)!r} belongs to {model}. Choose another model_id.")

    async def _roll_over(self, old: LocalReplica, version: ModelVersion) -> None:
        model, [node] = version.config.model_id, (await asyncio.to_thread(without_ray)).nodes
        for replica in self._all() if "GPU" in node else ():
            scaling = replica.config.scaling_config
            node["GPU"] -= scaling.num_workers * scaling.num_gpus_per_worker
        if find_shortfall([version.demand()], [node]):
            raise SetupError(f"{model}: there is no room for both versions. Use `aviary remove` first.")
        self._backend.passing.add(new := self._start(version))
        try:
            await wait_ready(new)
        except SetupError as error:
            await new.client.close()
            raise SetupError(f"{error} The old version is still serving.") from None
        finally:
            self._backend.passing.remove(new)
        new.created, self._backend.replicas[model] = old.created, new

    async def _retire(self, replica: LocalReplica, error: Unavailable) -> None:
        self._backend.passing.add(replica)
        await replica.drain(None, error)
        replica.count(self._backend.counters)
        await replica.client.close()
        self._backend.passing.remove(replica)


async def wait_ready(replica: LocalReplica) -> None:
    try:
        await replica.client.wait_ready()
    except SetupError as error:
        raise SetupError(f"{replica.config.model_id}: {error}") from None
