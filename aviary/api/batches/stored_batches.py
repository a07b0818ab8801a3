"""Stores the service's batches, their queue and their working files in the state.

batches-v1/
  batches/OWNER/ID                a batch's record
  queue/OWNER.ID                  an unfinished batch, and the lease of the router that holds it
  work/ID/{input,cancel,parts/}   what an unfinished batch needs
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import IO, Literal, NamedTuple, TypedDict

import msgspec

from aviary.api.batches.index import Index
from aviary.api.batches.records import ROOT, DataDamaged, Records
from aviary.api.batches.stored_files import open_verified
from aviary.api.wire.encoding import Json
from aviary.errors import NotFound
from aviary.storage.checksums import add_checksum, verify_checksum_if_any
from aviary.storage.store import Damaged, Store

ENDS = ("completed", "failed", "expired", "cancelled")

_GROUP = "all"  # The index has one group for all batches.
_MAX_LEASE_S = 60  # One that claims to last longer is damaged.


@dataclass
class StoredBatch:
    owner: str
    shown: Json  # OpenAI's batch object.
    output_lifetime_s: int | None = None
    result_ids: list[str] = field(default_factory=list)  # Chosen before the files exist, so a retry is safe.
    input_crc32: int | None = None  # Earlier releases kept none.

    @property
    def id(self) -> str:
        return str(self.shown["id"])

    @property
    def is_over(self) -> bool:
        """Whether the batch has reached a final status."""
        return self.shown["status"] in ENDS

    @property
    def must_stop(self) -> bool:
        """Whether the batch has been cancelled, or has passed its deadline."""
        return self.shown["status"] == "cancelling" or time.time() >= int(self.shown["expires_at"])

    @property
    def has_damaged_input(self) -> bool:
        """Whether the batch failed because its stored input was damaged."""
        errors = self.shown["errors"]["data"] if self.shown["errors"] else []
        return any(error["code"] == DataDamaged.code for error in errors)

    def set_errors(self, errors: list[Json]) -> None:
        """Set the `errors` list of OpenAI's batch object."""
        self.shown["errors"] = {"object": "list", "data": errors}

    def enter(self, status: str) -> None:
        """Set the batch's status, and the time at which it first had that status."""
        self.shown["status"] = status
        self.shown[f"{status}_at"] = self.shown.get(f"{status}_at") or int(time.time())

    def work(self, name: str = "") -> str:
        """Return the path of the batch's working folder, or of a file in it."""
        return f"{ROOT}/work/{self.id}/{name}".rstrip("/")


class _Shown(TypedDict):
    id: str
    status: Literal[
        "validating", "in_progress", "finalizing", "cancelling", "completed", "failed", "expired", "cancelled"
    ]
    model: str | None
    expires_at: int


class _BatchRecord(msgspec.Struct, forbid_unknown_fields=True):
    owner: str
    shown: _Shown
    output_lifetime_s: int | None
    result_ids: list[str]
    input_crc32: int | None = None


class Lease(NamedTuple):
    holder: str = ""
    until: float = 0


