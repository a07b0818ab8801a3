"""Temporary SQLite tables, which sort or look up any number of rows in a few megabytes of memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from aviary.storage.store import StorageError


def temporary_database() -> sqlite3.Connection:
    """Open an SQLite database in a temporary file that vanishes on close. Threads may use it in turn."""
    return sqlite3.connect("", check_same_thread=False)


@contextmanager
def reporting_temporary_file_errors() -> Iterator[None]:
    """Turn SQLite's failure to write its temporary file into a StorageError."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageError(f"A temporary file cannot be written: {error}. Check TMPDIR.") from None
