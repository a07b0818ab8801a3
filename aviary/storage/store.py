"""Named blobs in a folder or on S3. A blob appears whole or not at all."""

import errno
import heapq
import io
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, ClassVar

from filelock import FileLock

from aviary.errors import Unavailable
from aviary.files import remove_abandoned, replacing

UPDATE_WAIT_S = 60  # How long an update waits for other writers of the same blob.
_LONGEST_WRITE_S = 60  # A folder that has been empty for less may be about to get its file.
_FAULTS_OF_ONE_FILE = (errno.EACCES, errno.EIO, errno.EISDIR, errno.ELOOP)


class StorageError(Unavailable):
    """The state cannot be read or written. The message has its paths, so it is for the operator alone."""

    code = "storage_unavailable"


class Damaged(StorageError):
    """A stored file is not as it was written. Nothing may overwrite it."""

    def __str__(self) -> str:
        return f"{self.args[0]} in the state is damaged. Restore it from a backup."


class Unreadable(Damaged):
    """One stored file cannot be opened, though the store as a whole may be well."""

    def __str__(self) -> str:
        return str(self.args[0])


class Store(ABC):
    """A store of blobs, named by paths with `/`. Every method blocks, and is thread-safe."""

    CONCURRENCY: ClassVar[int] = 1  # How many small calls are worth making at once.

    @abstractmethod
    def put(self, name: str, content: IO[bytes]) -> None:
        """Write a blob atomically from a file, replacing any blob of that name."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes] | None:
        """Open a blob, or return None if it is missing. The file can seek, and survives a delete."""

    @abstractmethod
    def copy(self, name: str, target: str) -> None:
        """Copy the blob `name` to `target`, within the store."""

    @abstractmethod
    def names(self, folder: str, *, after: str = "", limit: int | None = None) -> list[str]:
        """Return the first `limit` names directly in a folder that sort after `after`, in order."""

    @abstractmethod
    def walk(self, folder: str, *, after: str = "", limit: int | None = None) -> list[str]:
        """Return the first `limit` blobs' paths after `after`, at any depth under a folder, in order.

        The paths are relative to the folder. The names within any one folder must have equal length, or the
        order differs between stores. A disk cannot list part of a folder, so nesting keeps a page cheap
        there.
        """

    @abstractmethod
    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a blob with what `change` makes of it, losing no other process's update.

        `change` gets None if there is no blob. It may be called several times, and may raise to give up.
        """

    @abstractmethod
    def stamps(self, folder: str, start: str = "") -> dict[str, str]:
        """Map each name in a folder that begins with `start` to a version tag that every write changes."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Return a blob's size in bytes, or None if it is missing."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a blob, if it exists."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None:
        """Delete every blob under a folder, at any depth."""

    def remove_leftovers(self) -> None:  # noqa: B027
        """Delete what killed writers have left unfinished. A bucket has nothing of the kind."""

    def write(self, name: str, content: bytes) -> None:
        """Write a blob atomically from bytes, replacing any blob of that name."""
        self.put(name, io.BytesIO(content))

    def read(self, name: str) -> bytes | None:
        """Return a blob's content, or None if it is missing."""
        if (file := self.open(name)) is None:
            return None
        with file:
            return file.read()


