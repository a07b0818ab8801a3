"""Stores answers and their conversations in the state folder or bucket. Everything here blocks.

    responses-v2/ID.OWNER               an answer, and the items that its bases do not have
    responses-v2/links/BASE.OWNER/ID    an empty file, which says that ID needs BASE
    responses-v1/ID.OWNER               an answer with all its items and no checksum; no longer written

A file that is deleted or has expired loses its answer at once, and its items when no link is left. A writer
makes its link and then looks at the base, and a deleter marks the base and then looks for links. So one of
them always sees the other, and no lock is needed.
"""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from aviary.api.wire.encoding import Json, encode_pieces
from aviary.api.wire.positions import ID_LASTS_S
from aviary.storage.checksums import add_checksum, verify_checksum
from aviary.storage.store import Damaged, Store

RETENTION_S = 30 * 86400
_FOLDER, _V1_FOLDER = "responses-v2", "responses-v1"
_ID = re.compile(r"[a-z]+[_-](?P<time>[0-9a-f]{8})[0-9a-f]{24}")
_CLOCK_SKEW_S = 3600
# Every 16th turn repeats the last 16, every 256th the last 256, and so on. So a conversation is stored two
# or three times over, and is read from a few dozen files at most.
_TURNS_MERGED = 16


class Base(NamedTuple):
    """A file that holds one stretch of a conversation."""

    name: str
    turn: int
    end: int  # How many items the conversation has up to the end of that stretch.


class SavedInput(NamedTuple):
    """The items that an answer was given, and the files that already hold the first of them."""

    items: list[Json]
    bases: tuple[Base, ...] = ()


class SavedAnswer(NamedTuple):
    body: Json | None  # None once it is deleted.
    # The checksum of its tokens, if its stream could be resumed. It is empty where that is not known.
    checksum: str | None = None


class _File(NamedTuple):
    answer: SavedAnswer
    items: list[Json]
    bases: tuple[Base, ...] = ()
    turn: int = 1


def age_s(name: str) -> float:
    """Return the seconds since the creation time in an answer's id, or infinity for a malformed id."""
    found = _ID.fullmatch(name)
    return time.time() - int(found["time"], 16) if found else float("inf")


