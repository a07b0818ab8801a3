"""A rank's layers as they are once loaded, kept in a file so that the next start reads and packs nothing.

Its name covers the checkpoint, the precision, the shard, the instruction set and the code that made it.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import torch
from xxhash import xxh3_128_hexdigest

from aviary import kernels, modeling
from aviary.files import stamp_of
from aviary.modeling.layer_json import describe_layers, rebuild_layers
from aviary.modeling.packed_format import DamagedFile, PackedFile, write_packed
from aviary.weights import caches, packed_files

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

MIN_CACHED_BYTES = 1 << 24  # A smaller model is quicker to pack again than to cache.


def _digest_code() -> list[str]:
    """Hash each .py and .so file of the kernels and the modeling code, for the weight cache's key."""
    roots = [Path(folder) for package in (kernels, modeling) for folder in package.__path__]
    paths = [path for root in roots for path in sorted(root.rglob("*")) if path.suffix in (".py", ".so")]
    return [xxh3_128_hexdigest(path.read_bytes()) for path in paths]


_CODE = _digest_code()  # At import, since an upgrade may replace the files while this process runs.


def stamp_inputs(folders: Sequence[Path]) -> object:
    """Return a value that changes with any of the checkpoints' files, and with the code that reads them."""
    return [_CODE, torch.__version__, *map(stamp_of, folders)]


class PackedWeights:
    """A disk cache of one rank's weights, in the kernels' layout."""

    def __init__(self, name: str, *, is_mapped: bool) -> None:
        """Set up the disk cache of the model `name`'s weights in the kernels' layout. No file is opened yet.

        With `is_mapped`, weights are used from an mmap of the file, which processes share. Otherwise they are
        copied to huge pages, which are quicker to use.
        """
        self._name, self._is_mapped = name, is_mapped
        self._mapped: PackedFile | None = None
        self.writing: threading.Thread | None = None

    def load(
        self, folders: Sequence[Path], settings: object, shared: Sequence[object], build: Callable[[], Loaded]
    ) -> Loaded:
        """Return the layers from the disk cache, or call `build` and cache its result in the background.

        The key covers the files in `folders`, `settings` and Aviary's code. The layers may refer to the
        `shared` objects, which are not stored. Tiny models are not cached.
        """
        if not packed_files.most_bytes():
            return build()
        stamp = stamp_inputs(folders)
        path = packed_files.path_for(self._name, sha256(repr([settings, stamp]).encode()).hexdigest()[:32])
        if file := self._open(path):
            self._mapped = file if self._is_mapped else None
            stored: Loaded = rebuild_layers(file.description, file.tensors, shared)
            return stored
        loaded = build()
        description, tensors = describe_layers(loaded, shared)
        is_worth_keeping = sum(tensor.nbytes for tensor in tensors) >= MIN_CACHED_BYTES
        # A new stamp means that the checkpoint changed while it was read.
        if is_worth_keeping and stamp == stamp_inputs(folders):
            self.writing = threading.Thread(
                target=_write_if_room, args=[path, description, tensors], daemon=True
            )
            self.writing.start()
        return loaded

    def check_intact(self) -> None:
        """Raise `DamagedFile` if the memory-mapped weight cache file has been altered since it was loaded."""
        if self._mapped:
            self._mapped.verify_if_written()

    def _open(self, path: Path) -> PackedFile | None:
        """Open a weight cache file and verify its checksum. Return None if it is missing or damaged.

        A damaged or unreadable file is deleted.
        """
        try:
            file = PackedFile(path, is_mapped=self._is_mapped)
        except FileNotFoundError:
            return None
        except (OSError, DamagedFile) as error:
            logger.warning("The weights are packed again: %s", error)
            with suppress(OSError):
                path.unlink()
            return None
        caches.mark_used(path)
        return file


def _write_if_room(path: Path, description: str, tensors: Sequence[torch.Tensor]) -> None:
    """Write a weight cache file if evicting older ones can make room for it. A failure is only logged."""
    try:
        if packed_files.make_room(sum(tensor.nbytes for tensor in tensors)):
            write_packed(path, description, tensors)
    except OSError as error:
        logger.warning("The packed weights could not be kept in %s: %s.", path.parent, error.strerror)
