"""Checkpoints in an S3 bucket.

A copy lives in <cache>/s3-v1/<bucket's digest>/<listing's digest>/, so that a changed bucket never
alters files that running workers have open. A file gets its name only once it is whole, and its hash is
kept beside it as .NAME.xxh3. `current` names the last copy that was complete, for starts without the network.
"""

import hashlib
import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from boto3.exceptions import Boto3Error
from botocore import exceptions
from filelock import FileLock
from xxhash import xxh3_64

from aviary.buckets import explain_answer, is_transient, new_client, split_uri
from aviary.config.schema import S3Mirror
from aviary.errors import SetupError
from aviary.files import remove_abandoned, replacing
from aviary.weights.snapshot import (
    MODEL,
    Layout,
    Progress,
    find_missing_or_damaged,
    metadata_names,
    weight_names,
)
from aviary.weights.transfer import Advance, is_unchanged_since_download, progress_counter

logger = logging.getLogger(__name__)

# A large model takes thousands of requests, of which a few always fail. A listing must give up soon, so
# that a start without the network is quick.
_LISTING_ATTEMPTS, _DOWNLOAD_ATTEMPTS = 2, 8
_PARALLEL_FILES = 8


class _StoredObject(NamedTuple):
    size: int
    etag: str


class EmptyPrefix(SetupError):
    """The bucket has nothing under a checkpoint's prefix."""


class OutOfReach(SetupError):
    """S3 did not answer, or failed. It may work later."""


class S3Clients:
    """A bucket's boto3 clients, which many checkpoints may share. Each is slow to make, so is made lazily."""

    def __init__(self, mirror: S3Mirror) -> None:
        """Take the endpoint from `mirror`, and whether to send unsigned requests."""
        is_public = mirror.anonymous or mirror.s3_sync_args or mirror.bucket_uri.startswith("s3://anonymous@")
        self._new = partial(new_client, endpoint_url=mirror.endpoint_url, anonymous=bool(is_public))

    @cached_property
    def listing(self) -> Any:
        """The client for listing a prefix."""
        return self._new(attempts=_LISTING_ATTEMPTS)

    @cached_property
    def downloading(self) -> Any:
        """The client for downloading objects."""
        return self._new(attempts=_DOWNLOAD_ATTEMPTS)

    def open(self) -> tuple[Any, Any]:
        """Create both clients now, with the environment's current credentials."""
        return self.listing, self.downloading


def fetch_from_s3(
    mirror: S3Mirror,
    cache: Path,
    layout: Layout = MODEL,
    *,
    weights: bool,
    progress: Progress,
    clients: S3Clients | None = None,
) -> Path:
    """Download a checkpoint from S3 into `cache`, with its weights if asked, and return its folder.

    Intact files are not downloaded again. If S3 is out of reach, return the last complete copy, or raise
    OutOfReach if there is none.
    """
    uri = mirror.bucket_uri.rstrip("/")
    home = cache / "s3-v1" / _digest([mirror.endpoint_url, uri])
    try:
        return _Bucket(mirror, clients or S3Clients(mirror)).copy_to(
            home, layout, weights=weights, progress=progress
        )
    except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error, OSError, ValueError) as error:
        if _is_out_of_reach(error) and (folder := _last_complete_copy(home, layout)):
            logger.warning("%s: the last complete copy is used. %s", uri, _explain(error))
            return folder
        raise _as_setup_error(uri, error) from None


def _as_setup_error(uri: str, error: Exception) -> SetupError:
    """Return an OutOfReach for a transient boto3 error, and a plain SetupError for any other."""
    return (OutOfReach if _is_out_of_reach(error) else SetupError)(f"{uri}: {_explain(error)}")


def _last_complete_copy(home: Path, layout: Layout) -> Path | None:
    """Return the folder of the last complete download from S3, which the file `home/current` names.

    Return None if there is none, or if one of its files is missing or damaged.
    """
    with suppress(OSError, ValueError, SetupError):
        folder = home / (home / "current").read_text()
        downloaded = (receipt.with_name(receipt.stem[1:]) for receipt in folder.rglob(".*.xxh3"))
        if find_missing_or_damaged(folder, layout, weights=True) is None and all(map(_is_intact, downloaded)):
            return folder
    return None


def _receipt_of(path: Path) -> Path:
    """Return the path of the hidden file that holds a downloaded file's hash."""
    return path.with_name(f".{path.name}.xxh3")


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest().encode()


def _write_receipt(path: Path) -> None:
    """Store a downloaded file's hash beside it."""
    with replacing(_receipt_of(path)) as receipt:
        receipt.write(_hash_file(path))


