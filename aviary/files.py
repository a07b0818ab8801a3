"""Reads small text files as people save them, and writes files that appear whole or not at all."""

import codecs
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from aviary.errors import SetupError

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # As Windows PowerShell saves files.


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(raw) > most_bytes:
        raise SetupError(f"{path}: larger than the limit of {most_bytes >> 20} MiB; split it")
    try:
        return raw.decode("utf-16" if raw.startswith(UTF16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def stamp_of(folder: Path, pattern: str = "*") -> list[tuple[str, int, int]]:
    """It changes whenever one of the folder's files does."""
    found = ((path, path.stat()) for path in sorted(folder.glob(pattern)) if path.is_file())
    return [(str(path), status.st_size, status.st_mtime_ns) for path, status in found]


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a hidden file, which takes `path` if the block ends well."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # A file that is replaced stays as private as it was.
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
