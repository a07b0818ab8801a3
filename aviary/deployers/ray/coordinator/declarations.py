"""Keeps the models in step with the Serve applications that list them.

A model's own Serve apps are made by the coordinator, so a Serve config neither restarts nor deletes them. An
edit reaches them as a rollover.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence

from aviary.cluster.version import ModelVersion
from aviary.deployers.ray.coordinator.registry import Declaration, Registry
from aviary.deployers.ray.table import Owner
from aviary.errors import SetupError
from aviary.service.core import Service


class Declarations:
    def __init__(self, service: Service, registry: Registry) -> None:
        self._service, self._registry = service, registry
        self._locks: defaultdict[Owner, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._entries: Counter[Owner] = Counter()
        # Each app's last failed build, and its error.
        self._failed_edits: dict[Owner, tuple[str, SetupError]] = {}

    def enter(self, owner: Owner, build: str) -> list[ModelVersion] | None:
        """Register a router's Serve app, and return the running models that stay whatever it now lists.

        Those are all but the ones that only this app has listed. Return None if its revision `build` has been
        applied already, so that a restarting router does not undo a later `aviary apply`.
        """
        known = self._registry.declared.get(owner, Declaration())
        self._record(owner, known)
        self._entries[owner] += 1
        if known.build == build:
            return None
        leaving = self._only_its_own(owner, known.models)
        return [version for version in self._service.table.versions if version.config.model_id not in leaving]

    async def declare(self, owner: Owner, build: str, versions: Sequence[ModelVersion]) -> None:
        """Deploy the models that the Serve app `owner` lists, and remove those that no app lists any more.

        `build` identifies the app's revision. One that is already applied does nothing. A failed update of a
        running app raises its error again, with no retry.
        """
        async with self._locks[owner]:
            known = self._registry.declared.get(owner, Declaration())
            if known.build == build:
                return
            # Serve starts a failed router again, and each try could stop a model that is serving.
            if (failed := self._failed_edits.get(owner)) and failed[0] == build:
                raise failed[1]
            wanted = frozenset(version.config.model_id for version in versions)
            # The app owns them even if the apply fails.
            self._record(owner, known._replace(models=known.models | wanted))
            leaving = self._only_its_own(owner, known.models - wanted)
            try:
                (await self._service.models.apply(versions, _actor(owner), leaving=leaving)).raise_failure()
            except SetupError as error:
                if known.build:
                    self._failed_edits[owner] = build, error
                raise
            self._record(owner, Declaration(build, wanted))
            self._registry.delays.pop(owner, None)

    def defer_start(self, owner: Owner, cause: str) -> bool:
        """Record, for the status, why a Serve app's first start failed, and return whether to retry it.

        A failed update of a running app is not retried, since its previous revision is still serving.
        """
        if self._service.table.is_closing or self._registry.declared.get(owner, Declaration()).build:
            return False
        self._registry.delays[owner] = cause
        return True

    async def withdraw(self, owner: Owner) -> None:
        """Forget a deleted Serve app, and remove those of its models that no other app lists."""
        entries, declared = self._entries[owner], self._registry.declared
        async with self._locks[owner]:
            if self._entries[owner] == entries and (
                leaving := self._only_its_own(owner, declared[owner].models)
            ):
                await self._service.models.apply([], _actor(owner), leaving=leaving)
            if self._entries[owner] == entries:  # Otherwise an app of that name has come meanwhile.
                del declared[owner]
                self._registry.delays.pop(owner, None)
            self._service.deployer.publish()

    def _record(self, owner: Owner, declaration: Declaration) -> None:
        """Store and publish the models and revision of a Serve app. Raise if the service is shutting down."""
        # A newcomer would be deleted with the rest. Serve tries it again.
        self._service.rollouts.refuse_if_closing()
        self._registry.declared[owner] = declaration
        self._service.deployer.publish()

    def _only_its_own(self, owner: Owner, models: frozenset[str]) -> frozenset[str]:
        """Return those of the model ids that no Serve app other than `owner` lists."""
        return models.difference(
            *(declaration.models for other, declaration in self._registry.declared.items() if other != owner)
        )


def _actor(owner: Owner) -> str:
    """Name a Serve app as the author of a change, for the audit log."""
    return f"Serve app {owner.app}"
