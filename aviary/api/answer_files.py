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

KEPT_S = 30 * 86400
_FOLDER, _FIRST_FOLDER = "responses-v2", "responses-v1"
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


class KeptInput(NamedTuple):
    """The items that an answer was given, and the files that already hold the first of them."""

    items: list[Json]
    bases: tuple[Base, ...] = ()


class KeptAnswer(NamedTuple):
    body: Json | None  # None once it is deleted.
    # Of its tokens, if its stream could be resumed. It is empty where that is not known.
    checksum: str | None = None


class _File(NamedTuple):
    answer: KeptAnswer
    items: list[Json]
    bases: tuple[Base, ...] = ()
    turn: int = 1


def age_s(name: str) -> float:
    """Return the time since an answer was made, which its id begins with. Other names are infinitely old."""
    found = _ID.fullmatch(name)
    return time.time() - int(found["time"], 16) if found else float("inf")


class AnswerFiles:
    """Reads and writes one owner's stored answers."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner

    def write(self, name: str, answer: KeptAnswer, given: KeptInput) -> None:
        """Store an answer and its input. Items that earlier turns' files hold are linked to, not repeated."""
        turn = given.bases[-1].turn + 1 if given.bases else 1
        merged = 1
        while turn % (merged * _TURNS_MERGED) == 0:
            merged *= _TURNS_MERGED
        bases = tuple(base for base in given.bases if base.turn <= turn - merged)
        if bases and not self._link(bases[-1].name, name):
            bases, turn = (), 1
        self._write(name, _File(answer, given.items[bases[-1].end if bases else 0 :], bases, turn))

    def read_answer(self, name: str) -> KeptAnswer | None:
        file = self._read(name) or self._read_first_format(name)
        return file.answer if file else None

    def read_input(self, name: str) -> KeptInput | None:
        """Return all the items that an answer was given, or None if it is missing or deleted."""
        if not (file := self._read(name)):
            file = self._read_first_format(name)
            return KeptInput(file.items) if file else None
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
        return KeptInput(items, (*file.bases, Base(name, file.turn, len(items))))

    def delete(self, name: str, checksum: str | None) -> None:
        """Delete an answer, which may be one that is only held in memory."""
        file = self._read(name)
        if file or checksum is not None:
            self._write(
                name, (file or _File(KeptAnswer(None), []))._replace(answer=KeptAnswer(None, checksum))
            )
            self._collect(name)
        self._store.delete(self._path(name, _FIRST_FOLDER))

    def expire(self, name: str) -> None:
        """Remove an expired file, unless a later turn needs it."""
        for later in self._store.names(self._links(name)):
            is_left_by_a_crash = age_s(later) > KEPT_S and self._store.size(self._path(later)) is None
            if is_left_by_a_crash:
                self._store.delete(f"{self._links(name)}/{later}")
        with suppress(Damaged):
            return self._collect(name)
        if not self._store.names(self._links(name)):
            self._store.delete(self._path(name))
        return None

    def _link(self, base: str, name: str) -> bool:
        """Keep `base` for as long as `name` lasts. Return False if `base` is already deleted or expiring."""
        self._store.write(link := f"{self._links(base)}/{name}", b"")
        if age_s(base) < KEPT_S - _CLOCK_SKEW_S and (file := self._read(base)) and file.answer.body:
            return True
        self._store.delete(link)
        self._collect(base)
        return False

    def _collect(self, name: str) -> None:
        """Remove a deleted or expired file that nothing needs, and then the bases that only it needed."""
        while not self._store.names(self._links(name)):
            file = self._read(name)
            if file and file.answer.body and age_s(name) < KEPT_S:
                return
            self._store.delete_folder(self._links(name))
            could_be_revived = file and file.answer.checksum is not None and age_s(name) < ID_LASTS_S
            if could_be_revived:
                self._write(name, _File(KeptAnswer(None, ""), []))
            else:
                self._store.delete(self._path(name))
            if not (file and file.bases):
                return
            later, name = name, file.bases[-1].name
            self._store.delete(f"{self._links(name)}/{later}")

    def _write(self, name: str, file: _File) -> None:
        content = b"".join(encode_pieces(file._asdict() | {"answer": file.answer._asdict()}))
        self._store.write(self._path(name), add_checksum(content))

    def _read(self, name: str) -> _File | None:
        if (stored := self._store.read(path := self._path(name))) is None:
            return None
        fields = json.loads(verify_checksum(path, stored))
        bases = tuple(map(Base._make, fields["bases"]))
        return _File(KeptAnswer(**fields["answer"]), fields["items"], bases, fields["turn"])

    def _read_first_format(self, name: str) -> _File | None:
        if (stored := self._store.read(path := self._path(name, _FIRST_FOLDER))) is None:
            return None
        try:
            fields = json.loads(stored)
            is_chat = "choices" in fields
            body, items = (fields, []) if is_chat else (fields["response"], fields["input"])
        except (ValueError, LookupError, TypeError):
            raise Damaged(path) from None
        return _File(KeptAnswer(body, ""), items)

    def _path(self, name: str, folder: str = _FOLDER) -> str:
        return f"{folder}/{name}.{self._owner}"

    def _links(self, name: str) -> str:
        return self._path(name, f"{_FOLDER}/links")


def delete_expired(store: Store) -> None:
    """Remove every owner's expired files."""
    for folder in (_FOLDER, _FIRST_FOLDER):
        for file_name in store.names(folder):
            name, _, owner = file_name.partition(".")
            if not _ID.fullmatch(name) or age_s(name) < KEPT_S:
                continue
            if folder == _FOLDER:
                AnswerFiles(store, owner).expire(name)
            else:
                store.delete(f"{folder}/{file_name}")
