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
        """The model's task, such as "chat", "embed" or "rerank", or None if that is not known yet."""
        if self.config.is_remote:
            return {"generate": "chat", "embed": "embed"}.get(self.config.engine_config.task or "")
        return self.footprint.task if self.footprint else None

    @property
    def upstream_key(self) -> str:
        """A remote model's API key, or "" if it has none."""
        return self.credentials.get(self.config.remote.api_key_env or "", "") if self.config.is_remote else ""

    @property
    def commits(self) -> Commits:
        """The Hub commits that the model's checkpoints are pinned to. Empty if none could be read."""
        return self.footprint.commits if self.footprint else {}

    def with_config(self, config: ModelConfig) -> "ModelVersion":
        """Return a copy with another config, and the same footprint, commits and credentials.

        It is meant for changes that the workers do not read, such as prices or scaling.
        """
        return replace(self, config=config)

    def pinned(self) -> "ModelVersion":
        """Return a copy whose config names the exact Hub commits that were resolved when it was applied."""
        return replace(self, config=at_commits(self.config, self.commits))

    def demand(self, replicas: int | None = None) -> Demand:
        """Return the input to a capacity check for `replicas` of this model, by default its initial count.

        For a remote model the count is 0, since it takes no resources here.
        """
        count = self.config.autoscaling.first_replicas if replicas is None else replicas
        return Demand(self.config, self.footprint, 0 if self.config.is_remote else count)
