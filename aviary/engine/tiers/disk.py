"""KV blocks as files, which replicas on one machine share.

A file's name is a hash of the model's identity and of the block's digest, which covers the API key. It holds
a CRC-32 of that name and of the block, and then the block.
"""

import logging
import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from aviary.errors import SetupError
from aviary.machine import cache_folder

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 4
_MOST_UNWRITTEN_BYTES = 1 << 30  # A slow disk loses blocks, and does not fill the memory.
_PRUNE_EVERY = 16  # Parts of the limit.


def tier_root() -> Path:
    return cache_folder() / "kv-v1"


class DiskTier:
    def __init__(self, model: str, identity: str, most_bytes: int) -> None:
        """The limit is for all that has been kept under the `model`'s id, by any version of it."""
        self._folder = tier_root() / sha256(model.encode()).hexdigest()[:16]
        self._identity, self._most_bytes = sha256(identity.encode()).digest(), most_bytes
        try:
            for folder in (tier_root(), self._folder):
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o700)
        except OSError as error:
            raise SetupError(
                f"{self._folder} cannot hold cache_tiers.disk_gb: {error.strerror}. Set AVIARY_CACHE."
            ) from None
        self._unwritten: dict[bytes, bytes] = {}
        self._block_bytes, self._room, self._has_warned = 0, 0, False
        self._writer = ThreadPoolExecutor(1, "kv-disk")
        self._writer.submit(self._prune, 0)

    def has(self, key: bytes) -> bool:
        return key in self._unwritten or self._path(key).exists()

    def wants(self, key: bytes) -> bool:
        return len(self._unwritten) * self._block_bytes < _MOST_UNWRITTEN_BYTES and not self.has(key)

    def get(self, key: bytes) -> bytes | None:
        if content := self._unwritten.get(key):
            return content
        path = self._path(key)
        with suppress(OSError):
            with path.open("rb", buffering=0) as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.readall()
            if content and checksum == _checksum(path, content):
                os.utime(path)
                return content
            path.unlink()
        return None

    def put(self, key: bytes, content: bytes) -> None:
        if len(content) + _CHECKSUM_BYTES <= self._most_bytes:
            self._unwritten[key], self._block_bytes = content, len(content)
            self._writer.submit(self._write, key, content)

    def wait(self) -> None:
        """Until all that it was given is written."""
        self._writer.submit(int).result()

    def _path(self, key: bytes) -> Path:
        return self._folder / sha256(self._identity + key).hexdigest()

    def _write(self, key: bytes, content: bytes) -> None:
        path, size = self._path(key), len(content) + _CHECKSUM_BYTES
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        try:
            if size > self._room:
                self._prune(size)
            self._room -= size
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # The cache may have been cleared.
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.writelines((_checksum(path, content), content))
            partial.replace(path)
        except OSError as error:
            if not self._has_warned:
                logger.warning("KV blocks cannot be written to %s: %s.", self._folder, error.strerror)
            self._has_warned = True
        finally:
            self._unwritten.pop(key, None)

    def _prune(self, size: int) -> None:
        """Make room for a part of the limit. The folder is listed each time, since others write to it too."""
        files = []
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                files.append(((stat := path.stat()).st_mtime_ns, stat.st_size, path))
        self._room = max(self._most_bytes // _PRUNE_EVERY, size)
        excess = sum(own for _, own, _ in files) + self._room - self._most_bytes
        for _, own, path in sorted(files):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= own


def _checksum(path: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
