"""The commands that manage a service. The CLI, the admin routes and a Serve config all send these.

A command is plain data, so it can cross to the service's process, and its type says what it returns.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import psutil

from aviary.cluster.version import ModelVersion
from aviary.config.adapter_names import any_adapter_of, split_adapter_id
from aviary.config.schema import ModelConfig
from aviary.config.service import ApiKey, Team
from aviary.errors import InvalidRequest, ModelNotFound, SetupError
from aviary.service.accounts.keys import describe_key
from aviary.service.accounts.usage_index import UsageFilter
from aviary.service.models.kept import KeptModels
from aviary.service.models.models import Applied
from aviary.service.suggestions import unknown_name_message

if TYPE_CHECKING:
    from aviary.service.core import Service

Json = dict[str, Any]
Result = TypeVar("Result")
Watcher = Callable[[Json], None]  # A callback that is given the service's status periodically.

_WATCH_S = 0.25


class Command(Generic[Result]):
    IS_QUERY: ClassVar[bool] = False  # A query changes nothing, so it can safely be sent again.

    async def send_to(self, service: "Service", actor: str) -> Result:
        """Run the command in the service's own process. `actor` says who asks, for the audit log."""
        return await service.carry_out(lambda: self.run(service, actor), is_query=self.IS_QUERY)

    async def run(self, service: "Service", actor: str) -> Result:
        """Do the command's work. Callers use `send_to`."""
        raise NotImplementedError


class Query(Command[Result]):
    IS_QUERY = True


class Control(Protocol):
    """A blocking connection to a running service: through Ray, a local socket or the admin routes."""

    def run(self, command: Command[Result]) -> Result:
        """Send a command to the service, and return its result."""

    def shut_down(self, drain_s: float | None) -> None:
        """Let requests finish for up to `drain_s` seconds, and end the service.

        Each model's graceful shutdown timeout is both the upper limit and the value for None.
        """


@dataclass(frozen=True)
class GetStatus(Query[Json]):
    async def send_to(self, service: "Service", actor: str) -> Json:
        """Return the service's status, even while it is still starting."""
        return service.status()


@dataclass(frozen=True)
class ListVersions(Query[tuple[ModelVersion, ...]]):
    """Returns the running versions, without their credentials."""

    async def send_to(self, service: "Service", actor: str) -> tuple[ModelVersion, ...]:
        """Return the running versions without their credentials, even while the service starts."""
        return tuple(
            ModelVersion(config=version.config, footprint=version.footprint)
            for version in service.table.versions
        )


@dataclass(frozen=True)
class ListModels(Query[list[Json]]):
    async def run(self, service: "Service", actor: str) -> list[Json]:
        """Return each running model's id, public config and status."""
        status = service.table.describe(service.deployer.waiting())
        return [
            {"id": config.model_id, "config": config.public()} | status[config.model_id]
            for config in service.table.configs
        ]


@dataclass(frozen=True)
class StartModels(Command[Applied]):
    """Starts a service's first models, and adds `kept` to its list."""

    versions: tuple[ModelVersion, ...]
    kept: KeptModels

    async def run(self, service: "Service", actor: str) -> Applied:
        """Start the service's first models, and store its list of them."""
        return await service.models.start(self.versions, self.kept, actor)


@dataclass(frozen=True, kw_only=True)
class ApplyModels(Command[Applied]):
    configs: tuple[ModelConfig, ...]
    force: bool = False
    prune: bool = False
    dry_run: bool = False
    credentials: dict[str, str] = field(default_factory=dict, repr=False)  # For the weights' sources.

    async def run(self, service: "Service", actor: str) -> Applied:
        """Add, update or roll over models to match the configs, and with `prune` remove the others."""
        options = {"force": self.force, "prune": self.prune, "dry_run": self.dry_run}
        return await service.models.apply_files(self.configs, actor, credentials=self.credentials, **options)


@dataclass(frozen=True)
class RemoveModels(Command[Applied]):
    models: tuple[str, ...]

    async def run(self, service: "Service", actor: str) -> Applied:
        return await service.models.remove(self.models, actor)


@dataclass(frozen=True)
class RollBack(Command[Applied]):
    """Gives a model, or else an alias, what it had before its last change."""

    name: str
    credentials: dict[str, str] = field(default_factory=dict, repr=False)

    async def run(self, service: "Service", actor: str) -> Applied:
        """Restore the named model's previous version, or else the alias's previous models."""
        aliases = service.aliases.document.content.before
        if self.name in service.table.entries:
            return await service.models.roll_back(self.name, actor, self.credentials)
        if self.name not in aliases:
            raise ModelNotFound(
                unknown_name_message("model or alias", self.name, {*service.table.entries, *aliases})
            )
        await service.aliases.roll_back(self.name, actor)
        return Applied({self.name: "updated"})


@dataclass(frozen=True)
class AddKey(Command[Json]):
    key: ApiKey

    def __post_init__(self) -> None:
        """Refuse a key that has already expired."""
        if self.key.has_expired:
            raise InvalidRequest(
                f"The key would expire in the past, at {self.key.expires}. Give a later day."
            )

    async def run(self, service: "Service", actor: str) -> Json:
        """Store the key, and return its description. Refuse an admin's secret, or an unknown model name."""
        if self.key.digest in (service.settings.admin_digest, service.settings.admin_read_digest):
            raise SetupError("An admin credential cannot be an API key too. Choose another key.")
        _check_model_names(service, self.key.models)
        await service.accounts.keys.add(self.key, actor)
        return describe_key(self.key)


