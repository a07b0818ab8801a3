"""A job's finished rows, kept so that it can resume.

They are saved as parts, which are never changed. A part has a line for each row: the CRC-32 of the rest of
the line, a space, a JSON array of its position, whether it failed and its usage, a tab, and its record.
Earlier releases wrote no checksum. Should a row be in two parts, one counts. A damaged row is answered again.
"""

import json
import secrets
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import add
from typing import NamedTuple

from aviary.rows.scratch import reporting_temporary_file_errors, temporary_database
from aviary.storage.store import StorageError, Store, Unreadable

# A job saves often at first, so that its progress shows, and later less often, to leave fewer parts.
_YOUNG_S, _YOUNG_PERIOD_S, _PERIOD_S = 60, 1, 5
_ROWS_IN_A_PART = 10_000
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
    """The saved rows of a job, with counts of them and of their usage.

    `add` never blocks, and may be called while another thread saves.
    """

    def __init__(self, store: Store, folder: str) -> None:
        """Open a batch job's log of finished rows, and load the files in `folder` into a temporary index.

        Damaged files are listed in `damaged_parts`, and their lost rows count as not saved.
        """
        self.rows = self.failed_rows = 0
        self.usage = Usage()
        self.damaged_parts: list[str] = []
        self._store, self._folder = store, folder
        self._unsaved: deque[Finished] = deque()
        self._lock = threading.Lock()
        self._opened = self._saved = time.monotonic()
        self._index = temporary_database()
        self._index.execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, failed INTEGER, record TEXT)")
        names = [f"{folder}/{name}" for name in store.names(folder)]
        with ThreadPoolExecutor(_READERS) as readers:
            for start in range(0, len(names), _READERS):
                some = names[start : start + _READERS]
                for name, part in zip(some, readers.map(self._read_part, some), strict=True):
                    self._load_part(name, part)

    def __contains__(self, position: int) -> bool:
        """Return whether the row at this position in the input has been saved."""
        with self._lock:
            return bool(self._index.execute("SELECT 1 FROM rows WHERE position = ?", [position]).fetchone())

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed, or enough rows have gathered, for a `save`."""
        now = time.monotonic()
        period_s = _YOUNG_PERIOD_S if now - self._opened < _YOUNG_S else _PERIOD_S
        return now - self._saved >= period_s or len(self._unsaved) >= _ROWS_IN_A_PART

    def add(self, finished: Finished) -> None:
        """Hold a finished row until the next `save`."""
        self._unsaved.append(finished)

    def save(self) -> None:
        """Write the rows added since the last save to a new file, and add them to the counts and usage.

        A failed write raises StorageError, and leaves them for the next save.
        """
        with self._lock:
            self._saved = time.monotonic()
            if not (rows := [self._unsaved.popleft() for _ in range(len(self._unsaved))]):
                return
            part = b"".join(map(_encode_row, rows))
            try:
                self._store.write(f"{self._folder}/{time.time_ns()}-{secrets.token_hex(4)}", part)
            except StorageError:
                self._unsaved.extend(rows)
                raise
            self._add_to_index(rows)

    def records(self, *, failed: bool | None = None) -> Iterator[str]:
        """Yield the saved records in the input's order: all, or by `failed` only failures or successes."""
        query = "SELECT record FROM rows WHERE failed IS NOT ? ORDER BY position"
        return (record for (record,) in self._index.execute(query, [None if failed is None else not failed]))

    def close(self) -> None:
        """Drop the temporary index. Unsaved rows are not saved."""
        with self._lock:
            self._index.close()

    def _read_part(self, name: str) -> bytes:
        """Return the bytes of one file of saved rows, or b"" if it is missing or unreadable."""
        with suppress(Unreadable):
            return self._store.read(name) or b""
        return b""

    def _load_part(self, name: str, part: bytes) -> None:
        """Index the intact rows of one saved file. List it as damaged if it is empty, cut or corrupt."""
        *lines, cut_short = part.split(b"\n")
        rows = [row for line in lines if (row := _decode_row(line))]
        if cut_short or not rows or len(rows) < len(lines):
            self.damaged_parts.append(name)
        self._add_to_index(rows)

    def _add_to_index(self, rows: list[Finished]) -> None:
        """Index saved rows, and add those that are new to the counts and the usage."""
        insert = "INSERT OR IGNORE INTO rows VALUES (?, ?, ?)"
        with reporting_temporary_file_errors(), self._index:
            for position, failed, usage, record in rows:
                if self._index.execute(insert, [position, failed, record]).rowcount:
                    self.rows += 1
                    self.failed_rows += failed
                    self.usage = Usage(*map(add, self.usage, usage))


def _encode_row(row: Finished) -> bytes:
    """Serialize a finished row as one line of a journal file: CRC-32, position, status, usage and record."""
    line = f"{json.dumps([row.position, row.failed, *row.usage])}\t{row.record}".encode()
    return b"%08x %s\n" % (zlib.crc32(line), line)


def _decode_row(line: bytes) -> Finished | None:
    """Parse one line of a journal file as a finished row, or return None if it is damaged."""
    if not line.startswith(b"["):
        checksum, _, line = line.partition(b" ")
        if checksum != b"%08x" % zlib.crc32(line):
            return None
    with suppress(ValueError, TypeError):
        head, record = line.decode().split("\t", 1)
        position, failed, *usage = json.loads(head)
        return Finished(position, failed, Usage(*usage), record)
    return None
