"""A rank's layers as they are once loaded, kept in a file so that the next start reads and packs nothing.

The file holds the tensors' bytes, a pickle of the rest, and that pickle's length. Its name covers the
checkpoint, the precision, the shard, the instruction set and the code that made it.
"""

import io
import logging
import mmap
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import torch

from aviary import kernels, modeling
from aviary.files import replacing, stamp_of
from aviary.kernels.memory import lazy_zeros
from aviary.weights import packed_files

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

LEAST_BYTES = 1 << 24  # Less is packed sooner than it is found.
_ALIGNMENT, _LENGTH_BYTES = 256, 8
_SLACK = 1 << 16  # The kernels read a little past a matrix's end.


def stamp_inputs(folders: Sequence[Path]) -> object:
    """It changes with any of the checkpoints' files, and with the code that computes on them."""
    code = [
        stamp_of(Path(each), "**/*.[ps][yo]") for package in (kernels, modeling) for each in package.__path__
    ]
    return [code, torch.__version__, *map(stamp_of, folders)]


class PackedWeights:
    def __init__(self, name: str, *, is_mapped: bool) -> None:
        """Mapped weights are shared between processes. A copy lies on huge pages, and is quicker to use."""
        self._name, self._is_mapped = name, is_mapped
        self.writing: threading.Thread | None = None

    def load(
        self, folders: Sequence[Path], settings: object, shared: Sequence[object], build: Callable[[], Loaded]
    ) -> Loaded:
        """The result may refer to the `shared` objects, which are not stored."""
        key = repr([settings, stamp_inputs(folders)])
        path = packed_files.path_for(self._name, sha256(key.encode()).hexdigest()[:32])
        with suppress(
            OSError, ValueError, EOFError, RuntimeError, pickle.UnpicklingError
        ):  # It is made anew.
            if packed_files.most_bytes():
                loaded: Loaded = _read(path, shared, is_mapped=self._is_mapped)
                return loaded
        loaded = build()
        description, tensors = _describe(loaded, shared)
        if sum(tensor.nbytes for _, tensor in tensors) >= LEAST_BYTES:
            self.writing = threading.Thread(target=_write, args=[path, description, tensors], daemon=True)
            self.writing.start()
        return loaded


def _describe(loaded: object, shared: Sequence[object]) -> tuple[bytes, list[tuple[int, torch.Tensor]]]:
    placed: dict[int, tuple[int, torch.Tensor]] = {}
    known, end = {id(each): index for index, each in enumerate(shared)}, 0

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> object:
            nonlocal end
            if not isinstance(value, torch.Tensor):
                return known.get(id(value))
            if id(value) not in placed:
                placed[id(value)] = end, value
                end += value.nbytes + -value.nbytes % _ALIGNMENT
            return placed[id(value)][0], value.dtype, tuple(value.shape)

    Pickler(description := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(loaded)
    return description.getvalue(), list(placed.values())


def _write(path: Path, description: bytes, tensors: list[tuple[int, torch.Tensor]]) -> None:
    try:
        if packed_files.make_room(sum(tensor.nbytes for _, tensor in tensors)):
            with replacing(path) as file:
                for start, tensor in tensors:
                    file.write(bytes(start - file.tell()))
                    file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
                file.write(bytes(_SLACK) + description + sha256(description).digest())
                file.write(len(description).to_bytes(_LENGTH_BYTES))
    except OSError as error:
        logger.warning("The packed weights could not be kept in %s: %s.", path.parent, error.strerror)


def _read(path: Path, shared: Sequence[object], *, is_mapped: bool) -> Any:
    with path.open("rb") as file:
        if (status := os.fstat(file.fileno())).st_uid != os.getuid():  # A pickle can run code.
            raise ValueError("The file is another user's.")
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        end = len(pages) - _LENGTH_BYTES - sha256().digest_size
        description = pages[max(end - int.from_bytes(pages[-_LENGTH_BYTES:]), 0) : end]
        if sha256(description).digest() != pages[end:-_LENGTH_BYTES]:
            raise ValueError("The file is damaged.")
        if is_mapped:
            data = torch.frombuffer(pages, dtype=torch.uint8)
        else:
            data = lazy_zeros((status.st_size,), torch.uint8, huge=True)
            file.readinto(data.numpy().data)
    os.utime(path)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            if isinstance(name, int):
                return shared[name]
            start, dtype, shape = name
            return data[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)

    return Unpickler(io.BytesIO(description)).load()
