"""The service's files and batches, as they lie in a store. Every method blocks.

batches-v1/
  files/OWNER/ID, contents/OWNER/ID   a file's description, and its bytes
  expiries/TIME.OWNER.ID              a file to delete at that time
  batches/OWNER/ID                    a batch's description
  queue/OWNER.ID                      an unfinished batch, and the router that holds it
  work/ID/{input,cancel,parts/}       what an unfinished batch needs
"""

import json
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import IO, Any, Literal, NamedTuple

from aviary.api.wire.encoding import Json
from aviary.errors import NotFound
from aviary.storage.store import Store

ENDS = ("completed", "failed", "expired", "cancelled")

_ROOT = "batches-v1"
_ID = re.compile(r"(file-|batch_)[0-9a-f]{32}")


def new_id(prefix: Literal["file-", "batch_"]) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


@dataclass
class StoredBatch:
    owner: str
    shown: Json  # OpenAI's batch object.
    output_lifetime_s: int | None = None
    result_ids: list[str] = field(default_factory=list)  # Chosen before the files exist, so a retry is safe.

    @property
    def id(self) -> str:
        return str(self.shown["id"])

    @property
    def is_over(self) -> bool:
        return self.shown["status"] in ENDS

    @property
    def must_stop(self) -> bool:
        return self.shown["status"] == "cancelling" or time.time() >= int(self.shown["expires_at"])

    def enter(self, status: str) -> None:
        self.shown["status"] = status
        self.shown[f"{status}_at"] = self.shown.get(f"{status}_at") or int(time.time())

    def work(self, name: str = "") -> str:
        return f"{_ROOT}/work/{self.id}/{name}".rstrip("/")


class Lease(NamedTuple):
    holder: str = ""
    until: float = 0


class State:
    """Another owner's id looks like one that does not exist."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def _read(self, kind: str, owner: str, name: str) -> Any:
        content = self.store.read(f"{_ROOT}/{kind}/{owner}/{name}") if _ID.fullmatch(name) else None
        if content is None:
            raise _not_found(kind, name)
        return json.loads(content)

    def ids(self, kind: Literal["files", "batches"], owner: str) -> list[str]:
        return self.store.names(f"{_ROOT}/{kind}/{owner}")

    def add_file(
        self,
        owner: str,
        name: str,
        content: IO[bytes],
        *,
        filename: str,
        purpose: str,
        lifetime_s: int | None,
    ) -> Json:
        now = int(time.time())
        shown = {"id": name, "object": "file", "bytes": content.seek(0, 2), "created_at": now}
        shown |= {"filename": filename, "purpose": purpose, "status": "processed"}
        if lifetime_s:
            shown["expires_at"] = now + lifetime_s
            self.store.write(f"{_ROOT}/expiries/{now + lifetime_s}.{owner}.{name}", b"")
        content.seek(0)
        self.store.put(f"{_ROOT}/contents/{owner}/{name}", content)
        self.store.write(f"{_ROOT}/files/{owner}/{name}", json.dumps(shown).encode())
        return shown

    def file(self, owner: str, name: str) -> Json:
        shown: Json = self._read("files", owner, name)
        if shown.get("expires_at", float("inf")) <= time.time():
            raise _not_found("files", name)
        return shown

    def content(self, owner: str, name: str) -> IO[bytes]:
        self.file(owner, name)
        if (content := self.store.open(f"{_ROOT}/contents/{owner}/{name}")) is None:
            raise _not_found("files", name)
        return content

    def delete_file(self, owner: str, name: str) -> None:
        for kind in ("contents", "files"):
            self.store.delete(f"{_ROOT}/{kind}/{owner}/{name}")

    def delete_expired_files(self) -> None:
        for entry in self.store.names(f"{_ROOT}/expiries"):
            when, owner, name = entry.split(".")
            if int(when) <= time.time():
                self.delete_file(owner, name)
                self.store.delete(f"{_ROOT}/expiries/{entry}")

    def add_batch(self, batch: StoredBatch) -> None:
        """The batch keeps a copy of its input, which its owner may then delete."""
        if not batch.is_over:
            source = f"{_ROOT}/contents/{batch.owner}/{batch.shown['input_file_id']}"
            self.store.copy(source, batch.work("input"))
            self.set_lease(batch, Lease())
        self.save(batch)

    def save(self, batch: StoredBatch) -> None:
        self.store.write(f"{_ROOT}/batches/{batch.owner}/{batch.id}", json.dumps(asdict(batch)).encode())

    def batch(self, owner: str, name: str) -> StoredBatch:
        batch = StoredBatch(**self._read("batches", owner, name))
        self.notice_cancel(batch)
        return batch

    def cancel(self, batch: StoredBatch) -> None:
        """Only a batch's holder writes its description, so this is a blob of its own."""
        batch.enter("cancelling")
        self.store.write(batch.work("cancel"), str(batch.shown["cancelling_at"]).encode())

    def notice_cancel(self, batch: StoredBatch) -> None:
        if not batch.is_over and (when := self.store.read(batch.work("cancel"))):
            batch.shown |= {"status": "cancelling", "cancelling_at": int(when)}

    def queue(self) -> Iterator[tuple[str, str]]:
        """Yield the owners and ids of unfinished batches, each owner's oldest first."""
        for entry in self.store.names(f"{_ROOT}/queue"):
            owner, _, name = entry.partition(".")
            yield owner, name

    def lease(self, owner: str, name: str) -> Lease | None:
        content = self.store.read(f"{_ROOT}/queue/{owner}.{name}")
        return Lease(*json.loads(content)) if content else None

    def set_lease(self, batch: StoredBatch, lease: Lease) -> None:
        self.store.write(f"{_ROOT}/queue/{batch.owner}.{batch.id}", json.dumps(lease).encode())

    def retire(self, batch: StoredBatch) -> None:
        self.store.delete_folder(batch.work())
        self.store.delete(f"{_ROOT}/queue/{batch.owner}.{batch.id}")


def _not_found(kind: str, name: str) -> NotFound:
    return NotFound(f"{name[:100]!r} is not among your {kind}. GET /v1/{kind} lists them.", param="id")
