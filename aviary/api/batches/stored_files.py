"""Stores uploads and the results of batches in the state.

batches-v1/
  files/OWNER/ID           a file's record: OpenAI's file object, and its content's CRC-32
  contents/OWNER/ID        its bytes
  expiries/TIME.OWNER.ID   a file to delete at that time
"""

import re
import shutil
import time
from contextlib import ExitStack, suppress
from http import HTTPStatus
from pathlib import Path
from typing import IO, Literal, NotRequired, TypedDict, get_args

from aviary.api.batches.index import Index
from aviary.api.batches.records import ROOT, DataDamaged, Records
from aviary.api.wire.encoding import Json
from aviary.errors import AviaryError, NotFound
from aviary.storage.checksums import file_checksum
from aviary.storage.store import Damaged, Store

Purpose = Literal["batch", "batch_output", "vision", "user_data"]

_EXPIRY = re.compile(r"(?P<time>\d+)\.(?P<owner>\w+)\.(?P<name>[\w-]+)")
# Keys and usage are saved on the same disk, so files leave a share of it free, up to a bound.
_RESERVED_SHARE, _MAX_RESERVED_BYTES = 0.02, 10**9


class StorageFull(AviaryError):
    status, code = HTTPStatus.INSUFFICIENT_STORAGE, "storage_full"


class _FileRecord(TypedDict):
    id: str
    bytes: int
    purpose: Purpose
    expires_at: NotRequired[int]
    crc32: NotRequired[int]  # Earlier releases kept none.


def open_verified(store: Store, path: str, size: int | None, crc32: int | None) -> IO[bytes]:
    """Open a stored file, or raise `Damaged` unless it is there with that size and checksum, where known."""
    with ExitStack() as on_failure:
        if (file := store.open(path)) is None:
            raise Damaged(path)
        on_failure.enter_context(file)
        if size not in (None, file.seek(0, 2)) or (crc32 is not None and crc32 != file_checksum(file)):
            raise Damaged(path)
        on_failure.pop_all()
    file.seek(0)
    return file


class StoredFiles:
    """Stores uploads and the results of batches. Every method blocks."""

    def __init__(self, store: Store, folder: Path | None) -> None:
        """Open the files in `store`. `folder` is its root, to check free space, or None for a bucket."""
        self._store, self._folder = store, folder
        self.records = Records(store, "files", "file-", _FileRecord)
        self.index = Index(self.records, get_args(Purpose), ("asc", "desc"), self._read_purpose)

    def add(
        self,
        owner: str,
        name: str,
        content: IO[bytes],
        *,
        filename: str,
        purpose: Purpose,
        lifetime_s: int | None,
    ) -> Json:
        """Store and index a file with the id `name`, and return OpenAI's object for it.

        With `lifetime_s`, it expires after that time. Raise StorageFull if the disk is nearly full.
        """
        now, size = int(time.time()), content.seek(0, 2)
        self.check_free_space(size)
        shown = {"id": name, "object": "file", "bytes": size, "created_at": now}
        shown |= {"filename": filename, "purpose": purpose, "status": "processed"}
        if lifetime_s:
            shown["expires_at"] = now + lifetime_s
            self._store.write(f"{ROOT}/expiries/{now + lifetime_s}.{owner}.{name}", b"")
        crc32 = file_checksum(content)
        self._store.put(self.content_path(owner, name), content)
        self.records.write(owner, name, shown | {"crc32": crc32})
        self.index.add(owner, name, purpose)
        return shown

    def check_free_space(self, size: int = 0) -> None:
        """Raise StorageFull if `size` more bytes would use the disk's reserve. A bucket is not checked."""
        if self._folder and self._folder.is_dir():
            total, _, free = shutil.disk_usage(self._folder)
            if free - size < min(total * _RESERVED_SHARE, _MAX_RESERVED_BYTES):
                raise StorageFull(
                    "The service's disk is nearly full. Delete files, or ask its operator for room."
                )

    def describe(self, owner: str, name: str) -> Json:
        """Return OpenAI's object for a file, or raise NotFound."""
        return {key: value for key, value in self._read_record(owner, name).items() if key != "crc32"}

    def open(self, owner: str, name: str) -> IO[bytes]:
        """Open a file's content after verifying its size and checksum. Raise NotFound or DataDamaged."""
        record = self._read_record(owner, name)
        try:
            return open_verified(
                self._store, self.content_path(owner, name), record["bytes"], record.get("crc32")
            )
        except Damaged as error:
            self._read_record(owner, name)  # Raises NotFound if the file has just been deleted.
            raise self.records.damaged(name, error) from None

    def delete(self, owner: str, name: str) -> None:
        """Delete a file, even a damaged one. Raise NotFound if the owner has no such file."""
        purpose = None
        with suppress(DataDamaged):
            purpose = self._read_record(owner, name)["purpose"]
        self._erase(owner, name, purpose)

    def delete_expired(self) -> None:
        for entry in self._store.names(f"{ROOT}/expiries"):
            if (expiry := _EXPIRY.fullmatch(entry)) and int(expiry["time"]) <= time.time():
                self._erase(expiry["owner"], expiry["name"], None)
                self._store.delete(f"{ROOT}/expiries/{entry}")

    def content_path(self, owner: str, name: str) -> str:
        """Return the path in the store of a file's bytes."""
        return f"{ROOT}/contents/{owner}/{name}"

    def _read_record(self, owner: str, name: str) -> Json:
        """Return a file's record, or raise NotFound or DataDamaged.

        An expired file raises NotFound, and is erased if its record has a checksum.
        """
        record = self.records.read(owner, name)
        if record.get("expires_at", float("inf")) > time.time():
            return record
        if "crc32" in record:  # Only a record with a checksum is trusted to say that its file may go.
            self._erase(owner, name, record["purpose"])
        raise self.records.not_found(name)

    def _read_purpose(self, owner: str, name: str) -> str | None:
        """Return a file's purpose, or None if its record is missing, expired or damaged."""
        with suppress(NotFound, DataDamaged):
            return str(self._read_record(owner, name)["purpose"])
        return None

    def _erase(self, owner: str, name: str, purpose: str | None) -> None:
        """Delete a file's index entries, content and record.

        The record is last, so a failure can be retried.
        """
        self.index.remove(owner, name, purpose)
        self._store.delete(self.content_path(owner, name))
        self._store.delete(self.records.path(owner, name))
