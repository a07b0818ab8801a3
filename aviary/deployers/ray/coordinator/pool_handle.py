"""The coordinator's side of the pool of models on demand."""

from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from aviary.cluster import ray_private
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.ray.replica.pool_actor import PoolActor
from aviary.errors import SetupError
from aviary.workers.launchers.processes import keys_for_serve

_NAME = "aviary-pool"


def is_pooled(config: ModelConfig) -> bool:
    """Return whether a model is on demand, and can run in the shared pool actor on the head node.

    Other on-demand models scale to zero as Serve apps, since only Ray can give them a GPU or another node.
    """
    needs_ray = config.scaling_config.num_gpus_per_worker or keys_for_serve(config)
    return config.deployment_config.on_demand and not needs_ray


class PoolHandle:
    def __init__(self) -> None:
        self.gigabytes: float | None = None
        self.actor: Any = None

    def start(self) -> Any:
        """Return the detached Ray actor that hosts on-demand models, creating it on the head if needed."""
        if not self.actor:
            actor_class: Any = ray.remote(PoolActor)
            options = {
                "lifetime": "detached",
                "get_if_exists": True,
                "num_cpus": 0,
                "resources": ray_private.HEAD_NODE,
            }
            self.actor = actor_class.options(
                name=_NAME, namespace=ray_private.serve_namespace(), **options
            ).remote()
        return self.actor

    async def wake(self, app: str, version: ModelVersion) -> SetupError | None:
        """Ask the pool's actor to load a model, and wait briefly. Return the error if it cannot start.

        None does not mean that it is ready. If the actor has died, the next call starts another.
        """
        actor = self.start()
        try:
            error: SetupError | None = await actor.wake.remote(app, version, self.gigabytes)
        except RayError:  # The next call starts another.
            self.actor = None if self.actor is actor else self.actor
            return None
        return error

    async def remove(self, app: str) -> None:
        """Ask the pool, which is started if need be, to stop and drop a deployment. Ignore Ray's errors."""
        with suppress(RayError):
            await self.start().remove.remote(app)

    def end(self) -> None:
        """Kill the pool's actor."""
        ray_private.kill_replica(_NAME)
        self.actor = None
