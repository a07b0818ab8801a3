"""The kernel interface, on Triton and cuBLAS."""

from collections.abc import Sequence

import torch

from aviary.kernels.gpu import fp8, sampler
from aviary.kernels.gpu.cache import block_items
from aviary.kernels.gpu.matrix import Matrix, pack_matrix
from aviary.kernels.gpu.program import TritonProgram
from aviary.kernels.interface import BatchLimits, Draw, Heads, Kernels, Weight


class TritonKernels(Kernels[Matrix]):
    name = "triton"

    def __init__(self, dtype: torch.dtype, device: str = "cuda", processors: int = 0) -> None:
        """Create the kernels. Without a GPU, `processors` is the SM count to plan for."""
        self.dtype, self.device = dtype, device
        self._processors = processors or torch.cuda.get_device_properties(device).multi_processor_count

    def pack(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        bits: int = 16,
    ) -> Matrix:
        matrix = pack_matrix(weight, bias, gated=gated, bits=bits, dtype=self.dtype, device=self.device)
        self.weight_bytes += sum(part.nbytes for part in matrix[:2] if isinstance(part, torch.Tensor))
        return matrix

    def pack_fp8(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        """Pack a matrix as FP8, or as int8 if its shape is unsupported. Refuse GPUs without FP8."""
        if self.device != "cpu" and torch.cuda.get_device_capability() < (8, 9):
            return super().pack_fp8(weight)
        own_bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if not (matrix := fp8.pack(weight.to(self.device), own_bias, gated=gated)):
            return self.pack(weight, bias, gated=gated, bits=8)
        self.weight_bytes += matrix.data.nbytes + 4 * matrix.outputs
        return matrix

    def pack_heads(self, weights: torch.Tensor) -> Matrix:
        """Pack [head, output, input] matrices for `linear_by_head`."""
        return self.pack(weights)

    def block_bytes(self, heads: Heads) -> int:
        """Return the size of one KV block of one layer."""
        return block_items(heads) * (1 if heads.int8_cache else self.dtype.itemsize)

    def new_program(self, capacity: BatchLimits) -> TritonProgram:
        return TritonProgram(capacity, self.dtype, self.device, self._processors)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        return sampler.sample(logits, draws)
