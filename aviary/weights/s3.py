"""Checkpoints in an S3 bucket.

A copy lives in <cache>/s3-v1/<bucket's digest>/<listing's digest>/, so that a changed bucket never
alters files that running workers have open. A file gets its name only once it is whole. `current`
names the last copy that was complete, for starts without the network.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import boto3
from boto3.exceptions import Boto3Error
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from filelock import FileLock
from s3transfer.exceptions import RetriesExceededError

from aviary.config.schema import S3Mirror
from aviary.errors import SetupError
from aviary.weights.snapshot import MODEL, Layout, Progress, find_gap, metadata_names, weight_names
from aviary.weights.transfer import Advance, download_all


class _Object(NamedTuple):
    size: int
    etag: str


def fetch_from_s3(
    mirror: S3Mirror, cache: Path, layout: Layout = MODEL, *, weights: bool, progress: Progress
) -> Path:
    uri = mirror.bucket_uri.rstrip("/")
    home = cache / "s3-v1" / _digest([mirror.endpoint_url, uri])
    try:
        home.mkdir(parents=True, exist_ok=True)
        return _Bucket(mirror).copy_to(home, layout, weights=weights, progress=progress)
    except exceptions.ClientError as error:
        cause = error.response["Error"].get("Code", "an error")
        raise SetupError(f"{uri}: S3 answered {cause}. Check the URI and the AWS credentials.") from None
    except (exceptions.BotoCoreError, Boto3Error, OSError, ValueError) as error:
        if (home / "current").is_file():
            folder = home / (home / "current").read_text()
            if find_gap(folder, layout, weights=True) is None and _is_offline(error):
                return folder
        hint = " For a public bucket, set s3_mirror_config.anonymous." if "credentials" in str(error) else ""
        raise SetupError(f"{uri}: the download failed: {error}.{hint}") from None


def _is_offline(error: Exception) -> bool:
    return isinstance(error, exceptions.ConnectionError | exceptions.NoCredentialsError)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class _Bucket:
    def __init__(self, mirror: S3Mirror) -> None:
        self._uri = mirror.bucket_uri.rstrip("/")
        address, _, prefix = self._uri.removeprefix("s3://").partition("/")
        self._name = address.removeprefix("anonymous@")
        self._prefix = f"{prefix}/" if prefix else ""
        anonymous = mirror.anonymous or mirror.s3_sync_args or address != self._name
        options: dict[str, Any] = {"signature_version": UNSIGNED} if anonymous else {}
        config = Config(connect_timeout=5, retries={"max_attempts": 1}, max_pool_connections=80, **options)
        self._client = boto3.Session().client("s3", endpoint_url=mirror.endpoint_url, config=config)

    def copy_to(self, home: Path, layout: Layout, *, weights: bool, progress: Progress) -> Path:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._prefix)
        objects = {
            entry["Key"].removeprefix(self._prefix): _Object(entry["Size"], entry["ETag"])
            for page in pages
            for entry in page.get("Contents", ())
        }
        if not objects:
            needed = layout.config + ", a tokenizer" * layout.has_tokenizer
            raise SetupError(f"{self._uri} is empty. It must directly hold {needed} and weights.")
        folder = home / _digest(objects)
        self._download(metadata_names(objects, layout), objects, folder, lambda *_: None)
        if gap := find_gap(folder, layout, weights=False):
            raise SetupError(f"{self._uri}: {gap}.")
        names = weight_names(folder, layout, objects)
        if missing := [name for name in names if name not in objects]:
            raise SetupError(
                f"{self._uri}: {missing[0]} is missing. Weights must be safetensors or PyTorch files."
            )
        if weights:
            self._download(names, objects, folder, progress)
            if gap := find_gap(folder, layout, weights=True):
                raise SetupError(f"{self._uri}: {gap}. Upload it again.")
            pointer = home / f"current.{os.getpid()}"
            pointer.write_text(folder.name)
            pointer.replace(home / "current")
        return folder

    def _download(
        self, names: list[str], objects: dict[str, _Object], folder: Path, progress: Progress
    ) -> None:
        def download(name: str, advance: Advance) -> None:
            target, size = folder / name, objects[name].size
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_name(f".{target.name}.lock")):
                if target.is_file() and target.stat().st_size == size:
                    return advance(size)
                partial = target.with_name(f".{target.name}.partial")
                with partial.open("wb") as file:
                    try:
                        self._client.download_fileobj(self._name, self._prefix + name, file, Callback=advance)
                    except (Boto3Error, RetriesExceededError) as error:
                        cause = getattr(error, "last_exception", error)
                        raise SetupError(f"{self._uri}/{name}: the download failed: {cause}.") from None
                if partial.stat().st_size != size:
                    raise SetupError(f"{self._uri}/{name}: got {partial.stat().st_size} of {size} bytes.")
                partial.replace(target)
                return None

        download_all({name: objects[name].size for name in names}, download, progress)
