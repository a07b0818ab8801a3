"""JAX's compiled programs on disk. JAX's own cache never replaces a damaged file, and can fill the disk."""

from contextlib import suppress
from pathlib import Path

from jax._src import compilation_cache

from aviary.files import remove_abandoned
from aviary.weights import caches


class CheckedCache:
    """A folder of checksummed programs, with the methods of JAX's `CacheInterface`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this.
        remove_abandoned(folder)

    def get(self, key: str) -> bytes | None:
        """Return a compiled program, or None if it is missing or damaged. A damaged file is deleted."""
        return caches.read_checked(self._path / key)

    def put(self, key: str, value: bytes) -> None:
        """Store a compiled program if the disk has room. A failure to write is ignored."""
        with suppress(OSError):  # Then it is compiled again at the next start.
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            if len(value) <= caches.spare_bytes(self._path):
                caches.write_checked(self._path / key, value)


def set_compilation_cache(folder: Path) -> None:
    """Make JAX cache its compiled programs in `folder`. Call this before the first compile.

    It patches JAX, which has no public way to be given a cache.
    """
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.get_file_cache = lambda path: (CheckedCache(Path(path)), path)  # type: ignore[assignment,return-value]
