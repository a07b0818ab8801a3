"""The audit log: who changed what, and when.

audit-v1/ID.json is one entry, with a checksum. Ids count down with time, so the newest are listed first.
"""

import asyncio
import json
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from aviary.storage.checksums import add_checksum, verify_checksum
from aviary.storage.store import Damaged, StorageError, Store

_FOLDER = "audit-v1"


class AuditLog:
    def __init__(self, store: Store, service_name: str | None) -> None:
        self._store, self._service_name = store, service_name
        self._unsaved: list[dict[str, Any]] = []
        self._saving = asyncio.Lock()
        self.problems: list[str] = []

    def note(self, actor: str, action: str, subject: str, details: dict[str, Any] | None = None) -> None:
        """Add an entry, which the next `save` writes. Its details must hold no secret."""
        entry = {
            "id": f"{2**63 - time.time_ns():016x}{secrets.token_hex(4)}",
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "actor": actor,
            "action": action,
            "subject": subject,
            "details": details or {},
            "service": self._service_name,
        }
        self._unsaved.append(entry)

    async def save(self) -> None:
        """Write the unsaved entries to the state. A failure shows in `problems`, and is retried later."""
        async with self._saving:
            try:
                while self._unsaved:
                    await asyncio.to_thread(self._write, self._unsaved[0])
                    del self._unsaved[0]
                self.problems = []
            except StorageError as error:
                self.problems = [f"The latest entries of the audit log are not saved yet: {error}"]

    async def read(self, after: str, limit: int) -> list[dict[str, Any]]:
        """Return up to `limit` entries, newest first. With the id `after`, only those older than it."""
        await self.save()
        unsaved = [entry for entry in self._unsaved if entry["id"] > after]
        stored = await asyncio.to_thread(self._read_page, after, limit)
        return sorted([*unsaved, *stored], key=lambda entry: entry["id"])[:limit]

    def _write(self, entry: dict[str, Any]) -> None:
        self._store.write(f"{_FOLDER}/{entry['id']}.json", add_checksum(json.dumps(entry).encode()))

    def _read_page(self, after: str, limit: int) -> list[dict[str, Any]]:
        """Read up to `limit` stored entries, newest first, from after the id `after`."""
        return list(map(self._read, self._store.names(_FOLDER, after=after and f"{after}.json", limit=limit)))

    def _read(self, name: str) -> dict[str, Any]:
        """Read one entry. A damaged file gives a placeholder entry that names it."""
        path = f"{_FOLDER}/{name}"
        with suppress(Damaged):
            return dict(json.loads(verify_checksum(path, self._store.read(path) or b"")))
        unknown = dict.fromkeys(("time", "actor", "service"))
        return {
            "id": name.removesuffix(".json"),
            "action": "damaged",
            "subject": path,
            "details": {},
        } | unknown
