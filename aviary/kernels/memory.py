"""Zeroed memory that costs nothing until it is touched, and copies to a GPU that cost no wait."""

import math
import mmap
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray

_ARENA_BYTES = 1 << 30
_ALIGNMENT = 256


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Arena:
    """Lays tensors end to end on huge pages, which most matrices are too small to fill alone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            pages = _map(max(size, _ARENA_BYTES))
            with suppress(AttributeError, OSError):  # Only Linux has them, and it may have them off.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
