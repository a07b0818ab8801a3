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
        """Return whether these can start while all that is running stays."""

    async def start(self, version: ModelVersion, replicas: int) -> str:
        """Begin a deployment, and return its name."""

    async def await_ready(self, deployment: str, replicas: int) -> None:
        """Wait until so many replicas are ready, or raise `SetupError` with the cause."""

    def is_pooled(self, config: ModelConfig) -> bool:
        """Return whether the model runs in the shared pool of on-demand models, and so starts asleep."""

    async def rescale(self, deployment: str, version: ModelVersion, replicas: int) -> None:
        """Give a deployment new scaling settings, and wait until any replicas beyond them are gone."""

    async def drain(self, deployment: str, timeout_s: float) -> None:
        """Wait for a deployment's requests to end, but no longer than the timeout."""

    async def stop(self, deployment: str) -> None:
        """End a deployment that has left the table."""

    def publish(self) -> None:
        """Begin to send routers the changed table or directory, without waiting."""

    async def announce(self) -> None:
        """Publish the table and the directory, and wait until every router has applied them."""

    async def collect(self) -> None:
        """Bring the service's counters and usage up to date with every request that has ended."""

    def waiting(self) -> Mapping[str, int]:
        """Count the requests that wait for a ready replica, by model."""

    def describe(self) -> dict[str, Any]:
        """Return the deployer's own fields for the service's status."""

    def shut_down(self) -> None:
        """Begin to end the service, which has been drained."""
