"""A small JSON document in the state, which several services may read and change at once.

service-v2/NAME holds it, with a checksum. written-v1/NAME records that it has existed, so that a missing
document is not taken for an empty one.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from aviary.errors import AviaryError, NotSaved
from aviary.storage.checksums import add_checksum, verify_checksum
from aviary.storage.store import Damaged, StorageError, Store

FOLDER, FIRST_FOLDER, MARKERS = "service-v2", "service-v1", "written-v1"


class Content(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")

    @classmethod
    def from_first_version(cls, data: Any) -> Self:
        """Build the content from a parsed JSON document in the older `service-v1` format."""
        return cls.model_validate_json(json.dumps(data))

    def changed(self, **fields: Any) -> Self:
        """Return a copy with these fields replaced."""
        return self.model_copy(update=fields)


Kept = TypeVar("Kept", bound=Content)
Edit = Callable[[Kept], Kept]  # It may be called more than once, and may refuse by raising.


class DocumentFile(Generic[Kept]):
    """Reads and updates one document. Its methods block."""

    def __init__(self, store: Store, name: str, schema: type[Kept], first_version: str | None = None) -> None:
        """Refer to the document `name` in `store`, whose content is of the type `schema`.

        `first_version` names the file of `service-v1` that stands in until this one is first written.
        """
        self.name, self.schema = name, schema
        self._store, self._path, self._first_version = store, f"{FOLDER}/{name}", first_version

    def read(self) -> Kept:
        """Read the document, or return an empty one if it has never been written.

        Raise StorageError if it is damaged, or was written and is now missing.
        """
        return self._parse(self._store.read(self._path))

    def update(self, edit: Edit[Kept]) -> Kept:
        """Apply an edit to the stored content atomically, write the result, and return it.

        `edit` is called again if another service writes first.
        """
        results: list[Kept] = []

        def rewrite(stored: bytes | None) -> bytes:
            """Apply the edit to the stored bytes, and return the new ones with a checksum."""
            results.append(edit(self._parse(stored)))
            return add_checksum(results[-1].model_dump_json(exclude_unset=True, indent=1).encode())

        self._store.update(self._path, rewrite)
        if not self._has_marker():
            self._store.write(f"{MARKERS}/{self.name}", f"{self._path} must exist.\n".encode())
        return results[-1]

    def reset(self, backup_suffix: str) -> None:
        """Empty the document, even if it is damaged. What can be read of it is copied aside first."""
        with suppress(Damaged):
            if stored := self._store.read(self._path):
                self._store.write(f"{self._path}.{backup_suffix}", stored)
        self._store.write(self._path, add_checksum(b"{}"))

    def _has_marker(self) -> bool:
        """Return whether a marker file shows that this document was once written, and so must exist."""
        return self.name in self._store.stamps(MARKERS, self.name)

    def _parse(self, stored: bytes | None) -> Kept:
        """Verify the checksum of a document's bytes and parse them, or raise Damaged.

        `stored` is None if the file is absent. Then raise StorageError if it once existed, or else return the
        older `service-v1` file's content or an empty document.
        """
        path = self._path
        # It is read again, since another service may have written it and its marker meanwhile.
        if stored is None and self._has_marker() and (stored := self._store.read(path)) is None:
            raise StorageError(f"{path} is missing from the state. Restore it from a backup.")
        try:
            if stored is not None:
                return self.schema.model_validate_json(verify_checksum(path, stored))
            path = f"{FIRST_FOLDER}/{self._first_version}"
            older = self._store.read(path) if self._first_version else None
            return self.schema() if older is None else self.schema.from_first_version(json.loads(older))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(path) from None


class Document(Generic[Kept]):
    """A document's latest good content, for one event loop. With no file, it is only held in memory."""

    def __init__(
        self, schema: type[Kept], file: DocumentFile[Kept] | None, on_change: Callable[[], None]
    ) -> None:
        """Start with empty content, backed by `file` if any. `on_change` runs when it changes."""
        self.content = self._stored = schema()
        self._file, self._on_change = file, on_change
        self._unsaved: list[Edit[Kept]] = []
        self._stamp: str | None = ""
        self._error: StorageError | None = None
        self._lock = asyncio.Lock()

    @property
    def problems(self) -> list[str]:
        """The last error in reading or saving the document, as a list of messages."""
        if self._file and self._error and self._unsaved:
            return [f"A change to {self._file.name} is not saved yet: {self._error}"]
        return [str(self._error)] if self._error else []

    async def load(self) -> None:
        """Read the document. On failure, keep the last good content, and raise."""
        if self._file:
            async with self._lock:
                await self._exchange(self._file.read)

    async def refresh(self, stamps: dict[str, str]) -> None:
        """Save any unsaved edits, or else reload the document if its file has changed.

        `stamps` maps file names to values that change at each write. A storage error is not raised, but shows
        in `problems`.
        """
        if not self._file:
            return
        stamp = stamps.get(self._file.name)
        with suppress(StorageError):
            if self._unsaved:
                await self.change(lambda content: content)
            elif stamp != self._stamp or self._error:
                await self.load()
                self._stamp = stamp

    async def change(self, edit: Edit[Kept]) -> None:
        """Apply an edit to the stored document, along with any unsaved ones, and update `content`.

        If the edit raises or cannot be saved, the error is raised and nothing changes.
        """
        async with self._lock:
            unsaved, file = list(self._unsaved), self._file

            def edit_all(content: Kept) -> Kept:
                """Apply the unsaved edits, and then the new one."""
                return edit(_replay(unsaved, content))

            await self._exchange(
                lambda: file.update(edit_all) if file else edit_all(self._stored), saves=len(unsaved)
            )

    async def change_now_save_later(self, edit: Edit[Kept]) -> None:
        """Apply an edit in memory at once, and then save it.

        If saving fails, raise NotSaved and retry later.
        """
        try:
            edit(self.content)
        except AviaryError:  # Another service may have changed the document since it was read.
            return await self.change(edit)
        self._unsaved.append(edit)
        self._publish()
        try:
            return await self.change(lambda content: content)
        except StorageError as error:
            raise NotSaved(
                f"This holds now, but it is not saved yet, so a restart would undo it: {error} "
                "The service keeps trying, and `aviary status` shows the problem until it is saved."
            ) from None

    async def _exchange(self, access: Callable[[], Kept], saves: int = 0) -> None:
        """Run `access`, a blocking read or update of the file, on a thread, and make its result the content.

        The first `saves` unsaved edits, which it writes, are then dropped. A StorageError is recorded and
        raised.
        """
        try:
            self._stored, self._error = await asyncio.to_thread(access), None
        except StorageError as error:
            self._error = error
            raise
        del self._unsaved[:saves]
        self._publish()

    def _publish(self) -> None:
        """Set `content` to the stored content plus the unsaved edits, and call `on_change` if it differs."""
        if (content := _replay(self._unsaved, self._stored)) != self.content:
            self.content = content
            self._on_change()


def _replay(edits: Sequence[Edit[Kept]], content: Kept) -> Kept:
    """Return `content` with the edits applied in order, skipping any that raises an AviaryError.

    That happens when another service has already made the same change.
    """
    for edit in edits:
        with suppress(AviaryError):
            content = edit(content)
    return content


def has_documents(store: Store) -> bool:
    """Return whether the state has any service document, in either format."""
    return bool(store.names(FOLDER) or store.names(FIRST_FOLDER))