@dataclass(frozen=True)
class RevokeKey(Command[None]):
    name: str

    async def run(self, service: "Service", actor: str) -> None:
        await service.accounts.keys.revoke(self.name, actor)


@dataclass(frozen=True)
class ListKeys(Query[list[Json]]):
    async def run(self, service: "Service", actor: str) -> list[Json]:
        await service.deployer.collect()
        return service.accounts.list_keys()


@dataclass(frozen=True)
class SetTeam(Command[None]):
    team: Team
    must_be_new: bool = False

    async def run(self, service: "Service", actor: str) -> None:
        """Check the team's model names, and create or replace it."""
        _check_model_names(service, self.team.models)
        await service.accounts.keys.set_team(self.team, actor, must_be_new=self.must_be_new)


@dataclass(frozen=True)
class RemoveTeam(Command[None]):
    name: str

    async def run(self, service: "Service", actor: str) -> None:
        await service.accounts.keys.remove_team(self.name, actor)


@dataclass(frozen=True)
class ListTeams(Query[list[Json]]):
    async def run(self, service: "Service", actor: str) -> list[Json]:
        await service.deployer.collect()
        return service.accounts.list_teams()


@dataclass(frozen=True)
class SetAlias(Command[None]):
    name: str
    shares: dict[str, float]

    async def run(self, service: "Service", actor: str) -> None:
        await service.aliases.set(self.name, self.shares, actor)


@dataclass(frozen=True)
class RemoveAlias(Command[None]):
    name: str

    async def run(self, service: "Service", actor: str) -> None:
        await service.aliases.remove(self.name, actor)


@dataclass(frozen=True)
class ListAliases(Query[list[Json]]):
    async def run(self, service: "Service", actor: str) -> list[Json]:
        return service.aliases.describe()


@dataclass(frozen=True)
class ReadUsage(Query[str]):
    """Returns the rows as JSON text, which no event loop then has to build or copy row by row."""

    wanted: UsageFilter

    async def run(self, service: "Service", actor: str) -> str:
        """Collect the routers' latest usage, and return the matching rows as a JSON array."""
        await service.deployer.collect()
        return await service.accounts.ledger.query(self.wanted)


@dataclass(frozen=True)
class ReadSpent(Query[list[Json]]):
    """Returns what each of some keys' or teams' accounts has spent this month."""

    accounts: tuple[str, ...]

    async def run(self, service: "Service", actor: str) -> list[Json]:
        """Return each account's tokens and cost for this month."""
        return list(map(service.accounts.describe_spent, self.accounts))


@dataclass(frozen=True)
class ReadAudit(Query[list[Json]]):
    limit: int
    after: str = ""

    async def run(self, service: "Service", actor: str) -> list[Json]:
        """Return up to `limit` audit entries, newest first, from after the id `after`."""
        return await service.audit.read(self.after, self.limit)


@dataclass(frozen=True)
class ReadLogs(Query[tuple[int, list[str]]]):
    """Returns a model's latest lines, and before them what to pass as `after` next time."""

    model: str
    limit: int
    after: int = 0

    async def run(self, service: "Service", actor: str) -> tuple[int, list[str]]:
        """Return the next cursor, and the log lines of the model and its adapters."""
        entry = service.table.entries.get(self.model)
        mark, lines = service.history.read(
            entry.version.config.served_ids if entry else [self.model], self.after, self.limit
        )
        served = [name for config in service.table.configs for name in config.served_ids]
        if not (lines or self.after or self.model in served):
            raise ModelNotFound(unknown_name_message("model", self.model, served))
        return mark, lines


@dataclass(frozen=True)
class Drain(Command[None]):
    """Refuses new requests and waits for the others. With `then_stop`, the service then ends itself."""

    timeout_s: float | None
    then_stop: bool = False

    async def send_to(self, service: "Service", actor: str) -> None:
        """Drain the service, even while it starts, and with `then_stop` shut it down."""
        if service.is_open:
            service.audit.note(actor, "service.stop", service.settings.service_name or "")
        await service.drain(self.timeout_s)
        if self.then_stop:
            service.deployer.shut_down()


def local_actor() -> str:
    """Return "user NAME" for this process's OS user, as the author of a change in the audit log."""
    return f"user {psutil.Process().username()}"


def run_watching(control: Control, command: Command[Result], watch: Watcher) -> Result:
    """Run a command and return its result, calling `watch` with the service's status as it goes."""
    result: Future[Result] = Future()

    def run() -> None:
        """Run the command, and put its result or its error into the future."""
        try:
            result.set_result(control.run(command))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would hold up Ctrl-C.
    while not wait([result], _WATCH_S).done:
        watch(control.run(GetStatus()))
    if not result.exception():
        watch(control.run(GetStatus()))
    return result.result()


def _check_model_names(service: "Service", names: tuple[str, ...] | None) -> None:
    """Raise SetupError if one of `names` is neither a model, an adapter nor an alias."""
    configs = [*service.table.configs, *service.models.document.content.serving.values()]
    known = {name for config in configs for name in config.served_ids}
    known |= service.directory.all_aliases(configs).keys()
    bases = {config.model_id for config in configs if config.engine_config.lora_source}
    known |= set(map(any_adapter_of, bases))
    if unknown := [
        name for name in names or () if name not in known and split_adapter_id(name)[0] not in bases
    ]:
        raise SetupError(f"models: {unknown_name_message('model or alias', unknown[0], known)}")