class AnswerFiles:
    """Reads and writes one owner's stored answers."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner

    def write(self, name: str, answer: SavedAnswer, given: SavedInput) -> None:
        """Store a response under the id `name`, with its input items `given`.

        Items that earlier turns' files already hold are linked to, not repeated.
        """
        turn = given.bases[-1].turn + 1 if given.bases else 1
        merged = 1
        while turn % (merged * _TURNS_MERGED) == 0:
            merged *= _TURNS_MERGED
        bases = tuple(base for base in given.bases if base.turn <= turn - merged)
        if bases and not self._link(bases[-1].name, name):
            bases, turn = (), 1
        self._write(name, _File(answer, given.items[bases[-1].end if bases else 0 :], bases, turn))

    def read_answer(self, name: str) -> SavedAnswer | None:
        """Return a stored answer in either format, or None if it has no file. A deleted one has no body."""
        file = self._read(name) or self._read_v1(name)
        return file.answer if file else None

    def read_input(self, name: str) -> SavedInput | None:
        """Return a stored response's input items, with earlier turns', or None if missing or deleted."""
        if not (file := self._read(name)):
            file = self._read_v1(name)
            return SavedInput(file.items) if file else None
        if not file.answer.body:
            return None
        items: list[Json] = []
        with ThreadPoolExecutor(8) as pool:  # Each read from a bucket takes tens of milliseconds.
            stretches = list(pool.map(self._read, (base.name for base in file.bases)))
        for base, stretch in zip(file.bases, stretches, strict=True):
            items += stretch.items if stretch else []
            if len(items) != base.end:
                raise Damaged(self._path(base.name))
        items += file.items
        return SavedInput(items, (*file.bases, Base(name, file.turn, len(items))))

    def delete(self, name: str, checksum: str | None) -> None:
        """Erase a stored response's body now, and its input items once no later turn needs them.

        `checksum` is that of a resumable stream's tokens. If given, a tombstone is left, even where there was
        no file, so that resuming the stream cannot store the response again.
        """
        file = self._read(name)
        if file or checksum is not None:
            self._write(
                name, (file or _File(SavedAnswer(None), []))._replace(answer=SavedAnswer(None, checksum))
            )
            self._collect_garbage(name)
        self._store.delete(self._path(name, _V1_FOLDER))

    def expire(self, name: str) -> None:
        """Remove an expired response's file, unless a later turn of its conversation needs its items."""
        for later in self._store.names(self._links_folder(name)):
            is_left_by_a_crash = age_s(later) > RETENTION_S and self._store.size(self._path(later)) is None
            if is_left_by_a_crash:
                self._store.delete(f"{self._links_folder(name)}/{later}")
        with suppress(Damaged):
            return self._collect_garbage(name)
        if not self._store.names(self._links_folder(name)):
            self._store.delete(self._path(name))
        return None

    def _link(self, base: str, name: str) -> bool:
        """Record that the response `name` reuses the input items of `base`, so that their file is kept.

        Return False, recording nothing, if `base` is missing, deleted or about to expire.
        """
        self._store.write(link := f"{self._links_folder(base)}/{name}", b"")
        if age_s(base) < RETENTION_S - _CLOCK_SKEW_S and (file := self._read(base)) and file.answer.body:
            return True
        self._store.delete(link)
        self._collect_garbage(base)
        return False

    def _collect_garbage(self, name: str) -> None:
        """Remove a deleted or expired response's file, unless a later turn needs its input items.

        The same is then tried for its earlier turns. A tombstone stays while a stream could still be resumed.
        """
        while not self._store.names(self._links_folder(name)):
            file = self._read(name)
            if file and file.answer.body and age_s(name) < RETENTION_S:
                return
            self._store.delete_folder(self._links_folder(name))
            could_be_revived = file and file.answer.checksum is not None and age_s(name) < ID_LASTS_S
            if could_be_revived:
                self._write(name, _File(SavedAnswer(None, ""), []))
            else:
                self._store.delete(self._path(name))
            if not (file and file.bases):
                return
            later, name = name, file.bases[-1].name
            self._store.delete(f"{self._links_folder(name)}/{later}")

    def _write(self, name: str, file: _File) -> None:
        """Store an answer's file as JSON with a checksum."""
        content = b"".join(encode_pieces(file._asdict() | {"answer": file.answer._asdict()}))
        self._store.write(self._path(name), add_checksum(content))

    def _read(self, name: str) -> _File | None:
        """Return an answer's file, or None if it is missing. Raise Damaged on a bad checksum."""
        if (stored := self._store.read(path := self._path(name))) is None:
            return None
        fields = json.loads(verify_checksum(path, stored))
        bases = tuple(map(Base._make, fields["bases"]))
        return _File(SavedAnswer(**fields["answer"]), fields["items"], bases, fields["turn"])

    def _read_v1(self, name: str) -> _File | None:
        """Return an answer's file from responses-v1, or None if it is missing. Raise Damaged if invalid."""
        if (stored := self._store.read(path := self._path(name, _V1_FOLDER))) is None:
            return None
        try:
            fields = json.loads(stored)
            is_chat = "choices" in fields
            body, items = (fields, []) if is_chat else (fields["response"], fields["input"])
        except (ValueError, LookupError, TypeError):
            raise Damaged(path) from None
        return _File(SavedAnswer(body, ""), items)

    def _path(self, name: str, folder: str = _FOLDER) -> str:
        """Return the path in the store of this owner's answer `name`."""
        return f"{folder}/{name}.{self._owner}"

    def _links_folder(self, name: str) -> str:
        """Return the folder with an empty file for each later turn that reuses this response's items."""
        return self._path(name, f"{_FOLDER}/links")


def delete_expired(store: Store) -> None:
    """Delete every owner's stored answers older than RETENTION_S, except those that later turns need."""
    for folder in (_FOLDER, _V1_FOLDER):
        for file_name in store.names(folder):
            name, _, owner = file_name.partition(".")
            if not _ID.fullmatch(name) or age_s(name) < RETENTION_S:
                continue
            if folder == _FOLDER:
                AnswerFiles(store, owner).expire(name)
            else:
                store.delete(f"{folder}/{file_name}")
