"""A weight matrix that transformers takes for a float32 tensor, and that the CPU kernels multiply."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from aviary.kernels.batch import Batch, pack_texts
from aviary.kernels.interface import BatchLimits, Kernels, Program

_PASS_ROWS = 512  # More rows than this are multiplied in several passes.
# A program's scratch memory grows with its rows, so only those for a step of decoding are kept.
_DECODING_ROWS = 32


@cache
def _batch_of(rows: int) -> Batch:
    """Return a batch that tells a program only how many rows are live."""
    return pack_texts([[0] * rows])


class Products:
    """Runs single products and lookups on the CPU kernels, through buffers that all matrices share."""

    def __init__(self, kernels: Kernels[Any]) -> None:
        self.kernels = kernels
        self._buffers: dict[tuple[str, int], tuple[torch.Tensor, NDArray[np.float32]]] = {}

    def new_program(self) -> Program[Any]:
        """Begin recording a program that takes one pass's rows."""
        return self.kernels.new_program(BatchLimits(_PASS_ROWS, _PASS_ROWS, 1))

    def buffer(self, use: str, width: int) -> tuple[torch.Tensor, NDArray[np.float32]]:
        """Return the shared buffer for a use and a width, as a tensor and as an array."""
        if (use, width) not in self._buffers:
            tensor = self.new_program().buffer(width)
            self._buffers[use, width] = tensor, tensor.numpy()
        return self._buffers[use, width]


class PackedMatrix:
    """An [outputs, inputs] matrix in the kernels' layout."""

    def __init__(self, products: Products, weight: torch.Tensor) -> None:
        """Pack `weight`, of which no reference is kept."""
        self._products, self._packed = products, products.kernels.pack(weight)
        self.outputs, self.inputs = weight.shape
        self.nbytes: int = self._packed.data.nbytes
        self._x_buffer, self._x = products.buffer("input", self.inputs)
        self._out_buffer, self._out = products.buffer("output", self.outputs)
        self._for_decoding = self._record_product()

    def multiply(self, x: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        """Write `x @ weight.T` into `out`. Both have a row for each token."""
        program = self._for_decoding if len(x) <= _DECODING_ROWS else self._record_product()
        for start in range(0, len(x), _PASS_ROWS):
            rows = min(len(x) - start, _PASS_ROWS)
            self._x[:rows] = x[start : start + rows]
            program.run(_batch_of(rows))
            out[start : start + rows] = self._out[:rows]

    def look_up(self, indices: torch.Tensor) -> torch.Tensor:
        """Return the matrix's rows at `indices`, in float32, as an embedding table does."""
        program, wanted = self._products.new_program(), indices.flatten().int().numpy()
        program.embed(self._packed, range(self.outputs), self._x_buffer)
        found = np.empty((len(wanted), self.inputs), np.float32)
        for start in range(0, len(wanted), _PASS_ROWS):
            tokens = np.ascontiguousarray(wanted[start : start + _PASS_ROWS])
            program.run(_batch_of(len(tokens))._replace(tokens=tokens))
            found[start : start + len(tokens)] = self._x[: len(tokens)]
        return torch.from_numpy(found).view(*indices.shape, self.inputs)

    def _record_product(self) -> Program[Any]:
        """Return a new program that multiplies the shared input buffer into the shared output buffer."""
        program = self._products.new_program()
        program.linear(self._x_buffer, self._packed, self._out_buffer)
        return program


class KernelWeight(torch.nn.Parameter):
    """The weight of a Linear or an Embedding, for which `linear` and `embedding` run on the kernels.

    Some models compute with a weight in other ways, or change it. The first such operation unpacks it, and
    from then on it is an ordinary tensor to every operation.
    """

    matrix: PackedMatrix
    unpacked: torch.Tensor | None

    def __new__(cls, matrix: PackedMatrix) -> "KernelWeight":
        """Return a tensor with the matrix's shape, and no storage of its own."""
        shape = (matrix.outputs, matrix.inputs)
        weight: KernelWeight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        weight.matrix, weight.unpacked = matrix, None
        return weight

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that the weight really takes."""
        return self.matrix.nbytes + (0 if self.unpacked is None else self.unpacked.nbytes)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Run `linear` and `embedding` of a packed weight on the kernels, and leave the rest to torch."""
        on_kernels = _ON_KERNELS.get(function)
        if on_kernels and len(args) > 1 and type(args[1]) is cls and args[1].unpacked is None:
            return on_kernels(args[0], args[1].matrix, *args[2:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Run any other operation that needs a weight's values on its unpacked copy."""
        args, kwargs = tree_map_only(cls, cls._unpack, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _unpack(self) -> torch.Tensor:
        """Return the weight as an ordinary tensor, which is made once and kept."""
        if self.unpacked is None:
            with torch.inference_mode(False):  # Or no view of it could be taken outside that mode.
                self.unpacked = self.matrix.look_up(torch.arange(self.matrix.outputs))
        return self.unpacked


def _linear(x: torch.Tensor, matrix: PackedMatrix, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute torch's `linear` with a packed matrix."""
    # Copies go through numpy, which has less overhead, and starts no threads beside the kernels' own.
    rows = x.float().numpy().reshape(-1, matrix.inputs)
    out = np.empty((len(rows), matrix.outputs), np.float32)
    matrix.multiply(rows, out)
    if bias is not None:
        out += bias.numpy()
    return torch.from_numpy(out.reshape(*x.shape[:-1], matrix.outputs))


def _embedding(indices: torch.Tensor, matrix: PackedMatrix, *_: object, **_training: object) -> torch.Tensor:
    """Compute torch's `embedding` with a packed table. Its other arguments are for training."""
    return matrix.look_up(indices)


_ON_KERNELS: dict[object, Callable[..., torch.Tensor]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
}
