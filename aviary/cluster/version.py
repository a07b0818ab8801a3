"""One version of a model, as the processes that run it are told of it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from aviary.cluster.placement import Demand
from aviary.config.schema import ModelConfig
from aviary.engine.footprint import Footprint, at_commits
from aviary.weights.fetch import Commits


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelVersion:
    """A model file as it was applied."""

    config: ModelConfig
    footprint: Footprint | None  # None if the checkpoint could not be read, for a model that starts cold.
    credentials: dict[str, str] = field(default_factory=dict, repr=False)
    trace_folder: Path | None = None

    @property
    def embeds(self) -> bool:
        """Whether this is an embedding model."""
        return self.task == "embed"

    @property
    def task(self) -> str | None:
        """What the model is for, if its checkpoint has been read or a remote model's file says."""
        if self.config.is_remote:
            return {"generate": "chat", "embed": "embed"}.get(self.config.engine_config.task or "")
        return self.footprint.task if self.footprint else None

    @property
    def upstream_key(self) -> str:
        """A remote model's API key, or "" if it has none."""
        return self.credentials.get(self.config.remote.api_key_env or "", "") if self.config.is_remote else ""

    @property
    def commits(self) -> Commits:
        """The commits at which the version's checkpoints were resolved. Empty without a footprint."""
        return self.footprint.commits if self.footprint else {}

    def with_config(self, config: ModelConfig) -> "ModelVersion":
        """Return the same weights under settings that its workers do not read."""
        return replace(self, config=config)

    def pinned(self) -> "ModelVersion":
        """Return the version for its workers, whose config names the commits that were found at its apply."""
        return replace(self, config=at_commits(self.config, self.commits))

    def demand(self, replicas: int | None = None) -> Demand:
        """Return the resources needed for `replicas`, by default the number that the model starts with."""
        count = self.config.autoscaling.first_replicas if replicas is None else replicas
        return Demand(self.config, self.footprint, 0 if self.config.is_remote else count)
