"""A file on the command line: a path, or an s3:// URI."""

import os
from pathlib import Path
from typing import IO

from aviary.errors import InvalidRequest
from aviary.storage.store import Store
from aviary.storage.stores import open_store


class Location:
    def __init__(self, given: str) -> None:
        """Resolve a path or an s3:// URI, and open its folder as a store. The file need not exist.

        Raise InvalidRequest for a folder, or for another kind of URI.
        """
        self.given = given
        self._path = None if given.startswith("s3://") else Path(given).expanduser()
        if self._path and "://" in given:
            raise InvalidRequest(f"{given}: only paths and s3:// URIs can be used.")
        self.absolute = os.path.realpath(self._path) if self._path else _tidy(given)
        self.name = (str(self._path) if self._path else given).rpartition("/")[2]
        folder, _, self.stored_as = self.absolute.rpartition("/")
        if not self.name or folder == "s3:/" or (self._path and self._path.is_dir()):
            raise InvalidRequest(f"{given}: this is a folder. Name a file.")
        self.store: Store = open_store(folder or "/")

    def open(self) -> IO[bytes]:
        """Open the file for reading, or raise InvalidRequest."""
        try:
            file = self._path.open("rb") if self._path else self.store.open(self.stored_as)
        except OSError as error:
            raise InvalidRequest(f"{error.strerror}.") from None
        if file is None:
            raise InvalidRequest("No such object.")
        return file


def _tidy(uri: str) -> str:
    """Normalize an S3 URI as the store reads it, with no slashes around the key's folder."""
    folder, slash, name = uri.removeprefix("s3://").rpartition("/")
    return f"s3://{folder.strip('/')}{slash}{name}"
