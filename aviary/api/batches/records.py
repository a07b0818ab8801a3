"""The JSON records that describe files and batches. Each is kept with a checksum, as KIND/OWNER/ID."""

import json
import logging
import re
import secrets
import time
from functools import lru_cache
from typing import Any, Literal

import msgspec

from aviary.api.wire.encoding import Json
from aviary.errors import AviaryError, NotFound
from aviary.storage.checksums import add_checksum, verify_checksum_if_any
from aviary.storage.store import Damaged, Store

logger = logging.getLogger(__name__)

ROOT = "batches-v1"


class DataDamaged(AviaryError):
    """One file or batch is damaged. Unlike a storage outage, this will not pass, so nothing waits for it."""

    code = "stored_data_damaged"


class Records:
    """Stores the records of files or of batches. Every method blocks.

    Another owner's id looks like one that does not exist.
    """

    def __init__(self, store: Store, kind: Literal["files", "batches"], prefix: str, shape: Any) -> None:
        """Open the JSON metadata of files or of batches, whose ids begin with `prefix`.

        `shape` is a type that every record must fit, since an earlier release's have no checksum.
        """
        self.store, self.kind, self.prefix, self._shape = store, kind, prefix, shape
        self._id = re.compile(f"{prefix}[0-9a-f]{{32}}")
        self._log_once = lru_cache(4096)(lambda message: logger.error("%s", message))

    def new_id(self) -> str:
        """Return an id that sorts after those made before it."""
        return f"{self.prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def is_id(self, name: str) -> bool:
        """Return whether `name` has the form of this kind of record's ids."""
        return bool(self._id.fullmatch(name))

    def path(self, owner: str, name: str) -> str:
        """Return the path in the store of the owner's record `name`."""
        return f"{ROOT}/{self.kind}/{owner}/{name}"

    def ids(self, owner: str, limit: int | None = None) -> list[str]:
        """Return the first `limit` of an owner's record ids, oldest first."""
        return list(filter(self.is_id, self.store.names(f"{ROOT}/{self.kind}/{owner}", limit=limit)))

    def write(self, owner: str, name: str, record: Json) -> None:
        """Store the metadata of the owner's file or batch `name`, as JSON with a checksum."""
        self.store.write(self.path(owner, name), add_checksum(json.dumps(record).encode()))

    def read(self, owner: str, name: str) -> Json:
        """Return the metadata of the owner's file or batch `name`, or raise NotFound or DataDamaged."""
        path = self.path(owner, name)
        try:
            if not self.is_id(name) or (stored := self.store.read(path)) is None:
                raise self.not_found(name)
            record: Json = json.loads(verify_checksum_if_any(path, stored))
            msgspec.convert(record, self._shape)
        except Damaged as error:
            raise self.damaged(name, error) from None
        except ValueError:
            raise self.damaged(name, Damaged(path)) from None
        return record

    def not_found(self, name: str) -> NotFound:
        """Return the 404 error for an unknown id."""
        advice = f"GET /v1/{self.kind} lists them."
        return NotFound(f"{name[:100]!r} is not among your {self.kind}. {advice}", param="id")

    def damaged(self, name: str, cause: Damaged) -> DataDamaged:
        """Log the damaged file's path once, and return a DataDamaged error that hides it from the caller."""
        self._log_once(str(cause))
        return DataDamaged(f"{name} is damaged in the service's storage. Its log names the file to restore.")
