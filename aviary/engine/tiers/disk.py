"""KV blocks as files, which replicas on one machine share.

A file's name is a hash of the model's identity and of the block's digest, which covers the API key.
"""

import errno
import logging
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from aviary.errors import SetupError
from aviary.files import remove_abandoned
from aviary.machine import cache_folder
from aviary.weights import caches

logger = logging.getLogger(__name__)

_DISK_BLOCK_BYTES = 4096  # A file takes up to this many bytes more than its content.
_MAX_UNWRITTEN_BYTES = 1 << 30  # Past this backlog, blocks are dropped, so a slow disk cannot fill memory.
_PRUNE_EVERY = 16  # Each pruning frees the size limit divided by this.


def tier_root() -> Path:
    """Return the folder that holds all models' KV block files."""
    return cache_folder() / "kv-v1"


class DiskTier:
    """One model's KV blocks on disk, written in the background and evicted oldest first."""

    def __init__(self, model: str, identity: str, max_bytes: int) -> None:
        """Create a model's folder of blocks, and start pruning it. `identity` names its weights and layout.

        `max_bytes` limits all blocks kept under the `model`'s id, by any version of it.
        """
        self._folder = tier_root() / sha256(model.encode()).hexdigest()[:16]
        self._identity, self._max_bytes = sha256(identity.encode()).digest(), max_bytes
        try:
            for folder in (tier_root(), self._folder):
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o700)
        except OSError as error:
            raise SetupError(
                f"{self._folder} cannot hold cache_tiers.disk_gb: {error.strerror}. Set AVIARY_CACHE."
            ) from None
        self._unwritten: dict[bytes, bytes] = {}
        self._block_bytes, self._bytes_until_prune, self._has_warned = 0, 0, False
        self._writer = ThreadPoolExecutor(1, "kv-disk")
        self._writer.submit(self._prune, 0)

    def has(self, key: bytes) -> bool:
        """Return whether a block is on disk, or queued to be written."""
        return key in self._unwritten or self._path(key).exists()

    def wants(self, key: bytes) -> bool:
        """Return whether a block is new, and the queue of writes has room for it."""
        return len(self._unwritten) * self._block_bytes < _MAX_UNWRITTEN_BYTES and not self.has(key)

    def get(self, key: bytes) -> bytes | None:
        """Return a block's content, or None if it is missing or damaged."""
        return self._unwritten.get(key) or caches.read_checked(self._path(key))

    def put(self, key: bytes, content: bytes) -> None:
        """Queue a block to be written in the background, unless it alone is over the size limit."""
        if len(content) + _DISK_BLOCK_BYTES <= self._max_bytes:
            self._unwritten[key], self._block_bytes = content, len(content)
            self._writer.submit(self._write, key, content)

    def wait(self) -> None:
        """Wait until all queued blocks are written."""
        self._writer.submit(int).result()

    def _path(self, key: bytes) -> Path:
        """Return a block's file, whose name hashes the model's identity with the key."""
        return self._folder / sha256(self._identity + key).hexdigest()

    def _write(self, key: bytes, content: bytes) -> None:
        """Write one block's file, pruning first if needed. A failure drops the block, and warns once."""
        size = len(content) + _DISK_BLOCK_BYTES
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # The cache may have been cleared.
            if size > min(self._bytes_until_prune, caches.spare_bytes(self._folder)):
                self._prune(size)
            if size > self._bytes_until_prune:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            self._bytes_until_prune -= size
            caches.write_checked(self._path(key), content)
        except OSError as error:
            if not self._has_warned:
                logger.warning("KV blocks cannot be written to %s: %s.", self._folder, error.strerror)
            self._has_warned = True
        finally:
            self._unwritten.pop(key, None)

    def _prune(self, size: int) -> None:
        """Evict old files to make room for at least `size` bytes, and usually a part of the limit.

        The folder is listed each time, since other replicas write to it too.
        """
        remove_abandoned(self._folder)
        files = caches.list_entries(self._folder.iterdir())
        held = sum(file.size for file in files)
        limit = min(self._max_bytes, held + caches.spare_bytes(self._folder))
        self._bytes_until_prune = min(max(limit // _PRUNE_EVERY, size), limit)
        caches.evict(files, held + max(self._bytes_until_prune, 0) - limit)
