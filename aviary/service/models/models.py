"""Reconciles a service's running models with their files, and stores the list of them."""

import asyncio
import logging
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import AviaryError, ModelNotFound, NotSaved, SetupError
from aviary.service.audit import AuditLog
from aviary.service.documents import Document, DocumentFile
from aviary.service.models.deployer import Deployer
from aviary.service.models.kept import KeptModels
from aviary.service.models.names import check_names
from aviary.service.models.rollouts import Outcome, Rollouts, refuse_taken_ids
from aviary.service.suggestions import unknown_name_message

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Applied:
    """The result of an apply, or in a dry run the plan for it."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)  # By model.
    errors: dict[str, str] = field(default_factory=dict)  # Why each failed model failed.
    unsaved: str = ""  # Why the changes are not in the state yet.
    unlisted: list[str] = field(default_factory=list)  # Models that stay, though the files do not have them.
    notes: list[str] = field(default_factory=list)

    def raise_failure(self) -> None:
        """Raise SetupError if any model failed, or NotSaved if the changes were not stored."""
        if self.errors:
            raise SetupError("\n".join(self.errors.values()))
        if self.unsaved:
            raise NotSaved(self.unsaved)


class Models:
    """Applies, removes and rolls back a service's models, and keeps their list in its state."""

    def __init__(
        self,
        deployer: Deployer,
        rollouts: Rollouts,
        file: DocumentFile[KeptModels] | None,
        audit: AuditLog,
        trace_folder: Path | None,
    ) -> None:
        """Create the manager of a service's models, whose list is kept in `file`, or with None in memory."""
        self.document = Document(KeptModels, file, lambda: None)
        self._deployer, self._table, self._rollouts = deployer, deployer.table, rollouts
        self._audit, self._trace_folder = audit, trace_folder
        self._followed = KeptModels()  # The list as it was when this service last acted on it.
        self._own_apply_ids: set[str] = set()
        self._following: asyncio.Task[None] | None = None

    @property
    def known(self) -> list[str]:
        """The ids of the running models, and of those that are only in the stored list."""
        return list({**self._table.entries, **self.document.content.serving})

    async def start(self, versions: Sequence[ModelVersion], kept: KeptModels, actor: str) -> Applied:
        """Start a service's first models concurrently, and add them to its stored list of models.

        `kept` has the configs and rollback history to merge into that list, from which nothing is removed. A
        model that fails is reported in the result, not raised.
        """
        before, applied = self.document.content, Applied()
        await asyncio.gather(*(self._apply_one(version, applied, force=False) for version in versions))
        configs = [config for model, config in kept.serving.items() if model not in applied.errors]
        commits = kept.commits | {each.config.model_id: each.commits for each in versions if each.footprint}

        def merge(stored: KeptModels) -> KeptModels:
            """Return the stored model list with this start's models, rollback history and settings."""
            stored = stored.changed(
                before=kept.before | stored.before, commits_before=kept.commits_before | stored.commits_before
            )
            for config in configs:
                stored = stored.with_model(config, commits.get(config.model_id, {}))
            return stored.changed(on_demand=kept.on_demand, key_file=kept.key_file)

        if applied.outcomes or not applied.errors:
            try:
                await self.document.change_now_save_later(merge)
            except NotSaved as error:
                applied.unsaved = str(error)
        for config in configs:
            if config != (old := before.serving.get(config.model_id)):
                self._audit_apply(actor, "model.apply", "started", old, config)
        applied.unlisted = [
            model for model in self.known if model not in {*self._table.entries, *kept.serving}
        ]
        return applied

    async def apply_files(
        self,
        configs: Sequence[ModelConfig],
        actor: str,
        *,
        credentials: Mapping[str, str],
        force: bool = False,
        prune: bool = False,
        dry_run: bool = False,
    ) -> Applied:
        """Preflight the configs, and then add, update or roll over models to match them.

        `prune` removes all other models, `force` restarts unchanged ones, and `dry_run` returns only the
        plan.
        """
        if self.document.content.on_demand:
            configs = [config.as_on_demand() for config in configs]
        unlisted = sorted({*self.known} - {config.model_id for config in configs})
        leaving = unlisted if prune else []
        preflight = await self._deployer.preflight(configs, self._running_except(leaving), credentials, {})
        if dry_run:
            self._check(preflight.versions, leaving)
            plan = self._rollouts.plan
            outcomes = {version.config.model_id: plan(version, force=force) for version in preflight.versions}
            applied = Applied(outcomes | dict.fromkeys(leaving, "removed"))
        else:
            applied = await self.apply(preflight.versions, actor, force=force, leaving=leaving)
        applied.notes, applied.unlisted = preflight.notes, [] if prune else unlisted
        return applied

    async def apply(
        self,
        versions: Sequence[ModelVersion],
        actor: str,
        *,
        force: bool = False,
        leaving: Collection[str] = (),
        action: str = "model.apply",
    ) -> Applied:
        """Roll out the versions, store and audit them, and return each model's outcome or error.

        The `leaving` models are removed afterwards if no version failed, or beforehand if the new versions
        need their ids or resources.
        """
        self._check(versions, leaving)
        applied = Applied()

        async def apply_and_keep(version: ModelVersion) -> None:
            """Roll out one version, and if that changed anything, audit it and add it to the stored list."""
            model, entries = version.config.model_id, self._table.entries
            old = entries[model].version if model in entries else None
            outcome = await self._apply_one(version, applied, force=force)
            if outcome and outcome != "unchanged":
                self._audit_apply(actor, action, outcome, old.config if old else None, version.config)
                if old and outcome != "rolled over":
                    version = old.with_config(version.config)  # Its workers, and so its commits, stay.
                await self._keep(version, old, applied)

        if leaving and await self._must_remove_first(leaving, versions):
            await self._remove_all(leaving, actor, applied)
        # Rollovers go one at a time, since each needs room for two versions.
        replacements = [each for each in versions if each.config.model_id in self._table.entries]
        await asyncio.gather(*(apply_and_keep(each) for each in versions if each not in replacements))
        for version in replacements:
            await apply_and_keep(version)
        if not applied.errors:
            await self._remove_all(leaving, actor, applied)
        return applied

    async def remove(self, models: Collection[str], actor: str) -> Applied:
        """Drain and stop the models, and take them off the stored list.

        If one is unknown, raise ModelNotFound and remove none.
        """
        if unknown := [model for model in models if model not in self.known]:
            raise ModelNotFound(unknown_name_message("model", unknown[0], self.known))
        await self._remove_all(models, actor, applied := Applied())
        return applied

    async def roll_back(self, model: str, actor: str, credentials: Mapping[str, str]) -> Applied:
        """Apply a model's previous version again, at the commits that it had."""
        kept = self.document.content
        if not (config := kept.before.get(model)):
            raise SetupError(f"{model} has had no other version. Use `aviary apply` to give it one.")
        preflight = await self._deployer.preflight(
            [config], self._table.versions, credentials, kept.commits_before
        )
        has_moved = preflight.versions[0].commits != kept.commits.get(model, {})
        applied = await self.apply(preflight.versions, actor, force=has_moved, action="model.rollback")
        applied.notes = preflight.notes
        return applied

    def follow(self) -> None:
        """Repeat here, in the background, the model changes that other services made to the shared list."""
        is_busy = self._following and not self._following.done()
        if not is_busy and self._followed is not self.document.content:
            before, self._followed = self._followed, self.document.content
            self._following = asyncio.create_task(self._replay_changes(before, self._followed))

    def mark_followed(self) -> None:
        """Treat the stored model list as already applied, so that `follow` repeats only later changes."""
        self._followed = self.document.content

    async def _replay_changes(self, before: KeptModels, now: KeptModels) -> None:
        """Deploy and remove models here as another service did when it changed the shared list to `now`.

        A model that cannot be deployed is logged, not raised.
        """
        for model, apply_id in now.apply_ids.items():
            if apply_id == before.apply_ids.get(model) or apply_id in self._own_apply_ids:
                continue
            try:
                configs = [now.serving[model]]
                [version] = (
                    await self._deployer.preflight(configs, self._table.versions, {}, now.commits)
                ).versions
                has_moved = before.commits.get(model, version.commits) != version.commits
                was_forced = has_moved or configs == [before.serving.get(model)]
                await self._rollouts.apply(
                    replace(version, trace_folder=self._trace_folder), force=was_forced
                )
            except AviaryError as error:
                logger.error("Another service of this name applied %s, and this one cannot: %s", model, error)
        for model in before.serving.keys() - self.document.content.serving.keys():
            with suppress(ModelNotFound):
                await self._rollouts.remove(model)

    def _running_except(self, models: Collection[str]) -> list[ModelVersion]:
        return [version for version in self._table.versions if version.config.model_id not in models]

    def _check(self, versions: Sequence[ModelVersion], leaving: Collection[str]) -> None:
        """Refuse versions whose ids, aliases or fallbacks conflict with the models that will stay."""
        staying = self._running_except({*leaving, *(version.config.model_id for version in versions)})
        for version in versions:
            refuse_taken_ids(version.config, [other.config for other in staying])
        check_names(versions, staying)

    async def _must_remove_first(self, leaving: Collection[str], versions: Sequence[ModelVersion]) -> bool:
        """Return whether the new versions need the `leaving` models' ids, or have no room beside them."""
        configs = (config for config in self._table.configs if config.model_id in leaving)
        taken = {name for config in configs for name in config.served_ids}
        plans = ((version, self._rollouts.plan(version, force=False)) for version in versions)
        starting = [version for version, outcome in plans if outcome in ("added", "rolled over")]
        needs_ids = any(taken & {*version.config.served_ids} for version in starting)
        return needs_ids or not await self._deployer.has_room([version.demand() for version in starting])

    async def _apply_one(self, version: ModelVersion, applied: Applied, *, force: bool) -> Outcome | None:
        """Roll out one version, and record its outcome or error in `applied`. Return None if it failed."""
        model, traced = version.config.model_id, replace(version, trace_folder=self._trace_folder)
        try:
            applied.outcomes[model] = await self._rollouts.apply(traced, force=force)
        except SetupError as error:
            applied.errors[model] = str(error)
        return applied.outcomes.get(model)

    async def _keep(self, version: ModelVersion, old: ModelVersion | None, applied: Applied) -> None:
        """Store `version` in the list of models, with `old` for a rollback. `applied` notes a failed save."""
        self._own_apply_ids.add(apply_id := secrets.token_hex(8))

        def add(kept: KeptModels) -> KeptModels:
            """Return the stored list with the new version serving, and the old one before it."""
            # A list that is held in memory does not outlast its coordinator, as the running version does.
            known = (
                kept.with_model(old.config, old.commits)
                if old and old.config.model_id not in kept.serving
                else kept
            )
            return known.with_model(version.config, version.commits, apply_id)

        try:
            await self.document.change_now_save_later(add)
        except NotSaved as error:
            applied.unsaved = str(error)

    async def _remove_all(self, models: Collection[str], actor: str, applied: Applied) -> None:
        """Drain and stop the models, take them off the stored list, and record that in `applied`."""

        async def stop(model: str) -> None:
            """Drain and stop one model, if it is running."""
            with suppress(ModelNotFound):  # It is in the stored list, but not running.
                await self._rollouts.remove(model)

        if not (present := [model for model in dict.fromkeys(models) if model in self.known]):
            return
        stopping, self._followed = asyncio.gather(*map(stop, present)), self._followed.without(present)
        for model in present:
            applied.outcomes[model] = "removed"
            self._audit.note(actor, "model.remove", model)
        try:
            await self.document.change_now_save_later(lambda kept: kept.without(present))
        except NotSaved as error:
            applied.unsaved = str(error)
        await stopping

    def _audit_apply(
        self, actor: str, action: str, outcome: str, old: ModelConfig | None, new: ModelConfig
    ) -> None:
        """Write an audit entry with the changed keys, but not their values, which may be secrets."""
        changed = list(_changed_keys(old.model_dump(), new.model_dump())) if old else []
        details = {"outcome": outcome, "checkpoint": new.engine_config.checkpoint, "changed": changed}
        details |= {"url": new.remote.url} if new.is_remote else {}
        self._audit.note(actor, action, new.model_id, details)


def _changed_keys(old: dict[str, Any], new: dict[str, Any], section: str = "") -> Iterator[str]:
    """Yield the dotted keys whose values differ between two nested configs."""
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changed_keys(before, after, f"{section}{key}.")
        elif before != after:
            yield f"{section}{key}"
