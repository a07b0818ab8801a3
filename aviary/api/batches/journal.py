"""A job's finished rows, kept so that it can resume.

They are saved as parts, which are never changed. A part has a line for each row: a JSON array of its
position, whether it failed and its usage, then a tab, then its record. Should a row be in two parts,
one counts.
"""

import json
import secrets
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import add
from typing import NamedTuple

from aviary.storage.store import StorageError, Store

# A young job saves often, for its progress to show. An old one would leave too many parts.
_YOUNG_S, _YOUNG_PERIOD_S, _PERIOD_S = 60, 1, 5
_READERS = 8


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Finished(NamedTuple):
    position: int
    failed: bool
    usage: Usage
    record: str  # One line of JSON.


class Journal:
    """The counts are of saved rows. `add` never blocks, and may be called while another thread saves."""

    def __init__(self, store: Store, folder: str) -> None:
        self.rows = self.failed_rows = 0
        self.usage = Usage()
        self._store, self._folder = store, folder
        self._unsaved: deque[Finished] = deque()
        self._lock = threading.Lock()
        self._opened = self._saved = time.monotonic()
        # With no name it is a temporary file, which sorts any number of rows in a few megabytes.
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, failed INTEGER, record TEXT)")
        names = [f"{folder}/{name}" for name in store.names(folder)]
        with ThreadPoolExecutor(_READERS) as readers:
            for start in range(0, len(names), _READERS):
                some = names[start : start + _READERS]
                for name, part in zip(some, readers.map(store.read, some), strict=True):
                    self._note(_parse(name, part or b""))

    def __contains__(self, position: int) -> bool:
        with self._lock:
            return bool(self._index.execute("SELECT 1 FROM rows WHERE position = ?", [position]).fetchone())

    @property
    def unsaved_rows(self) -> int:
        return len(self._unsaved)

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._saved >= (_YOUNG_PERIOD_S if now - self._opened < _YOUNG_S else _PERIOD_S)

    def add(self, finished: Finished) -> None:
        self._unsaved.append(finished)

    def save(self) -> None:
        with self._lock:
            self._saved = time.monotonic()
            if not (rows := [self._unsaved.popleft() for _ in range(len(self._unsaved))]):
                return
            part = "".join(f"{json.dumps([*row[:2], *row.usage])}\t{row.record}\n" for row in rows)
            try:
                self._store.write(f"{self._folder}/{time.time_ns()}-{secrets.token_hex(4)}", part.encode())
            except StorageError:
                self._unsaved.extend(rows)
                raise
            self._note(rows)

    def records(self, *, failed: bool | None = None) -> Iterator[str]:
        """Yield the saved records in the input's order."""
        query = "SELECT record FROM rows WHERE failed IS NOT ? ORDER BY position"
        return (record for (record,) in self._index.execute(query, [None if failed is None else not failed]))

    def close(self) -> None:
        with self._lock:
            self._index.close()

    def _note(self, rows: list[Finished]) -> None:
        insert = "INSERT OR IGNORE INTO rows VALUES (?, ?, ?)"
        try:
            with self._index:
                for position, failed, usage, record in rows:
                    if self._index.execute(insert, [position, failed, record]).rowcount:
                        self.rows += 1
                        self.failed_rows += failed
                        self.usage = Usage(*map(add, self.usage, usage))
        except sqlite3.OperationalError as error:
            raise StorageError(f"A temporary file cannot be written: {error}. Check TMPDIR.") from None


def _parse(name: str, part: bytes) -> list[Finished]:
    rows = []
    try:
        for line in part.decode().split("\n")[:-1]:  # A row that was cut short has no end, and is redone.
            head, record = line.split("\t", 1)
            position, failed, *usage = json.loads(head)
            rows.append(Finished(position, failed, Usage(*usage), record))
    except (ValueError, TypeError):
        raise StorageError(f"{name} is damaged. Delete it, and its rows will be redone.") from None
    return rows
