"""Reads small text files as people save them, and writes files that appear whole or not at all."""

import fcntl
import json
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from aviary.errors import SetupError

PARTIAL_SUFFIX = ".partial"
_SAMPLES, _SAMPLE_BYTES = 4, 4096
_UNLOCKED_S = 60  # How long a writer may take to lock the file that it has just made.


def text_encoding(start: bytes) -> str:
    """Detect UTF-8, UTF-16 or UTF-32 from a text's first four bytes, and return the codec's name.

    The default is UTF-8.
    """
    return json.detect_encoding(start)


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return raw.decode(text_encoding(raw))


def to_utf8(raw: bytes | bytearray) -> bytes:
    """Convert Unicode text to UTF-8 with no byte order mark. Plain UTF-8 is passed on unchecked."""
    return bytes(raw) if text_encoding(bytes(raw[:4])) == "utf-8" else decode_text(bytes(raw)).encode()


def read_text(path: Path, max_bytes: int) -> str:
    """Read a Unicode text file. Raise SetupError if it is unreadable or over `max_bytes`."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(raw) > max_bytes:
        raise SetupError(f"{path}: larger than the limit of {max_bytes >> 20} MiB; split it")
    try:
        return decode_text(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def stamp_file(path: Path) -> tuple[object, ...]:
    """Return a tuple that changes whenever the file is written or replaced, without reading it all.

    It has the ctime, since copies can keep the mtime, and a checksum of a few sampled blocks, for read-only
    images such as squashfs that have no ctime.
    """
    status, samples = path.stat(), 0
    with suppress(OSError), path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            start = status.st_size * number // _SAMPLES
            samples = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, start), samples)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, samples


def stamp_of(folder: Path) -> list[tuple[object, ...]]:
    """Return the `stamp_file` of each file directly in a folder, except hidden ones, to detect changes."""
    return [stamp_file(path) for path in sorted(folder.glob("[!.]*")) if path.is_file()]


@contextmanager
def replacing(path: Path, *, is_cache: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` if the block succeeds.

    With `is_cache`, a new file is readable only by its owner, and there is no fsync: the cache's checksum
    shows whether it survived a crash.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        partial.touch(0o600 if is_cache else 0o666)
        with partial.open("wb") as file:
            with suppress(OSError):  # The lock tells `remove_abandoned` that the writer is alive.
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(OSError):  # A file that is replaced stays as private as it was.
                shutil.copymode(path, partial)
            yield file
            file.flush()
            if not is_cache:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> int:
    """Delete the unfinished files that killed writers have left in a folder. Return the bytes freed."""
    freed = 0
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError), path.open("r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_size or time.time() - status.st_mtime > _UNLOCKED_S:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                freed += status.st_size
    return freed
