"""Limits the disk use of the rebuildable caches in AVIARY_CACHE, and evicts their oldest entries."""

import os
import shutil
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aviary.files import PARTIAL_SUFFIX, remove_abandoned, replacing
from aviary.machine import cache_folder

KINDS = ("gguf", "jax", "kv", "overrides", "packed")  # Each has folders KIND-vN, older releases' too.

# What caches leave free for the service's state, logs and downloads: a share of the disk, up to a bound.
_RESERVED_SHARE, _MAX_RESERVED_BYTES = 0.1, 5 * 10**9
_CHECKSUM_BYTES = 4


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def spare_bytes(folder: Path) -> int:
    """Return the free bytes on the folder's disk, less a reserve. It is negative if caches should shrink."""
    total, _, free = shutil.disk_usage(folder)
    return free - min(int(total * _RESERVED_SHARE), _MAX_RESERVED_BYTES)


def list_entries(paths: Iterable[Path]) -> list[Entry]:
    """Return each file's or folder's size and last use, oldest first. Skip unfinished and missing ones."""
    entries = []
    for path in paths:
        with suppress(FileNotFoundError):  # Other processes prune too.
            if path.suffix != PARTIAL_SUFFIX:
                entries.append(_measure(path))
    return sorted(entries)


def _measure(path: Path) -> Entry:
    """Return the size and last use of a file, or of all that is in a folder."""
    if not path.is_dir():
        status = path.lstat()
        return Entry(max(status.st_atime, status.st_mtime), status.st_size, path)
    inside = list_entries(path.iterdir())
    return Entry(inside[-1].last_used if inside else 0, sum(entry.size for entry in inside), path)


def mark_used(path: Path) -> None:
    """Set a file's atime to now, so that it is evicted last. Its mtime is kept, to show writes."""
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def evict(entries: Iterable[Entry], wanted_bytes: float = float("inf")) -> int:
    """Delete entries in order until `wanted_bytes` are freed. Return the bytes freed."""
    freed = 0
    for entry in entries:
        if freed >= wanted_bytes:
            break
        if entry.path.is_dir():
            shutil.rmtree(entry.path, ignore_errors=True)
        else:
            entry.path.unlink(missing_ok=True)
        freed += entry.size
    return freed


def prune(unused_s: float = 0) -> int:
    """Delete abandoned partial files, and cache entries unused for `unused_s` seconds (all, if it is 0).

    Return the bytes freed. Of S3 copies, only superseded ones go. This is safe beside running models: a
    process that has mapped a deleted file can still read it.
    """
    root, newest = cache_folder(), time.time() - unused_s
    folders = [folder for kind in (*KINDS, "s3") for folder in root.glob(f"{kind}-v*/**/")]
    freed = sum(map(remove_abandoned, folders))
    paths = [path for kind in KINDS for path in root.glob(f"{kind}-v*/*" + "/*" * (kind == "kv"))]
    entries = list_entries([*paths, *_superseded_s3_copies(root)])
    return freed + evict(entry for entry in entries if not unused_s or entry.last_used <= newest)


def _superseded_s3_copies(root: Path) -> Iterable[Path]:
    """Yield the cached checkpoint folders that are older than their S3 source's last complete download."""
    for pointer in root.glob("s3-v*/*/current"):
        with suppress(OSError, ValueError):
            completed = (pointer.parent / pointer.read_text()).stat().st_mtime
            yield from (copy for copy in pointer.parent.glob("*/") if copy.stat().st_mtime < completed)


def write_checked(path: Path, content: bytes) -> None:
    """Write a private file that holds a CRC-32 of its name and content, and then the content."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The cache may have been cleared.
    with replacing(path, is_cache=True) as file:
        file.writelines((_checksum(path, content), content))


def read_checked(path: Path) -> bytes | None:
    """Return the content that `write_checked` wrote, and mark the file as used.

    Return None if it is missing, empty, unreadable or damaged, and delete it so that it is written again.
    """
    with suppress(OSError), path.open("rb", buffering=0) as file:
        checksum, content = file.read(_CHECKSUM_BYTES), file.readall()
        if content and checksum == _checksum(path, content):
            mark_used(path)
            return content
    with suppress(OSError):
        path.unlink()
    return None


def _checksum(path: Path, content: bytes) -> bytes:
    """Return the CRC-32 of a file's name and content."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
