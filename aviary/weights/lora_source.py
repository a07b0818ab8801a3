"""Finds adapters by name in a model's `lora_source`: a folder, or a prefix in a bucket."""

import shutil
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from aviary.config.schema import S3Mirror
from aviary.errors import ModelNotFound, SetupError, Unavailable
from aviary.files import stamp_of
from aviary.machine import cache_folder
from aviary.weights.snapshot import ADAPTER, find_missing_or_damaged, fingerprint

_MAX_COPIED_BYTES = 20_000_000_000  # The limit on all on-demand adapters in the cache folder.
_PRUNE_PERIOD_S, _MIN_IDLE_S = 60, 600
_USE_MARK = ".on-demand"  # A file beside an adapter's copies, whose mtime is their last use.


class AdapterFiles(NamedTuple):
    folder: Path
    version: str  # It changes with the files' content, and is the same on every machine.


class FolderSource:
    is_copied = False

    def __init__(self, location: str) -> None:
        """Serve LoRA adapters from the subfolders of `location`. Raise SetupError if it is not a folder."""
        self._root = Path(location)
        if not self._root.is_dir():
            raise SetupError(f"{location}: no such folder. Check engine_config.lora_source.")

    def fetch(self, name: str) -> AdapterFiles:
        """Return the folder and content version of the LoRA adapter in the subfolder `name`.

        Raise ModelNotFound if there is none, and SetupError if its files are missing or damaged.
        """
        if not (folder := self._root / name).is_dir():
            raise ModelNotFound("It is not in the model's lora_source.")
        return AdapterFiles(folder, _check_folder(folder, tuple(stamp_of(folder))))


@lru_cache(4096)
def _check_folder(folder: Path, stamp: object) -> str:
    """Return a fingerprint of an adapter's files, or raise SetupError if one is missing or damaged.

    `stamp` only keys the cache of results.
    """
    if gap := find_missing_or_damaged(folder, ADAPTER, weights=True):
        raise SetupError(f"{gap}.")
    return fingerprint(folder, ADAPTER)


class BucketSource:
    is_copied = True

    def __init__(self, location: str) -> None:
        """Serve LoRA adapters from the s3:// prefix `location`. The slow S3 clients are made up front."""
        from aviary.weights.s3 import S3Clients  # boto3 is slow to import.

        self._location, self._cache = location.rstrip("/"), cache_folder()
        self._clients = S3Clients(S3Mirror(bucket_uri=self._location))
        self._clients.open()
        self._pruned_at = 0.0

    def fetch(self, name: str) -> AdapterFiles:
        """Copy the adapter `name` into the cache, and return its folder and version. Prune old copies too.

        Raise ModelNotFound if the bucket lacks it, and Unavailable if S3 cannot be reached.
        """
        from aviary.weights.s3 import EmptyPrefix, OutOfReach, fetch_from_s3

        mirror = S3Mirror(bucket_uri=f"{self._location}/{name}")
        try:
            folder = fetch_from_s3(
                mirror, self._cache, ADAPTER, weights=True, progress=lambda *_: None, clients=self._clients
            )
        except EmptyPrefix:
            raise ModelNotFound("It is not in the model's lora_source.") from None
        except OutOfReach:
            raise Unavailable("The model's lora_source cannot be reached. Try again shortly.") from None
        (folder.parent / _USE_MARK).touch()
        if time.monotonic() - self._pruned_at > _PRUNE_PERIOD_S:
            self._pruned_at = time.monotonic()
            prune_copies(folder.parent.parent, _MAX_COPIED_BYTES)
        return AdapterFiles(folder, folder.name)


def prune_copies(copies: Path, max_bytes: int) -> None:
    """Delete the least recently used adapters beyond `max_bytes`, but none used in the last ten minutes."""
    with suppress(OSError):  # Another replica is pruning too.
        uses = sorted(
            ((mark.stat().st_mtime, mark.parent) for mark in copies.glob(f"*/{_USE_MARK}")), reverse=True
        )
        for used_at, home in uses:
            max_bytes -= sum(file.stat().st_size for file in home.glob("*/adapter_model.*"))
            if max_bytes < 0 and time.time() - used_at > _MIN_IDLE_S:
                shutil.rmtree(home)


def open_source(location: str) -> FolderSource | BucketSource:
    """Return the adapter source for a `lora_source`: an s3:// prefix, or a folder."""
    return BucketSource(location) if location.startswith("s3://") else FolderSource(location)
