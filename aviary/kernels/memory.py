"""Zeroed memory that costs nothing until it is touched, and copies to a GPU that cost no wait."""

import math
import mmap
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray

_ARENA_BYTES = 1 << 30
_ALIGNMENT = 256


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, *, huge: bool = False) -> torch.Tensor:
    """Return a zeroed tensor whose pages are committed only when they are touched.

    `huge` pages spare the TLB, and are committed 2 MB at a time.
    """
    size = max(math.prod(shape) * dtype.itemsize, 1)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with suppress(AttributeError, OSError):  # Only Linux has them, and it may have them off.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array to the device, through pinned memory so that the host does not wait."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Arena:
    """Lays tensors end to end on huge pages, which most matrices are too small to fill alone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a zeroed tensor from the arena, and map more memory if it is full."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = lazy_zeros((max(size, _ARENA_BYTES),), torch.uint8, huge=True)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
