"""The aliases that commands have set, with what each was before."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from aviary.config.service import Directory
from aviary.errors import NameTaken, NotFound, SetupError
from aviary.service.audit import AuditLog
from aviary.service.documents import Content, Document, DocumentFile
from aviary.service.models.names import check_interchangeable, purposes_of
from aviary.service.models.table import ModelTable
from aviary.service.suggestions import unknown_name_message
from aviary.storage.store import Store

Shares = dict[str, float]  # By model.


class KeptAliases(Content):
    aliases: dict[str, Shares] = Field(default_factory=dict)
    before: dict[str, Shares] = Field(default_factory=dict)  # Empty shares leave a name to the models' files.

    def with_alias(self, name: str, shares: Shares) -> "KeptAliases":
        """Return a copy in which the alias `name` splits traffic by `shares`, a weight for each model.

        Its old shares are kept for a rollback. Empty shares remove it.
        """
        if shares == (old := self.aliases.get(name, {})):
            return self
        aliases = {alias: models for alias, models in (self.aliases | {name: shares}).items() if models}
        return self.changed(aliases=aliases, before=self.before | {name: old})


class Aliases:
    def __init__(
        self, store: Store, table: ModelTable, audit: AuditLog, on_change: Callable[[], None]
    ) -> None:
        file = DocumentFile(store, "aliases.json", KeptAliases, first_version="aliases.json")
        self.document = Document(KeptAliases, file, on_change)
        self._table, self._audit = table, audit

    def describe(self) -> list[dict[str, Any]]:
        """List each alias as JSON, with its running models' traffic shares and those that are not running.

        Its `source` says whether a command or a model file set it.
        """
        directory, configs = Directory(aliases=self.document.content.aliases), self._table.configs
        serving = directory.serving_aliases(configs)
        return [
            {
                "name": name,
                "models": serving.get(name, {}),
                "missing": sorted(shares.keys() - serving.get(name, {}).keys()),
                "source": "command" if name in directory.aliases else "model file",
            }
            for name, shares in directory.all_aliases(configs).items()
        ]

    async def set(self, name: str, shares: Mapping[str, float], actor: str) -> None:
        """Point an alias at models, each with its share of the requests, and audit that."""
        self._check(name, shares)
        await self.document.change(lambda kept: kept.with_alias(name, dict(shares)))
        self._audit.note(actor, "alias.set", name, {"models": dict(shares)})

    async def remove(self, name: str, actor: str) -> None:
        """Delete an alias that a command has set, and audit that."""

        def remove_alias(kept: KeptAliases) -> KeptAliases:
            """Return the stored aliases without this one. Raise if it is not among them."""
            if name in kept.aliases:
                return kept.with_alias(name, {})
            if any(name in config.aliases for config in self._table.configs):
                raise SetupError(f"The alias {name!r} comes from a model file. Remove it there.")
            raise NotFound(unknown_name_message("alias", name, kept.aliases))

        await self.document.change(remove_alias)
        self._audit.note(actor, "alias.remove", name)

    async def roll_back(self, name: str, actor: str) -> None:
        """Give an alias the models that it had before its last change."""
        before = self.document.content.before[name]
        if not before and not any(name in config.aliases for config in self._table.configs):
            raise SetupError(
                f"The alias {name!r} has had no other models. `aviary alias --remove` removes it."
            )
        self._check(name, before)
        await self.document.change(lambda kept: kept.with_alias(name, before))
        self._audit.note(actor, "alias.rollback", name, {"models": before})

    def _check(self, name: str, shares: Mapping[str, float]) -> None:
        """Refuse an alias that is a model's id, or whose models are unknown or differ in task."""
        purposes = purposes_of(self._table.versions)
        if name in purposes:
            raise NameTaken(f"{name!r} is a model's own id. Give the alias another name.")
        check_interchangeable(f"The alias {name!r}", shares, purposes)
