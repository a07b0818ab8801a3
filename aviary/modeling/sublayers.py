"""The two halves of a pre-norm transformer layer, which Whisper and the vision towers share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from aviary.kernels.interface import Activation, Attention, Heads, Kernels, Norm, Program

Linear = tuple[torch.Tensor, torch.Tensor | None]  # A weight and its bias.


def pack_linears(
    kernels: Kernels[Any], linears: Sequence[Linear], *, gated: bool = False, bits: int = 16
) -> Any:
    """Stack the weights and biases of projections of one input, and pack them as one matrix."""
    biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in linears]
    weights = torch.cat([weight for weight, _ in linears])
    return kernels.pack(weights, torch.cat(biases), gated=gated, bits=bits)


class Buffers(NamedTuple):
    """The scratch buffers that all layers of one stack reuse."""

    hidden: torch.Tensor
    qkv: torch.Tensor
    attended: torch.Tensor
    activated: torch.Tensor

    @classmethod
    def allocate(cls, program: Program[Any], width: int, mlp_width: int) -> "Buffers":
        """Allocate a transformer layer's hidden, QKV, attention and MLP activation buffers in `program`."""
        return cls(*map(program.buffer, (width, 3 * width, width, mlp_width)))


class AttentionSublayer(NamedTuple):
    norm: Norm
    heads: Heads
    qkv: Any  # Only the queries' rows, if it attends to a cache that something else has filled.
    output: Any

    def record(self, program: Program[Any], buffers: Buffers, cache: torch.Tensor, style: Attention) -> None:
        """Append `hidden += attention(norm(hidden))` to `program`, with keys and values in `cache`."""
        hidden, qkv, attended, _ = buffers
        program.linear(hidden, self.qkv, qkv[:, : hidden.shape[1]] if style.borrows else qkv, norm=self.norm)
        program.attention(qkv, cache, self.heads, style, attended)
        program.linear(attended, self.output, hidden, add=True)


class MlpSublayer(NamedTuple):
    norm: Norm
    activation: Activation
    up: Any
    down: Any

    def record(self, program: Program[Any], buffers: Buffers) -> None:
        """Append `hidden += mlp(norm(hidden))` to `program`."""
        program.linear(buffers.hidden, self.up, buffers.activated, norm=self.norm, activation=self.activation)
        program.linear(buffers.activated, self.down, buffers.hidden, add=True)
