"""The tiers behind the KV cache: host memory, and then the disk."""

from cachetools import LRUCache

from aviary.engine.tiers.disk import DiskTier


class TieredStore:
    """KV blocks in host memory and on disk. The disk is written through, so it outlasts a restart."""

    def __init__(self, host_bytes: int, disk: DiskTier | None) -> None:
        self.disk = disk
        self._host: LRUCache[bytes, bytes] = LRUCache(host_bytes, getsizeof=len)

    def has(self, key: bytes) -> bool:
        """Return whether either tier has a block."""
        return key in self._host or bool(self.disk and self.disk.has(key))

    def wants(self, key: bytes, *, is_evicted: bool) -> bool:
        """Return whether any tier would store this block. Host memory takes only evicted ones."""
        for_host = is_evicted and self._host.maxsize and key not in self._host
        return bool(for_host or (self.disk and self.disk.wants(key)))

    def get(self, key: bytes) -> bytes | None:
        """Return a block's content from host memory or else from disk, or None."""
        if key in self._host:
            return self._host[key]
        return self.disk.get(key) if self.disk else None

    def put(self, key: bytes, content: bytes, *, is_evicted: bool) -> None:
        """Store a block on disk, and in host memory too if it was evicted from the KV cache."""
        if self.disk and self.disk.wants(key):
            self.disk.put(key, content)
        if is_evicted and key not in self._host and len(content) <= self._host.maxsize:
            self._host[key] = content
