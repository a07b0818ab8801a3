"""A packed file: safetensors, whose metadata has a description of the layers and a checksum of everything.

The tensors are named 0, 1 and so on. Padding tensors between them keep each aligned for the kernels.
"""

import json
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64_hexdigest

from aviary.errors import SetupError
from aviary.files import replacing
from aviary.kernels.memory import Arena
from aviary.machine import usable_cores

_ALIGNMENT, _LENGTH_BYTES = 256, 8
_SLACK = 1 << 16  # The kernels read a little past a matrix's end.
_MAX_THREADS = 8  # For checksums. More threads gain nothing, since memory bandwidth is the limit.
_DTYPES = {
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
}


class DamagedFile(SetupError):
    """A packed file is corrupt, or belongs to another user."""


def write_packed(path: Path, description: str, tensors: Sequence[torch.Tensor]) -> None:
    """Write `tensors` atomically as a safetensors file, with `description` and a checksum as metadata.

    Each tensor is aligned to 256 bytes, which the library's own writer cannot do.
    """
    named: dict[str, torch.Tensor] = {}
    for number, tensor in enumerate(tensors):
        named[str(number)] = tensor
        if gap := -tensor.nbytes % _ALIGNMENT:
            named[f"padding after {number}"] = torch.zeros(gap, dtype=torch.uint8)
    named["slack"] = torch.zeros(_SLACK, dtype=torch.uint8)
    metadata = {"layers": description, "checksum": _checksum(path, description, tensors)}
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in named.items():
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    with replacing(path, is_cache=True) as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        file.writelines(map(_bytes_of, named.values()))


class PackedFile:
    """Opens a file and verifies all of it. Its tensors are mapped, or else copied to huge pages."""

    def __init__(self, path: Path, *, is_mapped: bool) -> None:
        """Map a weight cache file, and raise DamagedFile if it fails its checksum or is another user's.

        Unless `is_mapped`, its tensors are copied into memory.
        """
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if status.st_uid != os.getuid():  # The kernels trust the sizes in it.
            raise DamagedFile(f"{path} is another user's.")
        try:
            with safe_open(path, "pt") as file:
                metadata, count = file.metadata() or {}, sum(map(str.isdecimal, file.keys()))
                self.tensors = [file.get_tensor(str(number)) for number in range(count)]
            self.description, self._checksum = metadata["layers"], metadata["checksum"]
        except (SafetensorError, KeyError):
            raise DamagedFile(f"{path} is damaged.") from None
        if not is_mapped:
            arena = Arena()
            self.tensors = [arena.zeros(tensor.shape, tensor.dtype).copy_(tensor) for tensor in self.tensors]
        self._verified_mtime_ns: int | None = None
        self.verify_if_written()

    def verify_if_written(self) -> None:
        """Verify the checksum if the file's mtime has changed, and raise DamagedFile on a mismatch."""
        if (mtime_ns := os.fstat(self._descriptor).st_mtime_ns) != self._verified_mtime_ns:
            if _checksum(self._path, self.description, self.tensors) != self._checksum:
                raise DamagedFile(f"{self._path} is damaged.")
            self._verified_mtime_ns = mtime_ns


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's raw bytes, with no copy if it is contiguous."""
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def _checksum(path: Path, description: str, tensors: Sequence[torch.Tensor]) -> str:
    """Hash a packed file's name, description, shapes and tensor contents, on several threads."""
    contents, threads = list(map(_bytes_of, tensors)), min(usable_cores(), _MAX_THREADS)

    def digest_share(thread: int) -> list[tuple[int, str]]:
        """Hash one thread's share of the tensors, and return each hash with its tensor's index."""
        return [(at, xxh3_64_hexdigest(contents[at])) for at in by_size[thread::threads]]

    by_size = sorted(range(len(contents)), key=lambda at: len(contents[at]))
    with ThreadPoolExecutor(threads) as pool:
        digests = sorted(each for share in pool.map(digest_share, range(threads)) for each in share)
    shapes = [(_DTYPES.get(tensor.dtype), *tensor.shape) for tensor in tensors]
    return xxh3_64_hexdigest(json.dumps([path.name, description, shapes, digests]).encode())