class StoredBatches:
    """Stores batches, their queue and their leases. Every method blocks."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.records = Records(store, "batches", "batch_", _BatchRecord)
        self.index = Index(self.records, (_GROUP,), ("desc",), self._read_group)

    def add(self, batch: StoredBatch, input_path: str) -> None:
        """Store and index a new batch, and queue it unless it has already failed.

        A queued batch gets a copy of the file at `input_path`, which its owner may then delete.
        """
        if not batch.is_over:
            self.store.copy(input_path, batch.work("input"))
            self.set_lease(batch, Lease())
        self.save(batch)
        self.index.add(batch.owner, batch.id, _GROUP)

    def save(self, batch: StoredBatch) -> None:
        """Write a batch's record."""
        self.records.write(batch.owner, batch.id, asdict(batch))

    def read(self, owner: str, name: str) -> StoredBatch:
        """Return the batch `name`, with any requested cancellation applied. Raise NotFound or DataDamaged."""
        batch = StoredBatch(**self.records.read(owner, name))
        if (batch.owner, batch.id) != (owner, name):
            raise self.records.damaged(name, Damaged(self.records.path(owner, name)))
        self.notice_cancel(batch)
        return batch

    def read_and_requeue(self, owner: str, name: str) -> StoredBatch:
        """Read a batch, and queue it again if it is unfinished and its entry in the queue has been lost."""
        batch = self.read(owner, name)
        if not batch.is_over and self.lease(owner, name) is None:
            if (batch := self.read(owner, name)).is_over:  # It has ended and left the queue just now.
                return batch
            self.set_lease(batch, Lease())
        return batch

    def open_input(self, batch: StoredBatch) -> IO[bytes]:
        """Open a batch's copy of its input. Raise DataDamaged if it is missing or fails its checksum."""
        try:
            return open_verified(self.store, batch.work("input"), None, batch.input_crc32)
        except Damaged as error:
            raise self.records.damaged(f"The input of {batch.id}", error) from None

    def cancel(self, batch: StoredBatch) -> None:
        """Mark `batch` as cancelling, and write the marker file that asks its router to stop.

        The stored record is left alone, since only the lease's holder writes it.
        """
        batch.enter("cancelling")
        self.store.write(batch.work("cancel"), add_checksum(b"%d" % batch.shown["cancelling_at"]))

    def notice_cancel(self, batch: StoredBatch) -> None:
        """Set an unfinished `batch` to "cancelling", in memory, if a cancel request for it is stored.

        A damaged cancel file counts too.
        """
        if batch.is_over:
            return
        with suppress(Damaged, ValueError):
            if (stored := self.store.read(batch.work("cancel"))) is None:
                return
            batch.shown["cancelling_at"] = int(verify_checksum_if_any(batch.work("cancel"), stored))
        batch.enter("cancelling")

    def queue(self) -> Iterator[tuple[str, str]]:
        """Yield the owners and ids of unfinished batches, each owner's oldest first."""
        for entry in self.store.names(f"{ROOT}/queue"):
            owner, _, name = entry.partition(".")
            if self.records.is_id(name):
                yield owner, name

    def count_unfinished(self, owner: str, limit: int) -> int:
        """Count an owner's unfinished batches, up to `limit`."""
        entries = self.store.names(f"{ROOT}/queue", after=f"{owner}.", limit=limit)
        return sum(entry.startswith(f"{owner}.") for entry in entries)

    def lease(self, owner: str, name: str) -> Lease | None:
        """Return which process is running a batch and until when, or None if it is not queued.

        An unclaimed or damaged lease is returned as one that has lapsed.
        """
        with suppress(Damaged, ValueError):
            if (stored := self.store.read(f"{ROOT}/queue/{owner}.{name}")) is None:
                return None
            if (lease := msgspec.json.decode(stored, type=Lease)).until < time.time() + _MAX_LEASE_S:
                return lease
        return Lease()

    def set_lease(self, batch: StoredBatch, lease: Lease) -> None:
        """Write a batch's queue entry with this lease. An empty lease lets any router take it."""
        self.store.write(f"{ROOT}/queue/{batch.owner}.{batch.id}", json.dumps(lease).encode())

    def retire(self, batch: StoredBatch) -> None:
        """Take a batch that is over off the queue, and delete its working files, except a damaged input."""
        self.store.delete_folder(batch.work("parts" if batch.has_damaged_input else ""))
        self.store.delete(f"{ROOT}/queue/{batch.owner}.{batch.id}")

    def _read_group(self, owner: str, name: str) -> str | None:
        """Return "all", the index group of every batch, or None if this one is missing or damaged."""
        with suppress(NotFound, DataDamaged):
            self.records.read(owner, name)
            return _GROUP
        return None
