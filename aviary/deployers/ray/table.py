"""The routing table that the coordinator publishes, and the reports that routers send back."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from aviary.config.schema import DeploymentConfig
from aviary.config.service import Directory
from aviary.remote.health import UpstreamReport
from aviary.service.accounts.usage import Spend, Usage, User
from aviary.service.backend import ModelCard
from aviary.service.metrics import Series
from aviary.workers.channel import Address

ROUTER_APP = "aviary-router"  # The Serve app of `aviary run`'s routers.
POOLED_APP_PREFIX = "aviary-pooled-"  # A version of a model on demand has an app's name, and no Serve app.

Entry = TypeVar("Entry")


class RouterReport(NamedTuple):
    revision: int  # The revision of the table that it routes by.
    requests: dict[str, int]  # Unfinished requests, by Serve app.
    counts: dict[Series, float]  # These, the lines and the usage are new since its last report.
    lines: list[str]
    actor_name: str
    usage: dict[User, Usage] = {}  # noqa: RUF012
    ended_claims: tuple[str, ...] = ()  # The budget reservations of the requests in `usage`.
    # Requests that wait for a ready replica, by model.
    waiting: dict[str, int] = {}  # noqa: RUF012
    upstreams: dict[str, UpstreamReport] = {}  # noqa: RUF012  # Remote models' load, by deployment.

    def is_using(self, deployment: str) -> bool:
        """Return whether the router has unfinished requests on a local or remote deployment."""
        upstream = self.upstreams.get(deployment, UpstreamReport())
        return bool(self.requests.get(deployment) or upstream.running or upstream.queued)


class Owner(NamedTuple):
    """A deployment of routers whose arguments list models."""

    app: str
    deployment: str


@dataclass(frozen=True, slots=True)
class Route:
    card: ModelCard
    app: str | None  # Where new requests go. With None they wait.
    settings: DeploymentConfig
    # A remote model's API key, since routers call its server themselves.
    upstream_key: str = field(default="", repr=False)


class Replicas(NamedTuple):
    """The replicas of one Serve app."""

    addresses: dict[str, Address]  # All replicas that may be running requests.
    ready: frozenset[str]  # The replicas that take new requests.


class TableChange(NamedTuple):
    """A diff of the routing table. A value of None removes its entry."""

    revision: int
    routes: dict[str, Route | None]
    apps: dict[str, Replicas | None]
    closing: bool
    directory: Directory | None = None  # None if it has not changed.
    is_whole: bool = False  # If true, this is the entire table, and entries that it lacks are removed.
    spent: dict[str, Spend | None] = {}  # noqa: RUF012
    routers: int = 1


@dataclass(slots=True, kw_only=True)
class RoutingTable:
    revision: int = 0
    routes: dict[str, Route] = field(default_factory=dict)  # By model id.
    # This includes apps that are starting or draining.
    apps: dict[str, Replicas] = field(default_factory=dict)
    closing: bool = False
    directory: Directory = Directory()  # noqa: RUF009
    # For the routers to go on by while the coordinator is away: what each budget's account has spent, and how
    # many routers share the rest.
    spent: dict[str, Spend] = field(default_factory=dict)
    routers: int = 1

    def whole(self) -> TableChange:
        """Return the entire table as a change, for a router that has none yet."""
        return RoutingTable().change_to(self)._replace(directory=self.directory, is_whole=True)

    def change_to(self, new: "RoutingTable") -> TableChange:
        """Return the diff that turns this table into `new`."""
        return TableChange(
            new.revision,
            _differences(self.routes, new.routes),
            _differences(self.apps, new.apps),
            new.closing,
            directory=None if new.directory == self.directory else new.directory,
            spent=_differences(self.spent, new.spent),
            routers=new.routers,
        )

    def apply(self, change: TableChange) -> None:
        """Update this table in place with a diff, or replace its content if the change is whole."""
        self.revision, self.closing, self.routers = change.revision, change.closing, change.routers
        self.directory = change.directory or self.directory
        self.routes = _changed({} if change.is_whole else self.routes, change.routes)
        self.apps = _changed({} if change.is_whole else self.apps, change.apps)
        self.spent = _changed({} if change.is_whole else self.spent, change.spent)


def _differences(old: dict[str, Entry], new: dict[str, Entry]) -> dict[str, Entry | None]:
    """Return the entries of `new` that differ from `old`, and None for each key that is gone."""
    gone: dict[str, Entry | None] = dict.fromkeys(old.keys() - new.keys())
    return gone | {key: entry for key, entry in new.items() if old.get(key) != entry}


def _changed(old: dict[str, Entry], differences: dict[str, Entry | None]) -> dict[str, Entry]:
    """Return `old` with `differences` applied. A None removes its key."""
    if not differences:
        return old
    return {key: entry for key, entry in (old | differences).items() if entry is not None}
