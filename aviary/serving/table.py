"""What the coordinator knows of the service, and tells the routers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from aviary.api.backend import ModelCard
from aviary.api.observability.metrics import Series
from aviary.config.schema import DeploymentConfig


class RouterReport(NamedTuple):
    revision: int  # Of the table that it routes by.
    requests: dict[str, int]  # Unfinished, by Serve app.
    counts: dict[Series, float]  # Since its last report, as are the lines.
    lines: list[str]


class Owner(NamedTuple):
    """A deployment of routers whose arguments list models."""

    app: str
    deployment: str


class Route(NamedTuple):
    card: ModelCard
    app: str | None  # Where new requests go. With None they wait.
    settings: DeploymentConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class RoutingTable:
    revision: int = 0
    routes: dict[str, Route] = field(default_factory=dict)  # By model id.
    # The ready replicas of every app that may run requests, those that are draining included.
    ready: dict[str, frozenset[str]] = field(default_factory=dict)
    closing: bool = False
    guarded: frozenset[str] = frozenset()  # The routers' apps that ask for keys.
