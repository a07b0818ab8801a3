"""One replica of a model's Serve deployment."""

import logging
import os
from functools import partial

import ray
from ray import serve

from aviary.cluster import ray_private
from aviary.cluster.environment import adopt_credentials, credentials_among, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.deployers.ray.health import HeldHealthCheck
from aviary.deployers.ray.replica.autoscaling import METRIC
from aviary.deployers.ray.replica.host import ReplicaHost
from aviary.errors import SetupError
from aviary.workers.client import EngineClient
from aviary.workers.launchers.actors import ActorLauncher


class ModelReplica(HeldHealthCheck):
    async def __init__(self, version: ModelVersion) -> None:  # type: ignore[misc]
        """Start the replica's workers, and wait until they are ready or have failed.

        A failure is not raised, so that the replica can tell callers the cause. Serve would retry and then
        give up.
        """
        prepare_process()
        own_variables = version.config.deployment_config.ray_actor_options.runtime_env.get("env_vars") or {}
        os.environ.update(credentials_among(own_variables))  # Ray was not given the secret ones.
        adopt_credentials(version.credentials)
        ray_private.keep_replica_on_node_address()
        logging.getLogger("aviary").handlers = logging.getLogger("ray.serve").handlers
        context, node = serve.get_replica_context(), ray.get_runtime_context().get_node_id()
        self._host = ReplicaHost(context.replica_id.unique_id, context.app_name, node)
        await self._host.open(partial(EngineClient, version, ActorLauncher))
        await self._host.client.settle()

    async def __del__(self) -> None:
        """Drain the replica. Serve waits for this, up to the model's graceful_shutdown_timeout_s."""
        await self._host.drain()

    async def __call__(self) -> SetupError | None:
        """Wake the workers, wait briefly for them, and return the error if they cannot start.

        Routers make this call so that Serve sees a waiting request, and scales up from zero.
        """
        return await self._host.wake()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Give Serve's autoscaler the mean number of requests since its last call."""
        return {METRIC: self._host.occupancy.take_mean()}
