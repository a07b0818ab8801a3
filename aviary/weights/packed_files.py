"""Manages the cache folder of weights packed for the CPU kernels, and its size limit."""

import os
import re
from pathlib import Path

from aviary.errors import SetupError
from aviary.files import remove_abandoned
from aviary.machine import cache_folder
from aviary.weights import caches

_LIMIT_VARIABLE, _DEFAULT_GB = "AVIARY_PACKED_GB", 100


def _folder() -> Path:
    """Return the cache folder for weights that have been converted to the CPU kernels' layout."""
    return cache_folder() / "packed-v2"


def path_for(name: str, key: str) -> Path:
    """Return the weight cache file's path for the model `name`. `key` is a digest of all it depends on."""
    return _folder() / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name).strip('.-')[-80:]}_{key}.packed"


def name_of(path: Path) -> str:
    """Return the model's name, as it appears in a packed file's path."""
    return path.stem.rpartition("_")[0]


def most_bytes() -> float:
    """Return the weight cache's size limit in bytes, from AVIARY_PACKED_GB. 0 turns the cache off."""
    try:
        return float(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GB) * 1e9
    except ValueError:
        raise SetupError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, or 0 to keep none.") from None


def oldest_first() -> list[caches.Entry]:
    """List the cached packed weight files, older formats' too, with the least recently used first."""
    return caches.list_entries(cache_folder().glob("packed-v*/*.packed"))


def make_room(size: int) -> bool:
    """Evict the least recently used weight cache files until `size` more bytes fit. Return whether they do.

    Nothing is evicted if even an empty cache would be too small.
    """
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    remove_abandoned(_folder())
    used = sum(entry.size for entry in oldest_first())
    limit = min(most_bytes(), used + caches.spare_bytes(_folder()))
    if size > limit:
        return False
    caches.evict(oldest_first(), used + size - limit)
    return size <= caches.spare_bytes(_folder())  # A file that a worker has mapped is not freed yet.
