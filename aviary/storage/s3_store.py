"""A store on S3. Credentials and the endpoint come from the usual AWS variables and files."""

import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError

from aviary.buckets import explain_answer, new_client, split_uri
from aviary.storage.store import UPDATE_WAIT_S, StorageError, Store

_IN_MEMORY_BYTES = 1 << 20
_MAX_DELETED = _MAX_LISTED = 1000  # S3's limits on the keys in one call.
_LOST_RACE = (404, 409, 412)  # Statuses of a conditional write that another writer has beaten.
_NO_BULK_DELETE = (400, 405, 501)  # Statuses from a store that lacks DeleteObjects, or rejects its checksum.
_UPLOADS = TransferConfig()
_UPLOADS.max_in_memory_upload_chunks = 3  # A chunk has 8 MB. By default an upload holds ten.


class S3Store(Store):
    CONCURRENCY = 8

    def __init__(self, uri: str) -> None:
        self._bucket, self._prefix = split_uri(uri)

    @cached_property
    def _client(self) -> Any:
        """The boto3 client, created at its first use."""
        return new_client(attempts=3)

    @contextmanager
    def _key(self, name: str, *, may_be_missing: bool = False) -> Iterator[str]:
        """Yield a name's S3 key, and turn boto3's errors in the block into StorageError.

        With `may_be_missing`, a missing object ends the block silently instead.
        """
        uri = f"s3://{self._bucket}/{self._prefix}{name}"
        try:
            yield self._prefix + name
        except ClientError as error:
            if not (may_be_missing and error.response["Error"].get("Code") in ("NoSuchKey", "404")):
                raise StorageError(f"{uri}: {explain_answer(error)}") from None
        except (BotoCoreError, Boto3Error, OSError, ValueError) as error:
            raise StorageError(f"{uri}: {error}.") from None

    def put(self, name: str, content: IO[bytes]) -> None:
        """Upload a file as the blob `name`, in parts if it is large."""
        with self._key(name) as key:
            self._client.upload_fileobj(content, self._bucket, key, Config=_UPLOADS)

    def open(self, name: str) -> IO[bytes] | None:
        """Download a blob into a temporary file, or return None if it is missing."""
        with self._key(name, may_be_missing=True) as key:
            body = self._client.get_object(Bucket=self._bucket, Key=key)["Body"]
            file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
            for piece in body.iter_chunks(_IN_MEMORY_BYTES):
                file.write(piece)
            file.seek(0)
            return file
        return None

    def copy(self, name: str, target: str) -> None:
        """Copy a blob to `target`, on the server's side."""
        with self._key(name) as key:
            source = {"Bucket": self._bucket, "Key": key}
            self._client.copy_object(Bucket=self._bucket, Key=self._prefix + target, CopySource=source)

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a blob with what `change` makes of it, by a conditional write.

        If another writer comes first, it starts again, for up to UPDATE_WAIT_S.
        """
        deadline = time.monotonic() + UPDATE_WAIT_S
        while True:
            content, condition = None, {"IfNoneMatch": "*"}
            with self._key(name, may_be_missing=True) as key:
                found = self._client.get_object(Bucket=self._bucket, Key=key)
                content, condition = found["Body"].read(), {"IfMatch": found["ETag"]}
            changed = change(content)
            with self._key(name) as key:
                try:
                    self._client.put_object(Bucket=self._bucket, Key=key, Body=changed, **condition)
                    return
                except ClientError as error:
                    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                    if status not in _LOST_RACE or time.monotonic() > deadline:
                        raise
            time.sleep(random.uniform(0, 0.05))

    def _entries(self, prefix: str, **options: object) -> list[dict[str, Any]]:
        """Return the listing's entries for all objects under a key prefix. `options` go to boto3."""
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix, **options
        )
        return [entry for page in pages for entry in page.get("Contents", ())]

    def _keys(self, prefix: str, **options: object) -> list[str]:
        """Return the keys of all objects under a key prefix. `options` go to boto3."""
        return [entry["Key"] for entry in self._entries(prefix, **options)]

    def stamps(self, folder: str, start: str = "") -> dict[str, str]:
        """Map a folder's names that begin with `start` to their ETags."""
        with self._key(f"{folder}/") as prefix:
            entries = self._entries(prefix + start, Delimiter="/")
            return {entry["Key"][len(prefix) :]: entry["ETag"] for entry in entries if entry["Key"] != prefix}

    def names(self, folder: str, *, after: str = "", limit: int | None = None) -> list[str]:
        """Return the first `limit` names directly in a folder that sort after `after`, in order."""
        return self._list(folder, after, limit, Delimiter="/")

    def walk(self, folder: str, *, after: str = "", limit: int | None = None) -> list[str]:
        """Return the first `limit` paths after `after`, at any depth under a folder, in order."""
        return self._list(folder, after, limit)

    def _list(self, folder: str, after: str, limit: int | None, **options: str) -> list[str]:
        """Return up to `limit` sorted keys after `after`, relative to a folder. `options` go to boto3."""
        # One more, since a console may have made an object for the folder itself.
        paging = {"MaxItems": limit + 1, "PageSize": min(limit + 1, _MAX_LISTED)} if limit else {}
        with self._key(f"{folder}/") as prefix:
            start = {"StartAfter": prefix + after} if after else {}
            keys = self._keys(prefix, PaginationConfig=paging, **start, **options)
            return sorted(filter(None, (key[len(prefix) :] for key in keys)))[:limit]

    def size(self, name: str) -> int | None:
        """Return a blob's size in bytes, or None if it is missing."""
        with self._key(name, may_be_missing=True) as key:
            return int(self._client.head_object(Bucket=self._bucket, Key=key)["ContentLength"])
        return None

    def delete(self, name: str) -> None:
        with self._key(name) as key:
            self._client.delete_object(Bucket=self._bucket, Key=key)

    def delete_folder(self, folder: str) -> None:
        with self._key(f"{folder}/") as prefix:
            keys = self._keys(prefix)
            for start in range(0, len(keys), _MAX_DELETED):
                self._delete_all(keys[start : start + _MAX_DELETED])

    def _delete_all(self, keys: list[str]) -> None:
        """Delete these keys in one call, or one by one if the store has no bulk delete."""
        try:
            answer = self._client.delete_objects(
                Bucket=self._bucket, Delete={"Objects": [{"Key": key} for key in keys]}
            )
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] not in _NO_BULK_DELETE:
                raise
            for key in keys:
                self._client.delete_object(Bucket=self._bucket, Key=key)
            return
        if errors := answer.get("Errors"):  # They come with the status 200.
            raise ClientError({"Error": errors[0]}, "DeleteObjects")
