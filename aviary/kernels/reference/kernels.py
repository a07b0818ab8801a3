"""The kernel interface, on plain torch."""

from collections.abc import Sequence

import torch

from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.blocks import Blocks
from aviary.kernels.interface import BatchLimits, Draw, Heads, Kernels, Weight
from aviary.kernels.quantize import Grouped, Quantized, quantize
from aviary.kernels.reference.program import Dense, ReferenceProgram
from aviary.kernels.reference.sampler import draw_token


class ReferenceKernels(Kernels[Dense]):
    name = "torch"

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype, self.device = dtype, device

    def pack(
        self, weight: Weight, bias: torch.Tensor | None = None, *, gated: bool = False, bits: int = 16
    ) -> Dense:
        stored: Weight | Quantized
        if isinstance(weight, Blocks):
            stored = weight.to(self.device)
        elif isinstance(weight, Grouped):
            stored = Grouped(*(part.to(self.device, copy=True) for part in weight))
        elif bits == 16:
            stored = weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            stored = quantize(weight.to(self.device), bits)
        parts = [stored] if isinstance(stored, torch.Tensor) else stored
        self.weight_bytes += sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))
        if bias is not None:
            bias = bias.to(
                self.device, self.dtype if isinstance(stored, torch.Tensor) else torch.float32, copy=True
            )
        return Dense(stored, weight.shape[1], bias, gated)

    def pack_heads(self, weights: torch.Tensor) -> Dense:
        """Pack [head, output, input] matrices for `linear_by_head`."""
        return self.pack(weights)

    def block_bytes(self, heads: Heads) -> int:
        """Return the size of one KV block of one layer."""
        return (
            BLOCK_TOKENS
            * 2
            * heads.kv
            * (heads.dim + 4 if heads.int8_cache else heads.dim * self.dtype.itemsize)
        )

    def new_program(self, capacity: BatchLimits) -> ReferenceProgram:
        return ReferenceProgram(capacity.rows, self.dtype, self.device)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        return torch.tensor([draw_token(logits[draw.row], draw) for draw in draws], device=logits.device)
