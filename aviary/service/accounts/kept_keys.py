"""The stored keys and teams that commands have made, and whether the state requires a key."""

import asyncio
from datetime import UTC, datetime

from aviary.addresses import is_loopback
from aviary.config.service import ApiKey, ServiceConfig, Team
from aviary.errors import SetupError
from aviary.service.audit import AuditLog
from aviary.service.documents import Content, DocumentFile
from aviary.storage.store import StorageError, Store


class KeptKey(ApiKey):
    created: str
    revoked: str | None = None


class KeptKeys(Content):
    keys: tuple[KeptKey, ...] = ()
    teams: tuple[Team, ...] = ()
    is_guarded: bool = False  # Some service has asked for keys on this state, wherever those came from.

    @property
    def asks_for_keys(self) -> bool:
        """Whether the stored state requires callers to send an API key."""
        return self.is_guarded or bool(self.keys)


def now() -> str:
    """Return the current time in ISO 8601, in UTC."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def keys_file(store: Store) -> DocumentFile[KeptKeys]:
    """Return the accessor of `keys.json` in `store`, which holds the API keys and teams made by command."""
    return DocumentFile(store, "keys.json", KeptKeys, first_version="keys.json")


def unreadable_keys(error: StorageError, settings: ServiceConfig) -> SetupError:
    """Return the error that stops a service from starting when its stored keys cannot be read."""
    return SetupError(
        f"The keys in {settings.state_location} cannot be read, so the service does not start: {error} "
        "To give up those keys, run `aviary keys reset`."
    )


def must_guard(settings: ServiceConfig, kept: KeptKeys) -> bool:
    """Return whether requests need a key. Raise if the service would be open to a network by accident."""
    if settings.has_keys or kept.asks_for_keys:
        return True
    if is_loopback(settings.host) or settings.allow_anonymous:
        return False
    if settings.admin_digest:  # Its keys are yet to be issued.
        return True
    raise SetupError(
        f"Anyone who can reach {settings.host} could use the models, since there are no keys. Set "
        "AVIARY_API_KEY or --api-keys, or if that is intended, --allow-anonymous (in a Serve config, "
        "`allow_anonymous: true`)."
    )


def read_kept_keys(settings: ServiceConfig, store: Store) -> KeptKeys:
    """Read the keys and teams from the state, or raise SetupError."""
    try:
        return keys_file(store).read()
    except StorageError as error:
        raise unreadable_keys(error, settings) from None


def check_access(settings: ServiceConfig, kept: KeptKeys) -> None:
    """Raise SetupError if the service would be exposed to a network without API keys by accident.

    Also raise if the stored state requires keys, but there is no key and no admin who could issue one.
    """
    if must_guard(settings, kept) and not (settings.has_keys or kept.keys or settings.admin_digest):
        raise SetupError(
            f"A service on the state {settings.state_location} has asked for keys, and this one has none. "
            "Set AVIARY_API_KEY or --api-keys, or choose another --state. To open this state, run "
            "`aviary keys reset`."
        )


def reset_keys(store: Store, actor: str) -> None:
    """Back up and then delete the stored API keys and teams, and record that in the audit log.

    The stored state no longer requires keys, so a service that is given none starts without authentication.
    """
    keys_file(store).reset(backup_suffix=f"before-{datetime.now(UTC):%Y%m%dT%H%M%S}")
    (audit := AuditLog(store, None)).note(actor, "keys.reset", "all keys and teams")
    asyncio.run(audit.save())
