"""Keeps the models in step with the Serve applications that list them.

A model's own Serve apps are made by the coordinator, so a Serve config neither restarts nor deletes them. An
edit reaches them as a rollover.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from aviary.cluster.nodes import has_room_for
from aviary.cluster.version import ModelVersion
from aviary.deployers.ray.coordinator.registry import Declaration, Registry
from aviary.deployers.ray.coordinator.rollout import Rollouts
from aviary.deployers.ray.table import Owner
from aviary.errors import AviaryError, ModelNotFound, SetupError


class Declarations:
    def __init__(self, registry: Registry, rollouts: Rollouts, save: Callable[[], None]) -> None:
        self._registry, self._rollouts, self._save = registry, rollouts, save
        self._locks: defaultdict[Owner, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._entries: Counter[Owner] = Counter()
        self._failed_edits: dict[Owner, tuple[str, SetupError]] = {}  # With their builds.
        self.delays: dict[Owner, str] = {}  # Why an app has yet to start.

    def enter(self, owner: Owner, build: str, *, has_keys: bool) -> list[ModelVersion] | None:
        """Return the models that stay whatever it lists, or None if this build is applied already.

        So a router that restarts undoes nothing that `aviary apply` has done since.
        """
        known = self._registry.declared.get(owner, Declaration())
        self._record(owner, known._replace(has_keys=has_keys or known.has_keys))
        self._entries[owner] += 1
        if known.build == build:
            return None
        leaving = known.models - self._wanted_by_others(owner)
        return [entry.version for model, entry in self._registry.models.items() if model not in leaving]

    async def declare(
        self, owner: Owner, build: str, versions: Sequence[ModelVersion], *, has_keys: bool
    ) -> None:
        async with self._locks[owner]:
            known = self._registry.declared.get(owner, Declaration())
            if known.build == build:
                return
            # Serve starts a failed router again, and each try could stop a model that is serving.
            if (failed := self._failed_edits.get(owner)) and failed[0] == build:
                raise failed[1]
            wanted = frozenset(version.config.model_id for version in versions)
            self._record(owner, known._replace(models=known.models | wanted))  # Whichever way this ends.
            dropped = known.models - wanted
            if dropped and self._stand_in_the_way(dropped, versions):
                await self._remove(owner, dropped)
            applying = (self._rollouts.apply(version, force=False) for version in versions)
            errors = [
                e for e in await asyncio.gather(*applying, return_exceptions=True) if not isinstance(e, str)
            ]
            for error in errors:
                if not isinstance(error, AviaryError):
                    raise error
            if errors:
                failure = SetupError("\n".join(map(str, errors)))
                if known.build:
                    self._failed_edits[owner] = build, failure
                raise failure
            await self._remove(owner, dropped)
            self._record(owner, Declaration(build, wanted, has_keys))
            self.delays.pop(owner, None)

    def defer_start(self, owner: Owner, cause: str) -> bool:
        """Return whether to try a failed start again. An edit is not: the version before it serves on."""
        if self._registry.closing or self._registry.declared.get(owner, Declaration()).build:
            return False
        self.delays[owner] = cause
        return True

    async def withdraw(self, owner: Owner) -> None:
        """Its application has been deleted."""
        entries, declared = self._entries[owner], self._registry.declared
        async with self._locks[owner]:
            if self._entries[owner] == entries:
                await self._remove(owner, declared[owner].models)
            if self._entries[owner] == entries:  # Otherwise an app of that name has come meanwhile.
                del declared[owner]
                self.delays.pop(owner, None)
            self._save()

    def _record(self, owner: Owner, declaration: Declaration) -> None:
        self._rollouts.refuse_if_closing()  # A newcomer would be deleted with the rest. Serve tries it again.
        self._registry.declared[owner] = declaration
        self._save()
        self._registry.publish()

    def _wanted_by_others(self, owner: Owner) -> set[str]:
        others = (each for other, each in self._registry.declared.items() if other != owner)
        return {model for each in others for model in each.models}

    def _stand_in_the_way(self, dropped: frozenset[str], versions: Sequence[ModelVersion]) -> bool:
        """Otherwise they serve on until their successors are ready."""
        running = {model: entry.version.config for model, entry in self._registry.models.items()}
        taken = {name for model in dropped & running.keys() for name in running[model].served_ids}
        new = [version for version in versions if version.config != running.get(version.config.model_id)]
        demands = (each.demand() for each in new)
        return any(taken & {*each.config.served_ids} for each in new) or not has_room_for(*demands)

    async def _remove(self, owner: Owner, models: frozenset[str]) -> None:
        async def remove(model: str) -> None:
            with suppress(ModelNotFound):
                await self._rollouts.remove(model)

        await asyncio.gather(*map(remove, models - self._wanted_by_others(owner)))