def _is_intact(path: Path) -> bool:
    """Return whether a downloaded file is untouched, or else still has the hash that is stored beside it."""
    with suppress(OSError):
        receipt = _receipt_of(path)
        return is_unchanged_since_download(path, receipt, lambda: _hash_file(path) == receipt.read_bytes())
    return False


def _is_out_of_reach(error: Exception) -> bool:
    """Return whether an error means that S3 cannot be reached, rather than that it refused.

    Missing credentials count, since a machine that is cut off loses its role's credentials too.
    """
    if isinstance(error, exceptions.ClientError):
        return is_transient(error)
    return isinstance(
        error, exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.NoCredentialsError
    )


def _explain(error: Exception) -> str:
    """Word an S3 error for the user, with a hint if credentials are missing."""
    if isinstance(error, exceptions.ClientError):
        return explain_answer(error)
    hint = " For a public bucket, set s3_mirror_config.anonymous." if "credentials" in str(error) else ""
    return f"the download failed: {getattr(error, 'last_exception', error)}.{hint}"


def _digest(value: object) -> str:
    """Return a short, stable hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class _Bucket:
    def __init__(self, mirror: S3Mirror, clients: S3Clients) -> None:
        self._uri = mirror.bucket_uri.rstrip("/")
        address, self._prefix = split_uri(self._uri)
        self._name, self._clients = address.removeprefix("anonymous@"), clients

    def copy_to(self, home: Path, layout: Layout, *, weights: bool, progress: Progress) -> Path:
        """Download the checkpoint into a subfolder of `home` named after the bucket's listing, and return it.

        With `weights`, it also becomes the last complete copy. Raise EmptyPrefix if the prefix has no
        objects, and SetupError if a file is missing or damaged.
        """
        lister = self._clients.listing.get_paginator("list_objects_v2")
        pages = lister.paginate(Bucket=self._name, Prefix=self._prefix)
        objects = {
            entry["Key"].removeprefix(self._prefix): _StoredObject(entry["Size"], entry["ETag"])
            for page in pages
            for entry in page.get("Contents", ())
        }
        if not objects:
            needed = layout.config + ", a tokenizer" * layout.has_tokenizer
            raise EmptyPrefix(f"{self._uri} is empty. It must directly hold {needed} and weights.")
        folder = home / _digest(objects)
        self._download(metadata_names(objects, layout), objects, folder, lambda *_: None)
        if gap := find_missing_or_damaged(folder, layout, weights=False):
            raise SetupError(f"{self._uri}: {gap}.")
        names = weight_names(folder, layout, objects)
        if missing := [name for name in names if name not in objects]:
            raise SetupError(
                f"{self._uri}: {missing[0]} is missing. Weights must be safetensors or PyTorch files."
            )
        if weights:
            self._download(names, objects, folder, progress)
            if gap := find_missing_or_damaged(folder, layout, weights=True):
                raise SetupError(f"{self._uri}: {gap}. Upload it again.")
            with replacing(home / "current") as pointer:
                pointer.write(folder.name.encode())
        return folder

    def _download(
        self, names: list[str], objects: dict[str, _StoredObject], folder: Path, progress: Progress
    ) -> None:
        """Download the objects `names` into `folder` in parallel, and report progress."""

        def download(name: str) -> None:
            """Download one object under a file lock, unless an intact copy is there."""
            target, size = folder / name, objects[name].size
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_name(f".{target.name}.lock")):
                has_its_size = target.is_file() and target.stat().st_size == size
                if has_its_size and not _receipt_of(target).exists():  # Earlier releases wrote none.
                    _write_receipt(target)
                if has_its_size and _is_intact(target):
                    advance(size)
                    return
                with replacing(target) as file:
                    self._copy(name, objects[name], file, advance)
                _write_receipt(target)

        remove_abandoned(folder)
        advance = progress_counter(sum(objects[name].size for name in names), progress)
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            list(pool.map(download, names))

    def _copy(self, name: str, listed: _StoredObject, file: IO[bytes], advance: Advance) -> None:
        """Download one object into `file`, and check that its ETag and size are those that were listed."""
        uri, key = f"{self._uri}/{name}", self._prefix + name
        try:
            self._clients.downloading.download_fileobj(self._name, key, file, Callback=advance)
            etag = self._clients.downloading.head_object(Bucket=self._name, Key=key)["ETag"]
        except Exception as error:  # s3transfer's own errors have no common base.
            raise _as_setup_error(uri, error) from None
        # The size is not enough, since another fine-tune's shards have the same sizes.
        if etag.strip('"') != listed.etag.strip('"'):
            raise SetupError(f"{uri} changed during the download. Try again when its upload is done.")
        if (size := file.seek(0, os.SEEK_END)) != listed.size:
            raise SetupError(f"{uri}: got {size} of {listed.size} bytes.")
