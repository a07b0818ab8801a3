"""Runs each deployment as one replica, whose workers are this process's children."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aviary.cluster.capacity import Capacity, without_ray
from aviary.cluster.placement import Demand, find_shortfall, total, worker_bundles
from aviary.cluster.preflight import Preflight
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.embedded.replica import LocalReplica
from aviary.deployers.on_demand.pool import Pool
from aviary.errors import SetupError, Unavailable
from aviary.remote.upstreams import Upstreams
from aviary.service.core import Service
from aviary.service.models.preflight import check_in_subprocess
from aviary.service.models.table import ModelEntry, ModelTable, why_runs_end
from aviary.weights.fetch import Commits
from aviary.workers.admission import Admission
from aviary.workers.client import EngineClient
from aviary.workers.launchers.processes import ProcessLauncher, keys_for_serve
from aviary.workers.reports import ReplicaReport


def refuse_cluster_keys(configs: Sequence[ModelConfig]) -> None:
    """Raise SetupError if a model file has a key that needs a Ray cluster."""
    for config in configs:
        if keys := keys_for_serve(config):
            raise SetupError(
                f"{config.model_id}: {keys[0]} needs a Ray cluster, and --embedded runs one replica of each "
                "model without one. Remove that key, or run without --embedded."
            )


def capacity_with(running: Sequence[ModelVersion]) -> Capacity:
    """Return this machine's capacity, with the memory that the `running` versions hold added back as free.

    Models that start with no replicas, such as on-demand ones, hold none.
    """
    capacity, awake = without_ray(), (version for version in running if version.demand().replicas)
    held = total([bundle for each in awake for bundle in worker_bundles(each.config, each.footprint)])
    capacity.nodes[0]["memory"] += held.get("memory", 0)
    return capacity


class EmbeddedDeployer:
    def __init__(self, service: Service) -> None:
        """Create an empty model table, and attach this deployer to `service`."""
        self.upstreams, self.pool = Upstreams(self.publish), Pool()
        self.table = ModelTable(self._reports_of, self.upstreams.report)
        self.replicas: dict[str, LocalReplica] = {}  # By deployment.
        # Bounds each model's waiting requests until it is ready.
        self.admissions: defaultdict[str, Admission] = defaultdict(Admission)
        self.changed = asyncio.Event()  # It is set and replaced at each change of the table.
        self.is_shut_down = False
        self._service = service
        service.deploy_with(self)

    async def preflight(
        self,
        configs: Sequence[ModelConfig],
        running: Sequence[ModelVersion],
        credentials: Mapping[str, str],
        commits: Mapping[str, Commits],
    ) -> Preflight:
        """Refuse settings that need Ray, and check the models against this machine in a subprocess."""
        refuse_cluster_keys(configs)
        capacity = await asyncio.to_thread(capacity_with, self.table.versions)
        return await check_in_subprocess(configs, capacity, running, credentials, commits)

    async def has_room(self, demands: Sequence[Demand]) -> bool:
        """Return whether the demands fit this machine's free memory, cores and unclaimed GPUs."""
        [node] = (await asyncio.to_thread(without_ray)).nodes
        for version in self.table.deployments.values() if "GPU" in node else ():
            scaling = version.config.scaling_config
            node["GPU"] -= scaling.num_workers * scaling.num_gpus_per_worker
        return not find_shortfall(demands, [node])

    async def start(self, version: ModelVersion, replicas: int) -> str:
        """Start loading one replica of a model version, and return its deployment's name without waiting.

        `replicas` is ignored: an embedded service runs one replica of each model.
        """

        def note_state() -> None:
            """Log the replica's new state in the service's history."""
            client = replica.client
            self._service.history.add_state(version.config.model_id, replica.id, client.state, client.detail)

        replica = LocalReplica(self._new_client(version, note_state))
        self.replicas[replica.id] = replica
        return replica.id

    def serve(self, client: EngineClient) -> LocalReplica:
        """Register a running engine client as a model's one replica, and return that replica.

        The caller owns the client, and closes it.
        """
        replica, version = LocalReplica(client), client.version
        self.replicas[replica.id], self.table.deployments[replica.id] = replica, version
        self.table.entries[version.config.model_id] = ModelEntry(version, replica.id, int(time.time()))
        return replica

    async def await_ready(self, deployment: str, replicas: int) -> None:
        """Wait for the deployment's workers, or raise SetupError with the cause."""
        client = self.replicas[deployment].client
        try:
            await client.wait_ready()
        except SetupError as error:
            raise SetupError(f"{client.version.config.model_id} could not start: {error}") from None

    def is_pooled(self, config: ModelConfig) -> bool:
        """Return whether the model is on demand, and so shares the pool's memory."""
        return config.deployment_config.on_demand

    async def rescale(self, deployment: str, version: ModelVersion, replicas: int) -> None:
        """Do nothing: a model that is not on demand always has one replica here."""

    async def drain(self, deployment: str, timeout_s: float) -> None:
        """Wait up to `timeout_s` for a deployment's requests to end, and fail those that remain.

        A remote model's requests are only waited for.
        """
        if not (replica := self.replicas.get(deployment)):
            return await self.upstreams.await_runs(deployment, timeout_s)
        await replica.await_runs(timeout_s)
        return await replica.fail_runs(self._why_runs_end(replica.client.version.config.model_id))

    async def stop(self, deployment: str) -> None:
        """Collect a deployment's last counters, and stop its workers."""
        if replica := self.replicas.pop(deployment, None):
            replica.count(self._service.counters)
            await replica.client.close()

    def publish(self) -> None:
        """Wake the requests that wait for the model table to change, as during a swap of versions."""
        self.changed.set()
        self.changed = asyncio.Event()

    async def announce(self) -> None:
        """Close the connections of removed remote models, and wake requests that wait on the model table."""
        self.upstreams.keep_only(self.table.deployments, self._why_runs_end)
        self.publish()

    async def collect(self) -> None:
        """Bring the service's counters up to date."""
        self.count()

    def count(self) -> None:
        """Add each replica's new restarts, preemptions and draft tokens to the service's metrics.

        Call it often, since an engine's counts are lost when it stops.
        """
        for replica in self.replicas.values():
            replica.count(self._service.counters)

    def waiting(self) -> Mapping[str, int]:
        """Count the requests that wait for a ready replica, by model."""
        return {model: admission.size for model, admission in self.admissions.items()}

    def describe(self) -> dict[str, Any]:
        """Return the status fields `routers` and `delays`, which without Ray are always 1 and empty."""
        return {"routers": 1, "delays": {}}

    def shut_down(self) -> None:
        """Set `is_shut_down`, so that `EmbeddedServer.run` raises and `aviary run` closes the service."""
        self.is_shut_down = True

    async def close(self) -> None:
        """Stop all replicas, upstream connections and the on-demand pool."""
        await asyncio.gather(*map(self.stop, list(self.replicas)))
        await self.upstreams.await_closed()
        self.pool.close()

    def _new_client(self, version: ModelVersion, on_change: Callable[[], None]) -> EngineClient:
        """Start an engine client for a version, in the on-demand pool if it belongs there."""
        if self.is_pooled(version.config):
            return self.pool.new_client(version, on_change=on_change)
        return EngineClient(version, ProcessLauncher, on_change=on_change)

    def _reports_of(self, deployment: str) -> list[ReplicaReport]:
        """Return the state and load of a deployment's one replica, or [] if it has none."""
        return [self.replicas[deployment].report()] if deployment in self.replicas else []

    def _why_runs_end(self, model: str) -> Unavailable:
        """Return the error for a model's requests that outlast their deployment."""
        return why_runs_end(model, is_closing=self.table.is_closing, is_listed=model in self.table.entries)
