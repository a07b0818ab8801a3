"""What a service asks of the place where its models run."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from aviary.cluster.placement import Demand
from aviary.cluster.preflight import Preflight
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.service.models.table import ModelTable
from aviary.weights.fetch import Commits


class Deployer(Protocol):
    """Starts and stops deployments, each of which is one version of one model. It decides nothing."""

    table: ModelTable

    async def preflight(
        self,
        configs: Sequence[ModelConfig],
        running: Sequence[ModelVersion],
        credentials: Mapping[str, str],
        commits: Mapping[str, Commits],
    ) -> Preflight:
        """Check that the configs can run beside the `running` models that they do not replace.

        Return a version of each, with notes, or raise SetupError. `commits` pins Hub commits, by model.
        """

    async def has_room(self, demands: Sequence[Demand]) -> bool:
        """Return whether the replicas in `demands` fit in the resources that running models leave free."""

    async def start(self, version: ModelVersion, replicas: int) -> str:
        """Begin to deploy a model version with `replicas` replicas. Return the deployment's name at once."""

    async def await_ready(self, deployment: str, replicas: int) -> None:
        """Wait until `replicas` of a deployment's replicas are ready, or raise SetupError with the cause."""

    def is_pooled(self, config: ModelConfig) -> bool:
        """Return whether the model shares the on-demand pool's memory, and so loads at its first request."""

    async def rescale(self, deployment: str, version: ModelVersion, replicas: int) -> None:
        """Give a deployment new scaling settings, and wait until any replicas beyond them are gone."""

    async def drain(self, deployment: str, timeout_s: float) -> None:
        """Wait for a deployment's requests to end, but no longer than the timeout."""

    async def stop(self, deployment: str) -> None:
        """Stop the replicas of a deployment that has been drained and removed from the model table."""

    def publish(self) -> None:
        """Begin to send routers the changes to models, API keys and aliases, without waiting."""

    async def announce(self) -> None:
        """Send routers the changes to models, API keys and aliases, and wait until all have applied them."""

    async def collect(self) -> None:
        """Bring the service's counters and usage up to date with every request that has ended."""

    def waiting(self) -> Mapping[str, int]:
        """Count the requests that wait for a ready replica, by model."""

    def describe(self) -> dict[str, Any]:
        """Return the status fields `routers`, a count, and `delays`, why each Serve app has yet to start."""

    def shut_down(self) -> None:
        """Begin to end the service, which has been drained."""
