"""The folder of weights in the kernels' own layout. Any file in it can be made again, and so be deleted."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from aviary.errors import SetupError
from aviary.machine import cache_folder

_LIMIT_VARIABLE, _USUAL_GB = "AVIARY_PACKED_GB", 100
_ABANDONED_S = 3600


def _folder() -> Path:
    return cache_folder() / "packed-v1"


def path_for(name: str, key: str) -> Path:
    return _folder() / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name).strip('.-')[-80:]}_{key}.packed"


def name_of(path: Path) -> str:
    return path.stem.rpartition("_")[0]


def most_bytes() -> float:
    try:
        return float(os.environ.get(_LIMIT_VARIABLE) or _USUAL_GB) * 1e9
    except ValueError:
        raise SetupError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, or 0 to keep none.") from None


def oldest_first() -> list[Path]:
    """By their last use."""
    return [path for _, _, path in _listed("*.packed")]


def prune(*, unused_s: float = 0, down_to: float = 0) -> int:
    """Return the bytes freed. A worker that has a file mapped keeps it."""
    files, now = _listed("*.packed"), time.time()
    held, freed = sum(size for _, size, _ in files), 0
    for used, size, path in files:
        if now - used >= unused_s and held - freed > down_to:
            path.unlink(missing_ok=True)
            freed += size
    for written, _, path in _listed(".*.partial"):
        if now - written > _ABANDONED_S:
            path.unlink(missing_ok=True)
    return freed


def make_room(size: int) -> bool:
    """The folder never takes more than half of the disk's free space at once."""
    if size > most_bytes():
        return False
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    prune(down_to=most_bytes() - size)
    return 2 * size < shutil.disk_usage(_folder()).free


def _listed(pattern: str) -> list[tuple[float, int, Path]]:
    found = []
    for path in _folder().glob(pattern):
        with suppress(FileNotFoundError):
            found.append(((status := path.stat()).st_mtime, status.st_size, path))
    return sorted(found)
