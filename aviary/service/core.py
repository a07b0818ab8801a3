"""The `Service`, which holds keys, budgets, aliases and models, on Ray or in an embedded process."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from aviary.config.service import Directory, ServiceConfig
from aviary.errors import SetupError
from aviary.service import documents, metrics
from aviary.service.accounts.accounts import Accounts
from aviary.service.accounts.key_sources import LOOK_S
from aviary.service.accounts.usage import COST_UNITS, Usage, User
from aviary.service.audit import AuditLog
from aviary.service.held_answers import HeldAnswers
from aviary.service.history import History
from aviary.service.metrics import Counters, Series
from aviary.service.models.aliases import Aliases
from aviary.service.models.deployer import Deployer
from aviary.service.models.kept import models_file
from aviary.service.models.models import Models
from aviary.service.models.rollouts import Rollouts
from aviary.service.periodic import repeat
from aviary.storage.store import StorageError, Store
from aviary.storage.stores import open_store

logger = logging.getLogger(__name__)

# A change is saved within _SAVE_S, and the other services of the state read it within _REFRESH_S.
_SAVE_S, _REFRESH_S = 1, 1.5

Result = TypeVar("Result")


class Service:
    """A service's control plane. Use it from one event loop, and call `open` before anything else."""

    settings: ServiceConfig
    accounts: Accounts
    aliases: Aliases
    audit: AuditLog
    models: Models
    _store: Store

    def __init__(self, url: str = "", trace_folder: Path | None = None) -> None:
        """Create an unopened service that is reached at `url`. Engines trace into `trace_folder`."""
        self.counters, self.history, self.held_answers = Counters(), History(), HeldAnswers()
        self.directory, self.is_open = Directory(), False
        self._url, self._trace_folder = url, trace_folder
        self._opening = asyncio.Lock()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._logged_problems: set[str] = set()
        self._early_usage: dict[User, Usage] = {}
        # Turns new connections away before a drain, so that a load balancer sends them elsewhere.
        self.stop_accepting: Callable[[], Awaitable[None]] | None = None

    def deploy_with(self, deployer: Deployer) -> None:
        """Attach the deployer, which runs the models on Ray or in this process, and create the rollouts.

        It is not a constructor argument, since the deployer needs the service.
        """
        self.deployer, self.table = deployer, deployer.table
        self.rollouts = Rollouts(deployer, self.counters)

    async def open(self, settings: ServiceConfig, owner: str | None) -> None:
        """Load the stored keys, aliases, usage and model list, and start the periodic work, the first time.

        Every call decides whether `settings` require API keys. With `owner`, the name of the Serve app that
        gave the settings, their keys are activated too.
        """
        async with self._opening:
            if not self.is_open:
                await self._assemble(settings)
            await self.accounts.keys.guard(settings)
            if owner is not None:
                await self.accounts.keys.attach(owner, settings)
            if not self.is_open:
                await self._begin_work()

    async def carry_out(self, work: Callable[[], Awaitable[Result]], *, is_query: bool) -> Result:
        """Run an admin command's `work`, and return its result. Raise SetupError before `open` has ended.

        Unless the command is read-only (`is_query`), it is shielded from cancellation, and afterwards the
        routers are updated and the audit log is saved.
        """
        if not self.is_open:
            raise SetupError("The service is still starting. Try again in a moment.")

        async def work_and_announce() -> Result:
            """Do the work, and however it ends, update the routers and save the audit log."""
            try:
                return await work()
            finally:
                await self.deployer.announce()
                await self.audit.save()

        return await (work() if is_query else asyncio.shield(self._keep(work_and_announce())))

    def record_usage(self, user: User, usage: Usage) -> None:
        """Add tokens and cost to the usage ledger and the team metrics. Before `open`, buffer them."""
        if not self.is_open:  # Routers report to a restarted coordinator before it has read the state.
            self._early_usage[user] = self._early_usage.get(user, Usage()).plus(usage)
        elif usage.requests:
            self.accounts.ledger.add(user, usage)
            model = self.table.counted_as(user.model)
            self.counters.add(metrics.TEAM_REQUESTS, model, usage.requests, user.team)
            self.counters.add(metrics.TEAM_TOKENS, model, usage.spend.tokens, user.team)
            self.counters.add(metrics.TEAM_COST, model, usage.cost / COST_UNITS, user.team)

    def release_claim(self, claim_id: str) -> None:
        """Free what a request had reserved of a budget. Its usage must have been recorded."""
        if self.is_open:
            self.accounts.budgets.release(claim_id)

    def problems(self) -> list[str]:
        """List what the operator should fix: damaged files, unsaved changes, and errors in key files."""
        return [*self._state_problems(), *self.accounts.keys.mistakes] if self.is_open else []

    def status(self) -> dict[str, Any]:
        """Return the status as `aviary status --json` shows it."""
        logs = {"kept_logs": str(self.settings.log_folder)} if self.is_open else {}
        models = self.table.describe(self.deployer.waiting())
        own = {"url": self._url, "needs_key": self.directory.is_guarded, "problems": self.problems()}
        return own | self.deployer.describe() | logs | {"models": models}

    async def totals(self) -> dict[Series, float]:
        """Collect the latest reports, and return the whole service's counters and gauges by series."""
        await self.deployer.collect()
        totals = Counters()
        totals.merge(self.counters.values)
        self.table.add_gauges(totals)
        if self.is_open:
            totals.add(metrics.STATE_PROBLEMS, metrics.WHOLE_SERVICE, len(self._state_problems()))
            totals.add(metrics.KEY_FILE_MISTAKES, metrics.WHOLE_SERVICE, len(self.accounts.keys.mistakes))
        return totals.take()

    async def save(self) -> None:
        """Write the unsaved usage, audit entries and log lines."""
        if self.is_open:
            await asyncio.gather(self.accounts.ledger.save(), self.audit.save(), self.history.save())

    async def drain(self, timeout_s: float | None) -> None:
        """Refuse new requests, wait for the others, and save what they used."""
        if self.stop_accepting and timeout_s != 0:
            await self.stop_accepting()
        await self.rollouts.drain_all(timeout_s)
        await self.deployer.collect()
        await self.save()

    def cancel_work(self) -> None:
        """Cancel the commands that are under way, and the periodic work."""
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        """Cancel the background work, and save what is unsaved."""
        self.cancel_work()
        if self.is_open:
            await self.save()
            self.accounts.ledger.close()

    async def _assemble(self, settings: ServiceConfig) -> None:
        """Open the state's store, and create the audit log, accounts, aliases and models over it."""
        store = self._store = await asyncio.to_thread(open_store, settings.state_location)
        audit, name = AuditLog(store, settings.service_name), settings.service_name
        self.settings, self.audit, self.accounts = settings, audit, Accounts(store, audit, self._publish)
        self.accounts.keys.is_guarded = self.directory.is_guarded
        self.aliases = Aliases(store, self.table, audit, self._publish)
        list_file = models_file(store, name) if name else None
        self.models = Models(self.deployer, self.rollouts, list_file, audit, self._trace_folder)

    async def _begin_work(self) -> None:
        """Read the stored state, mark the service as open, and start saving and reloading it periodically."""
        await self._refresh()
        await asyncio.to_thread(self.history.keep_in, self.settings.log_folder)
        self.models.mark_followed()
        self.is_open = True
        while self._early_usage:
            self.record_usage(*self._early_usage.popitem())
        self._log_problems()
        self._keep(repeat(LOOK_S, self.accounts.keys.read_key_files))
        self._keep(repeat(_SAVE_S, self.save, self._log_problems))
        self._keep(repeat(_REFRESH_S, self._refresh, self.models.follow))
        self._keep(asyncio.to_thread(self._store.remove_leftovers))

    def _keep(self, work: Awaitable[Result]) -> asyncio.Future[Result]:
        """Run work as a task that `cancel_work` can cancel, and return it."""
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _documents(self) -> tuple[documents.Document[Any], ...]:
        """Return the stored documents of API keys, aliases and the model list."""
        return self.accounts.keys.document, self.aliases.document, self.models.document

    async def _refresh(self) -> None:
        """Reload the usage, keys, aliases and model list, which services sharing the storage may change.

        A damaged file blocks no other.
        """
        stamps: dict[str, str] = {}
        with suppress(StorageError):  # Each document then finds the cause for itself.
            stamps = await asyncio.to_thread(self._store.stamps, documents.FOLDER)
        await asyncio.gather(
            self.accounts.ledger.refresh(), *(document.refresh(stamps) for document in self._documents())
        )

    def _state_problems(self) -> list[str]:
        """List the state's files that are damaged or cannot be saved."""
        in_documents = [problem for document in self._documents() for problem in document.problems]
        return [*in_documents, *self.accounts.ledger.problems, *self.audit.problems]

    def _log_problems(self) -> None:
        """Log each problem once, when it first appears."""
        problems = self.problems()
        for problem in problems:
            if problem not in self._logged_problems:
                logger.error("%s", problem)
        self._logged_problems = set(problems)

    def _publish(self) -> None:
        """Rebuild the snapshot of API keys and aliases in force, and send it to the routers."""
        keys = self.accounts.keys
        self.directory = Directory(keys.active, keys.is_guarded, self.aliases.document.content.aliases)
        self.deployer.publish()
