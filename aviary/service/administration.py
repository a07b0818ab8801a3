"""One for each service, in its coordinator or its embedded process. Use it from one event loop."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from aviary.config.schema import ModelConfig
from aviary.config.service import ApiKey, Directory
from aviary.errors import BudgetSpent, ModelNotFound, SetupError
from aviary.service.history import History
from aviary.service.kept import KeptAliases, KeptKey, KeptKeys, KeptModels
from aviary.service.usage import Ledger, Usage, today
from aviary.storage.store import Damaged, StorageError, Store
from aviary.storage.stores import open_store

logger = logging.getLogger(__name__)

COMMANDS = frozenset(
    {"add_key", "revoke_key", "list_keys", "set_alias", "list_aliases", "usage", "logs"}
    | {"keep_models", "version_before", "is_on_demand"}
)
_SAVE_S = 2


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Administration:
    _store: Store
    _ledger: Ledger | None = None

    def __init__(
        self, configs: Callable[[], Collection[ModelConfig]], on_change: Callable[[], None] = lambda: None
    ) -> None:
        """`configs` gives the models that are being served."""
        self.directory, self.history = Directory(), History()
        self._configs, self._on_change = configs, on_change
        self._keys, self._aliases, self._models = KeptKeys(), KeptAliases(), KeptModels()
        self._keeps_models = False
        self._changing, self._saving_usage = asyncio.Lock(), asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None

    async def open(self, location: str, *, keeps_models: bool) -> None:
        """The first call counts. A Serve config has its own list of models, so those are not kept."""
        async with self._changing:
            if self._ledger:
                return
            store = self._store = await asyncio.to_thread(open_store, location)
            ledger = Ledger(store)
            try:
                self._keys = await asyncio.to_thread(KeptKeys.read, store)
            except StorageError as error:
                # Keys may lie in it, and without them the service would be open. A folder that cannot be
                # read was never written.
                if isinstance(error, Damaged) or location.startswith("s3://"):
                    raise SetupError(f"The service's keys cannot be read: {error}") from None
            try:
                self._aliases = await asyncio.to_thread(KeptAliases.read, store)
                ledger.count_spent(await asyncio.to_thread(ledger.read, today()[:7], today()))
                self._models = (
                    await asyncio.to_thread(KeptModels.read, store) if keeps_models else self._models
                )
            except StorageError as error:
                logger.error("Aliases, usage or models could not be read: %s", error)
            self._ledger, self._keeps_models = ledger, keeps_models
            self._publish()

    async def obey(self, command: str, *arguments: Any) -> Any:
        assert command in COMMANDS
        if not self._ledger:
            raise SetupError("The service is still starting. Try again in a moment.")
        return await getattr(self, command)(*arguments)

    async def add_key(self, key: ApiKey) -> None:
        async with self._changing:
            keys = (
                await asyncio.to_thread(KeptKeys.read, self._store)
            ).keys  # Another service may share them.
            if any(each.name == key.name and not each.revoked for each in keys):
                raise SetupError(
                    f"There is already a key named {key.name!r}. Revoke it, or choose another name."
                )
            await self._set_keys(*keys, KeptKey(**key.model_dump(exclude_unset=True), created=_now()))

    async def revoke_key(self, name: str) -> None:
        async with self._changing:
            keys = (await asyncio.to_thread(KeptKeys.read, self._store)).keys
            if not (found := [key for key in keys if key.name == name and not key.revoked]):
                raise SetupError(
                    f"There is no key named {name!r}. `aviary keys list` shows them. "
                    "To revoke one of the key file's, delete it there."
                )
            await self._set_keys(
                *(key.model_copy(update={"revoked": _now()}) if key in found else key for key in keys)
            )

    async def list_keys(self) -> list[dict[str, Any]]:
        return [
            key.model_dump(mode="json", exclude={"digest"})
            | {"state": "revoked" if key.revoked else "expired" if key.has_expired else "active"}
            | {"tokens_this_month": self._spent(key)}
            for key in self._keys.keys
        ]

    async def set_alias(self, name: str, shares: dict[str, float]) -> None:
        """With no shares, remove it."""
        served = {each for config in self._configs() for each in config.served_ids}
        if name in served and shares:
            raise SetupError(f"{name!r} is a model's own id. Give the alias another name.")
        if unknown := sorted(shares.keys() - served):
            raise ModelNotFound(
                f"There is no model {unknown[0]!r}. The models are: {', '.join(sorted(served))}."
            )
        async with self._changing:
            aliases = (await asyncio.to_thread(KeptAliases.read, self._store)).aliases
            if not shares and name not in aliases:
                raise SetupError(
                    f"There is no alias {name!r} to remove. One from a model file is removed there."
                )
            kept = KeptAliases(aliases={each: own for each, own in (aliases | {name: shares}).items() if own})
            await asyncio.to_thread(kept.write, self._store)
            self._aliases = kept
            self._publish()

    async def list_aliases(self) -> dict[str, Mapping[str, float]]:
        return self.directory.aliases_of(self._configs())

    async def keep_models(self, on_demand: bool) -> None:
        """The service has started, with the models that it now has."""
        models = self._models.model_copy(update={"on_demand": on_demand})
        for config in self._configs():
            models = models.with_model(config)
        await self._set_models(models.with_only({config.model_id for config in self._configs()}))

    async def note_model(self, model: str, config: ModelConfig | None) -> None:
        """It has been applied, or with None removed."""
        models = self._models
        await self._set_models(
            models.with_model(config) if config else models.with_only(models.serving.keys() - {model})
        )

    async def version_before(self, model: str) -> ModelConfig:
        if model not in (running := [config.model_id for config in self._configs()]):
            raise ModelNotFound(
                f"There is no model {model!r}. The models are: {', '.join(running) or 'none'}."
            )
        if not (before := self._models.before.get(model)):
            raise SetupError(f"{model} has had no other version. Use `aviary apply` to give it one.")
        return before

    async def is_on_demand(self) -> bool:
        return self._models.on_demand

    async def logs(self, model: str, after: int, most: int) -> tuple[int, list[str]]:
        ids = next((config.served_ids for config in self._configs() if config.model_id == model), [model])
        mark, lines = self.history.read(ids, after, most)
        if not (lines or after or any(model in config.served_ids for config in self._configs())):
            raise ModelNotFound(f"There is no model {model!r}. `aviary status` lists them.")
        return mark, lines

    async def usage(self, tenant: str | None, since: str, until: str) -> list[dict[str, Any]]:
        if not self._ledger:
            return []
        return self._ledger.rows(
            await asyncio.to_thread(self._ledger.read, since, until), since, until, tenant
        )

    def add_usage(self, usage: Usage) -> None:
        if usage and self._ledger:
            self._ledger.add(usage)
            self._saver = self._saver or asyncio.create_task(self._save_soon())

    def check_budget(self, key: ApiKey) -> None:
        if key.tokens_per_month and self._spent(key) >= key.tokens_per_month:
            raise BudgetSpent(
                f"This key has used its {key.tokens_per_month:,} tokens for the month, which ends in UTC.",
                headers={"x-should-retry": "false"},
            )

    async def save_usage(self) -> bool:
        """Return whether it could."""
        async with self._saving_usage:
            if not self._ledger or not (days := self._ledger.take_unsaved()):
                return True
            with suppress(StorageError):
                await asyncio.to_thread(self._ledger.write, days)
                return True
            self._ledger.keep_unsaved(days)
            return False

    async def _save_soon(self, wait_s: float = _SAVE_S) -> None:
        await asyncio.sleep(wait_s)
        self._saver = None
        if not await self.save_usage():
            logger.error("The usage could not be saved in the service's state. It will be tried again.")
            self._saver = self._saver or asyncio.create_task(self._save_soon(30 * _SAVE_S))

    def _spent(self, key: ApiKey) -> int:
        return self._ledger.spent(key.tenant) if self._ledger else 0

    async def _set_keys(self, *keys: KeptKey) -> None:
        await asyncio.to_thread((kept := KeptKeys(keys=keys)).write, self._store)
        self._keys = kept
        self._publish()

    async def _set_models(self, models: KeptModels) -> None:
        self._models = models
        if self._keeps_models:
            async with self._changing:
                try:
                    await asyncio.to_thread(self._models.write, self._store)
                except StorageError as error:
                    logger.error("The list of models could not be kept for the next start: %s", error)

    def _publish(self) -> None:
        active = (
            key.model_dump(exclude={"created", "revoked"}) for key in self._keys.keys if not key.revoked
        )
        self.directory = Directory(
            tuple(ApiKey(**key) for key in active), bool(self._keys.keys), self._aliases.aliases
        )
        self._on_change()
