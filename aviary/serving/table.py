"""What the coordinator knows of the service, and tells the routers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from aviary.api.backend import ModelCard
from aviary.api.observability.metrics import Series
from aviary.config.schema import DeploymentConfig, ModelConfig
from aviary.engine.footprint import Footprint
from aviary.engine.interface import Load
from aviary.serving.messages import Loaded
from aviary.serving.placement import Demand

# "waiting" is for room in the cluster. A "parked" replica has given its room to another model.
ReplicaState = Literal["starting", "waiting", "ready", "recovering", "failed", "parked"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Release:
    """A model file as it was applied."""

    config: ModelConfig
    footprint: Footprint | None  # None if the checkpoint could not be read, for a model that starts cold.
    credentials: dict[str, str] = field(default_factory=dict, repr=False)
    trace_folder: Path | None = None

    @property
    def embeds(self) -> bool:
        return self.footprint is not None and self.footprint.task == "embed"

    def demand(self, replicas: int | None = None) -> Demand:
        """By default, of the replicas that it starts with."""
        count = self.config.autoscaling.first_replicas if replicas is None else replicas
        return Demand(self.config, self.footprint, count)


class ReplicaReport(NamedTuple):
    id: str
    app: str
    actor_name: str
    pid: int
    node: str
    state: ReplicaState
    detail: str
    workers: tuple[Loaded, ...]
    load: Load
    requests: int
    restarts: int


class RouterReport(NamedTuple):
    revision: int  # Of the table that it routes by.
    requests: dict[str, int]  # Unfinished, by Serve app.
    counts: dict[Series, float]  # Since its last report, as are the lines.
    lines: list[str]


class Owner(NamedTuple):
    """A deployment of routers whose arguments list models."""

    app: str
    deployment: str


class Room(NamedTuple):
    """Tells a replica to free its room for a model that has none, or to take it back."""

    keep: bool
    reason: str = "another model needed the room"


class Route(NamedTuple):
    card: ModelCard
    app: str | None  # Where new requests go. With None they wait.
    settings: DeploymentConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class Table:
    revision: int = 0
    routes: dict[str, Route] = field(default_factory=dict)  # By model id.
    # The ready replicas of every app that may run requests, those that are draining included.
    ready: dict[str, frozenset[str]] = field(default_factory=dict)
    closing: bool = False
    guarded: frozenset[str] = frozenset()  # The routers' apps that ask for keys.
