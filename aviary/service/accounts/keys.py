"""The keys and teams of a service, from all their sources, and the commands that change them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from aviary.config.service import ApiKey, KeyFile, ServiceConfig, Team
from aviary.errors import NameTaken, NotFound, NotSaved, SetupError
from aviary.service.accounts.kept_keys import KeptKey, KeptKeys, keys_file, must_guard, now, unreadable_keys
from aviary.service.accounts.key_sources import KeySource
from aviary.service.audit import AuditLog
from aviary.service.documents import Document, has_documents
from aviary.service.suggestions import unknown_name_message
from aviary.storage.store import StorageError, Store

COMMAND, KEY_FILE, ENVIRONMENT = "command", "key file", "environment"  # Where a key or a team comes from.


def describe_key(key: ApiKey) -> dict[str, Any]:
    """Return a key's id and settings as JSON, without the digest of its secret."""
    return {"id": key.tenant} | key.model_dump(mode="json", exclude={"digest", "team_quota"})


class Keys:
    def __init__(self, store: Store, audit: AuditLog, on_change: Callable[[], None]) -> None:
        """Create an empty set of keys over `store`. `on_change` runs whenever they are recomputed."""
        self.is_guarded = False  # Once a running service requires keys, it never stops requiring them.
        self.active: tuple[ApiKey, ...] = ()
        self.document = Document(KeptKeys, keys_file(store), self._publish)
        self._sources: dict[str, KeySource] = {}  # By the Serve app, or the command, that gave them.
        self._store, self._audit, self._on_change = store, audit, on_change
        self._teamless: list[ApiKey] = []
        self._was_read = False

    @property
    def mistakes(self) -> list[str]:
        """The errors in the key files, and the keys that are refused for an unknown team."""
        unknown_teams = [
            f"The key {key.label!r} is refused: {unknown_name_message('team', str(key.team), self.teams())}"
            for key in self._teamless
        ]
        return [source.mistake for source in self._sources.values() if source.mistake] + unknown_teams

    async def guard(self, settings: ServiceConfig) -> None:
        """Load the stored API keys, and decide whether requests need one. If so, store that for later starts.

        Raise SetupError if the keys cannot be read at the first call, or if the service would be exposed to a
        network without keys by accident.
        """
        try:
            await self.document.load()
        except StorageError as error:
            if not self._was_read:  # Otherwise the service is running, and has its last good keys.
                raise unreadable_keys(error, settings) from None
        self._was_read = True
        self.is_guarded = self.is_guarded or must_guard(settings, self.document.content)
        self._publish()
        if self.is_guarded and not self.document.content.is_guarded:
            await self._record_guard()

    async def attach(self, owner: str, settings: ServiceConfig) -> None:
        """Add the keys of the environment and the key file in `settings`, replacing `owner`'s earlier ones.

        An owner is the Serve app, or the `aviary run`, whose routers were started with them.
        """
        source = KeySource(settings)
        if owner in self._sources and self._sources[owner].origin == source.origin:  # A router has restarted.
            return
        if source.path:
            await asyncio.to_thread(source.read)
        self._sources[owner] = source
        self._publish()

    def detach(self, owner: str) -> None:
        """Remove the keys that `attach` added for an owner."""
        self._sources.pop(owner, None)
        self._publish()

    async def read_key_files(self) -> None:
        """Reload the key files that have changed, and note their edits in the audit log."""
        for source in [source for source in self._sources.values() if source.has_changed()]:
            before = source.file
            await asyncio.to_thread(source.read)
            self._audit_edit(f"key file {source.path}", before, source.file)
            self._publish()

    def listed(self) -> Iterator[tuple[ApiKey, str]]:
        """Yield every API key, revoked ones too, with its source: "command", "environment" or "key file".

        Of two with the same secret, the later counts. An environment key is skipped if another source has it,
        so that it cannot shed its limits. A revoked secret is not yielded again from another source.
        """
        kept = self.document.content.keys
        revoked = {key.digest for key in kept if key.revoked}
        filed = [key for source in self._sources.values() for key in source.file.keys]
        described = {key.digest for key in (*kept, *filed)}
        yield from ((key, COMMAND) for key in kept)
        for source in self._sources.values():
            yield from ((key, ENVIRONMENT) for key in source.environment_keys if key.digest not in described)
        yield from ((key, KEY_FILE) for key in filed if key.digest not in revoked)

    def teams(self) -> dict[str, tuple[Team, str]]:
        """Return each team by name, with its source: "command", or "key file", which wins if both have it."""
        kept = {team.name: (team, COMMAND) for team in self.document.content.teams}
        files = (team for source in self._sources.values() for team in source.file.teams)
        return kept | {team.name: (team, KEY_FILE) for team in files}

    async def add(self, key: ApiKey, actor: str) -> None:
        """Store a new key, and audit that. Refuse a secret or a name in use, or an unknown team."""
        new = KeptKey(**key.model_dump(exclude_unset=True), created=now())
        started_with = [other for other, source in self.listed() if source != COMMAND]
        file_teams = [name for name, (_, source) in self.teams().items() if source == KEY_FILE]

        def add_key(kept: KeptKeys) -> KeptKeys:
            """Return the stored keys with the new one added, after checking it against them."""
            if new in kept.keys:  # A bucket's client has repeated a write whose answer was lost.
                return kept
            if any(other.digest == new.digest for other in (*kept.keys, *started_with)):
                raise NameTaken("That secret is already a key, or was one. Choose another.")
            if any(other.name == new.name and not is_revoked(other) for other in (*kept.keys, *started_with)):
                raise NameTaken(
                    f"There is already a key named {new.name!r}. Revoke it, or choose another name."
                )
            if new.team and new.team not in (teams := [*file_teams, *(team.name for team in kept.teams)]):
                raise SetupError(unknown_name_message("team", new.team, teams))
            return kept.changed(keys=(*kept.keys, new), is_guarded=True)

        await self.document.change(add_key)
        self._audit.note(actor, "key.add", key.label, describe_key(key))

    async def revoke(self, name: str, actor: str) -> None:
        """Revoke the stored API key of this name, and record that in the audit log.

        The key stops working at once, even if saving fails, which raises NotSaved. A key from the environment
        or a key file cannot be revoked here.
        """
        revoked_at, ids = now(), set[str]()
        elsewhere = {key.label: source for key, source in self.listed() if source != COMMAND}

        def revoke_key(kept: KeptKeys) -> KeptKeys:
            """Return the stored keys with the named one marked as revoked."""
            live = {key.label: key for key in kept.keys if not key.revoked}
            if name not in live and name in elsewhere:
                raise SetupError(f"The key {name!r} comes from the {elsewhere[name]}. Delete it there.")
            if name not in live:
                raise NotFound(unknown_name_message("key named", name, live))
            ids.add(live[name].tenant)
            revoked = live[name].model_copy(update={"revoked": revoked_at})
            return kept.changed(keys=tuple(revoked if key is live[name] else key for key in kept.keys))

        try:
            await self.document.change_now_save_later(revoke_key)
        except NotSaved as error:
            raise NotSaved(f"The key {name!r} is refused from now on. {error}") from None
        finally:
            for key_id in ids:
                self._audit.note(actor, "key.revoke", name, {"id": key_id})

    async def set_team(self, team: Team, actor: str, *, must_be_new: bool) -> None:
        """Store a team, and audit that. With `must_be_new`, refuse a name that is taken."""
        self._refuse_key_files_team(team.name)

        def put_team(kept: KeptKeys) -> KeptKeys:
            """Return the stored teams with this one added or replaced."""
            others = tuple(other for other in kept.teams if other.name != team.name)
            if must_be_new and len(others) < len(kept.teams):
                raise NameTaken(
                    f"There is already a team named {team.name!r}. Change it, or choose another name."
                )
            return kept.changed(teams=(*others, team))

        await self.document.change(put_team)
        self._audit.note(actor, "team.set", team.name, team.model_dump(mode="json", exclude_none=True))

    async def remove_team(self, name: str, actor: str) -> None:
        """Delete a stored team that has no live keys, and audit that."""
        self._refuse_key_files_team(name)
        started_with = [key for key, source in self.listed() if source != COMMAND]

        def remove(kept: KeptKeys) -> KeptKeys:
            """Return the stored teams without this one. Raise if it is unknown or still has keys."""
            if name not in (names := [team.name for team in kept.teams]):
                raise NotFound(unknown_name_message("team", name, names))
            keys = (*kept.keys, *started_with)
            if members := [key.label for key in keys if key.team == name and not is_revoked(key)]:
                raise NameTaken(f"The team {name!r} still has the key {members[0]!r}. Revoke its keys first.")
            return kept.changed(teams=tuple(team for team in kept.teams if team.name != name))

        await self.document.change(remove)
        self._audit.note(actor, "team.remove", name)

    async def _record_guard(self) -> None:
        """Store that API keys are required, so that a later start on this storage is not unauthenticated.

        If that cannot be saved, raise SetupError, unless the storage has no documents to protect.
        """
        try:
            await self.document.change_now_save_later(lambda kept: kept.changed(is_guarded=True))
        except NotSaved:
            if await asyncio.to_thread(has_documents, self._store):
                raise SetupError(
                    "The state cannot record that this service has keys, so a later start could be open: "
                    f"{self.document.problems[0]} Make room there, or choose a --state that can be written."
                ) from None

    def _refuse_key_files_team(self, name: str) -> None:
        """Raise NameTaken if the team comes from a key file, which commands cannot change."""
        with suppress(KeyError):
            if self.teams()[name][1] == KEY_FILE:
                raise NameTaken(f"The team {name!r} comes from the key file. Change it there.")

    def _audit_edit(self, actor: str, before: KeyFile, after: KeyFile) -> None:
        """Write an audit entry for each key and team that differs between two readings of a key file."""
        old_keys, new_keys = ({key.digest: key for key in file.keys} for file in (before, after))
        for digest, key in (old_keys | new_keys).items():
            if old_keys.get(digest) != new_keys.get(digest):
                action = "revoke" if digest not in new_keys else "change" if digest in old_keys else "add"
                self._audit.note(actor, f"key.{action}", key.label, describe_key(key))
        old_teams, new_teams = ({team.name: team for team in file.teams} for file in (before, after))
        for name, team in (old_teams | new_teams).items():
            if old_teams.get(name) != new_teams.get(name):
                action = "set" if name in new_teams else "remove"
                self._audit.note(
                    actor, f"team.{action}", name, team.model_dump(mode="json", exclude_none=True)
                )

    def _publish(self) -> None:
        """Recompute the usable API keys, `active`, from storage, environment and key files. Call `on_change`.

        Keys that are revoked, or whose team is unknown, are left out.
        """
        teams = self.teams()
        live = {key.digest: key for key, _ in self.listed() if not is_revoked(key)}.values()
        # Without its team, a key would escape that team's limits.
        self._teamless = [key for key in live if key.team and key.team not in teams]
        plain = (_plain(key) for key in live if not key.team or key.team in teams)
        self.active = tuple(key.in_team(teams[key.team][0]) if key.team else key for key in plain)
        self.is_guarded |= self.document.content.asks_for_keys
        self._on_change()


def is_revoked(key: ApiKey) -> bool:
    return isinstance(key, KeptKey) and key.revoked is not None


def _plain(key: ApiKey) -> ApiKey:
    """Return a key as a plain ApiKey, without a stored key's `created` and `revoked`."""
    return ApiKey.model_construct(
        **{name: getattr(key, name) for name in key.model_fields_set & {*ApiKey.model_fields}}
    )
