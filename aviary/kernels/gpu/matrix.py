"""Packs weight matrices into the layouts that products.py reads."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from aviary.kernels.blocks import Blocks
from aviary.kernels.interface import Weight
from aviary.kernels.quantize import Grouped, quantize


class Matrix(NamedTuple):
    """A packed weight matrix on the GPU.

    With 4 bits, `data` is [tile, output, byte], with a tile's first inputs in the low nibbles and its others
    in the high ones. `scales` then is [group, output], with a float16 step and zero in each word.
    """

    data: torch.Tensor  # [output, input], except with 4 bits.
    scales: torch.Tensor | None  # With 8 bits, one for each output.
    bits: int
    group: int
    outputs: int
    bias: torch.Tensor | None
    gated: bool
    # Blocks are [output, byte], with their headers as `scales`. Codes of over four bits take a byte.
    # A 32-bit word has its even codes in its low half, and its odd ones in its high half.
    blocks: tuple[str, int, int] = ("", 0, 0)  # The blocks' kind, bits per code and fields per header.
    units: torch.Tensor | None = None  # The row scales of a block-quantized matrix.


def pack_matrix(
    weight: Weight,
    bias: torch.Tensor | None,
    *,
    gated: bool,
    bits: int,
    dtype: torch.dtype,
    device: str,
) -> Matrix:
    """Copy a weight to the GPU in the layout of `Matrix`. A plain tensor is quantized to `bits`."""
    common = (weight.shape[0], None if bias is None else bias.to(device, dtype, copy=True), gated)
    if isinstance(weight, Blocks):
        weight = weight.to(device).padded()
        (headers, units), data = weight.headers(), weight.codes
        per_half = 4 if weight.bits == 4 else 2
        data = data.unflatten(1, (-1, per_half, 2)).transpose(2, 3).flatten(1)
        data = data[:, ::2] | data[:, 1::2] << 4 if weight.bits == 4 else data
        how = (weight.kind, weight.bits, headers.shape[2])
        return Matrix(data.contiguous(), headers.contiguous(), 8, weight.group, *common, how, units)
    if isinstance(weight, torch.Tensor):
        if bits == 16:
            data = weight.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            return Matrix(data, None, 16, 0, *common)
        rounded = quantize(weight.to(device), bits)
        if rounded.steps is None or rounded.offsets is None:
            return Matrix(rounded.codes.contiguous(), rounded.scales, 8, 0, *common)
        steps = rounded.steps.float()
        weight = Grouped(rounded.nibbles(), steps * rounded.scales[:, None], -8.0 * rounded.offsets / steps)
    codes, steps, zeros = (part.to(device) for part in weight)
    group = codes.shape[1] // steps.shape[1]
    half = min(group, 64)
    missing = -codes.shape[1] % (2 * half)
    low, high = pad(codes, (0, missing)).unflatten(1, (-1, 2, half)).unbind(2)
    words = pad(torch.stack([steps, zeros], dim=2).half().view(torch.int32)[..., 0], (0, missing // group))
    return Matrix((low | high << 4).transpose(0, 1).contiguous(), words.T.contiguous(), 4, group, *common)
