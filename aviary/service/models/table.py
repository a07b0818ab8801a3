"""The routing table: which deployment serves each model, and the model's resulting state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aviary.cluster.version import ModelVersion
from aviary.config.adapter_names import split_adapter_id
from aviary.config.schema import ModelConfig
from aviary.errors import Unavailable, WeightsGone
from aviary.remote.health import UpstreamReport
from aviary.service.metrics import Counters
from aviary.service.models.card import ModelCard
from aviary.service.models.status import add_gauges, describe_model, is_healthy, model_card
from aviary.workers.reports import ReplicaReport

# Begins the name of a remote model's deployment, which is only a name for routers to count by.
REMOTE_PREFIX = "remote-"


def why_runs_end(model: str, *, is_closing: bool, is_listed: bool) -> Unavailable:
    """Return the error for requests that are still running when their deployment stops.

    It says that the service `is_closing`, that the model was replaced if it still `is_listed`, or else that
    it was removed.
    """
    if is_closing:
        return Unavailable("The service is shutting down.")
    if is_listed:
        return WeightsGone("The model was replaced before the answer ended. Send it again.")
    return Unavailable(f"The model {model!r} has been removed.")


class ModelEntry(NamedTuple):
    version: ModelVersion
    deployment: str | None  # None while one version makes room for the next.
    created: int


class ModelTable:
    """The models and their deployments. The service writes it, and the deployer routes by it."""

    def __init__(
        self, replicas_of: Callable[[str], list[ReplicaReport]], upstream_of: Callable[[str], UpstreamReport]
    ) -> None:
        """Create an empty table. The callbacks return a deployment's latest replica or upstream reports."""
        self.entries: dict[str, ModelEntry] = {}  # By model id.
        # This includes deployments that are starting or draining.
        self.deployments: dict[str, ModelVersion] = {}
        self.is_closing = False
        self._replicas_of, self._upstream_of = replicas_of, upstream_of

    @property
    def versions(self) -> list[ModelVersion]:
        return [entry.version for entry in self.entries.values()]

    @property
    def configs(self) -> list[ModelConfig]:
        return [entry.version.config for entry in self.entries.values()]

    def replicas(self, model: str) -> list[ReplicaReport]:
        """Return the latest reports from the replicas of a model's current deployment."""
        deployment = self.entries[model].deployment
        return self._replicas_of(deployment) if deployment else []

    def counted_as(self, model: str) -> str:
        """Return a model id's label in the metrics. An on-demand adapter counts under its base model."""
        base = split_adapter_id(model)[0]
        if model in self.entries or base not in self.entries:
            return model
        config = self.entries[base].version.config
        return base if config.engine_config.lora_source and model not in config.served_ids else model

    def upstream(self, model: str) -> UpstreamReport:
        """Return the load and cooldown of a remote model's server, or an empty report for a local model."""
        version, deployment, _ = self.entries[model]
        return self._upstream_of(deployment) if deployment and version.config.is_remote else UpstreamReport()

    def state_of(self, model: str) -> str:
        """Return a model's state, which for a local model is that of its most usable replica.

        It can also be "stopping", "swapping" between versions, "idle" when scaled to zero, or "resting" while
        a remote server is left alone after failures.
        """
        version, deployment, _ = self.entries[model]
        if self.is_closing or deployment is None:
            return "stopping" if self.is_closing else "swapping"
        if version.config.is_remote:
            return "resting" if self.upstream(model).cooldown else "ready"
        states = {replica.state for replica in self.replicas(model)}
        for state in ("ready", "recovering", "starting", "waiting", "failed"):
            if state in states:
                return state
        return "idle" if version.config.autoscaling.min_replicas == 0 else "starting"

    def card(self, model: str) -> ModelCard:
        """Build a model's card from its version and its replicas' current state."""
        version, _, created = self.entries[model]
        state = self.state_of(model)
        loaded = [worker.limits for replica in self.replicas(model) for worker in replica.workers]
        return model_card(version, created, state, loaded, self.upstream(model).cooldown)

    def describe(self, waiting: Mapping[str, int]) -> dict[str, Any]:
        """Return each model's state, load and replicas by id, as in `aviary status --json`.

        `waiting` counts each model's requests that wait for a ready replica.
        """
        passing = self._rollover_replicas()
        return {
            model: describe_model(
                entry.version,
                self.state_of(model),
                self.replicas(model),
                passing[model],
                waiting.get(model, 0),
                self.upstream(model),
            )
            for model, entry in self.entries.items()
        }

    def add_gauges(self, counters: Counters) -> None:
        """Add every model's health and load to the metrics."""
        passing = self._rollover_replicas()
        for model, entry in self.entries.items():
            healthy = is_healthy(entry.version, self.state_of(model))
            add_gauges(
                counters, model, self.replicas(model) + passing[model], self.upstream(model), healthy=healthy
            )

    def _rollover_replicas(self) -> defaultdict[str, list[ReplicaReport]]:
        """Return the replicas of the versions that are starting or draining, by model."""
        passing: defaultdict[str, list[ReplicaReport]] = defaultdict(list)
        for deployment in self.deployments.keys() - {entry.deployment for entry in self.entries.values()}:
            passing[self.deployments[deployment].config.model_id] += self._replicas_of(deployment)
        return passing