class FolderStore(Store):
    """A store in a local or shared folder, with a file for each blob."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @contextmanager
    def _path(self, name: str) -> Iterator[Path]:
        """Yield a name's path, and turn an OSError in the block into StorageError."""
        try:
            yield self._root / name
        except OSError as error:
            raise StorageError(f"{self._root / name}: {error.strerror or error}.") from None

    def _make_parents(self, name: str) -> None:
        """Create the folders above a blob, readable only by their owner."""
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in reversed(Path(name).parents):
            (self._root / folder).mkdir(0o700, exist_ok=True)  # Private, since they hold prompts.

    def put(self, name: str, content: IO[bytes]) -> None:
        """Copy `content` to a temporary file, and rename it into place."""
        with self._path(name) as path:
            self._make_parents(name)
            with replacing(path) as file:
                shutil.copyfileobj(content, file)

    def open(self, name: str) -> IO[bytes] | None:
        """Open a blob's file, or return None if it is missing.

        Raise Unreadable if only this file is at fault, as with its permissions, and otherwise StorageError.
        """
        with self._path(name) as path, suppress(FileNotFoundError):
            try:
                return path.open("rb")
            except OSError as error:
                if error.errno in _FAULTS_OF_ONE_FILE:
                    raise Unreadable(f"{path}: {error.strerror}.") from None
                raise
        return None

    def copy(self, name: str, target: str) -> None:
        """Copy a blob to `target`, as a hard link where the file system has those."""
        with self._path(name) as path:
            self._make_parents(target)
            try:
                os.link(path, self._root / target)
            except OSError:  # Not every file system has links.
                with path.open("rb") as file:
                    self.put(target, file)

    def names(self, folder: str, *, after: str = "", limit: int | None = None) -> list[str]:
        """Return the first `limit` names in a folder after `after`, sorted, without hidden files."""
        with self._path(folder) as path, suppress(FileNotFoundError):
            # Path.iterdir takes several times as long.
            names = [name for name in os.listdir(path) if name > after and name[0] != "."]  # noqa: PTH208
            return sorted(names) if limit is None else heapq.nsmallest(limit, names)
        return []

    def walk(self, folder: str, *, after: str = "", limit: int | None = None) -> list[str]:
        """Return the first `limit` paths after `after`, at any depth under a folder, in order.

        Old, empty subfolders are deleted on the way.
        """
        with self._path(folder) as path:
            return list(islice(_walk(path, "", after), limit))

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a blob with what `change` makes of it, under a file lock."""
        with self._path(name) as path:
            self._make_parents(name)
            with FileLock(path.with_name(f".{path.name}.lock"), UPDATE_WAIT_S).acquire(poll_interval=0.002):
                self.write(name, change(self.read(name)))

    def stamps(self, folder: str, start: str = "") -> dict[str, str]:
        """Map a folder's names that begin with `start` to their inode, change time and size."""
        stamps = {}
        for name in self.names(folder):
            if name.startswith(start):
                with self._path(f"{folder}/{name}") as path, suppress(FileNotFoundError):
                    status = path.lstat()
                    stamps[name] = f"{status.st_ino}.{status.st_ctime_ns}.{status.st_size}"
        return stamps

    def size(self, name: str) -> int | None:
        """Return a blob's size in bytes, or None if it is missing."""
        with self._path(name) as path, suppress(FileNotFoundError):
            return path.stat().st_size
        return None

    def delete(self, name: str) -> None:
        with self._path(name) as path:
            path.unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with self._path(folder) as path, suppress(FileNotFoundError):
            shutil.rmtree(path)

    def remove_leftovers(self) -> None:
        """Delete the temporary files that killed writers have left, in every folder."""
        for folder, _, names in os.walk(self._root):
            if any(name.startswith(".") for name in names):
                remove_abandoned(Path(folder))


def _walk(root: Path, prefix: str, after: str) -> Iterator[str]:
    """Yield the files under `prefix` that sort after `after`, and remove the empty folders on the way."""
    try:
        entries = sorted(os.scandir(root / prefix), key=lambda entry: entry.name)
    except FileNotFoundError:
        return
    if prefix and not entries:
        with suppress(OSError):
            if time.time() - (root / prefix).stat().st_mtime > _LONGEST_WRITE_S:
                (root / prefix).rmdir()
    for entry in entries:
        name = prefix + entry.name
        if entry.is_dir(follow_symlinks=False):
            if name >= after[: len(name)]:
                yield from _walk(root, f"{name}/", after)
        elif name > after and not entry.name.startswith("."):
            yield name
