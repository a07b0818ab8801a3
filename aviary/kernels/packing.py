"""Lays matrices out as the products in csrc/ read them."""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from aviary.kernels.block_layout import PANEL_VECTORS, BlockEncoder, Encoded
from aviary.kernels.blocks import Blocks, stack
from aviary.kernels.interface import Weight
from aviary.kernels.memory import Arena
from aviary.kernels.quantize import GROUP, Grouped, quantize, quantize_rotated, regroup

_COMPACT_SHARE = 0.8  # A compact matrix that is any larger has too many exceptions to be quicker.
_LEAST_FIXED_WEIGHTS = 1 << 16  # A smaller matrix takes little time as it is.


class Packed(NamedTuple):
    data: torch.Tensor  # int8
    bits: int  # 12 is bfloat16 in fixed point, or on AMX in the compact form.
    panels: int
    inputs: int  # Padded to whole groups.
    starts: torch.Tensor | None  # The offset of each compact panel, since they differ in size.
    scales: torch.Tensor | None
    gains: torch.Tensor | None  # A factor for each input, if the matrix is rotated.
    bias: torch.Tensor | None
    gated: bool
    outputs: int  # The number of outputs after gating.
    blocks: tuple[int, ...] | None = None  # The fields of a BlockFormat, if it is quantized in groups.


def _pad_rows(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    """Append rows of zeros, up to a multiple of `multiple` rows."""
    missing = -len(matrix) % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix


class Packer:
    def __init__(self, module: Any, *, compacts: bool) -> None:
        """Set up weight packing for the C++ `module`. `compacts` lets bfloat16 be stored in 12 bits."""
        self._module, self._compacts = module, compacts
        self._lanes, self._columns = module.LANES, module.LANES * PANEL_VECTORS
        self._encoder = BlockEncoder(
            module.LANES, multiplies_bytes=module.HAS_DOTS, byte_bias=module.BYTE_BIAS
        )
        self._arena = Arena()

    def split(self, weight: Weight) -> list[Weight]:
        """Split a fused matrix, such as QKV, where the quantization format of its parts changes.

        That saves widening the narrower parts. Any other matrix, and one whose cuts do not fall on the
        kernels' row tiles, is returned as a list of one.
        """
        if not isinstance(weight, Blocks) or not weight.parts:
            return [weight]
        runs: list[Weight] = [stack(list(run)) for _, run in groupby(weight.parts, Blocks.format)]
        return [weight] if any(run.shape[0] % self._columns for run in runs[:-1]) else runs

    def pack(self, weight: Weight, bias: torch.Tensor | None, gated: bool, bits: int) -> Packed:
        """Copy a weight matrix and its bias into the C++ matmul's tiled layout.

        A plain tensor is quantized if `bits` is 8 or 4. With 16, it may be compressed to 12 bits a weight.
        """
        outputs, inputs = weight.shape
        inputs, starts, scales, gains = inputs + -inputs % GROUP, None, None, None
        blocks = None
        if isinstance(weight, torch.Tensor) and bits == 16:
            panels = self.plain_panels(weight, gated)
        elif isinstance(weight, torch.Tensor) and bits == 8 and self._module.HAS_DOTS:
            (scales, codes, *_), gains = quantize_rotated(self._order_outputs(weight, gated))
            panels = self._by_lines((codes.view(torch.uint8) ^ self._module.BYTE_BIAS).view(torch.int32))
        else:
            encoded = self._encode(weight, gated, bits)
            bits, scales, blocks = encoded.bits, encoded.scales, tuple(encoded.format())
            panels = self._encoder.lay_out(encoded)
        count = len(panels)
        if bits == 16 and self._compacts and (compact := self._compact(panels)):
            bits, (panels, starts) = 12, compact
        elif bits == 16 and self._compacts and (fixed := self._in_fixed_point(panels)):
            bits, (panels, scales) = 12, fixed
        data = self._arena.zeros(tuple(panels.shape), panels.dtype).copy_(panels).flatten().view(torch.int8)
        if bias is not None:
            bias = self._order_outputs(bias.float(), gated).clone()
        return Packed(data, bits, count, inputs, starts, scales, gains, bias, gated, outputs >> gated, blocks)

    def plain_panels(self, weight: torch.Tensor, gated: bool = False) -> torch.Tensor:
        """Return a matrix as padded bfloat16 pairs in int32: [tile of output rows, pair, row in the tile]."""
        weight = self._order_outputs(weight, gated)
        weight = pad(weight, (0, missing)) if (missing := -weight.shape[1] % GROUP) else weight
        return self._by_lines(weight.to(torch.bfloat16).contiguous().view(torch.int32))

    def plain_zeros(self, outputs: int, inputs: int) -> Packed:
        """Allocate a packed bfloat16 matrix of zeros, whose pages are committed only once written."""
        panels, inputs = -(-outputs // self._columns), inputs + -inputs % GROUP
        data = self._arena.zeros((2 * panels * self._columns * inputs,), torch.int8)
        return Packed(data, 16, panels, inputs, None, None, None, None, False, outputs)

    def _encode(self, weight: Weight, gated: bool, bits: int) -> Encoded:
        """Encode a matrix as group-quantized, rounding a plain one to `bits`, with rows in kernel order."""
        if isinstance(weight, Blocks):
            encoded = self._encoder.encode_blocks(weight.padded())
        else:
            quantized = regroup(weight) if isinstance(weight, Grouped) else quantize(weight, bits)
            encoded = self._encoder.encode_quantized(quantized)
        codes, units, factors, scales = (self._order_outputs(field, gated) for field in encoded[:4])
        return encoded._replace(codes=codes, units=units, factors=factors, scales=scales.clone())

    def _compact(self, panels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Compress tiled bfloat16 weights losslessly to about 12 bits each, for the AMX kernels.

        Return the bytes and each tile's offset, or None without AMX or if too little is saved.
        """
        if not hasattr(self._module, "compact"):
            return None
        plain = panels.contiguous().flatten(1).view(torch.int8)
        data = torch.empty(int(plain.nbytes * _COMPACT_SHARE), dtype=torch.int8)
        starts = torch.zeros(len(plain) + 1, dtype=torch.int64)
        return (data[: starts[-1]], starts) if self._module.compact(plain, data, starts) else None

    def _in_fixed_point(self, panels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Convert tiled bfloat16 weights to 12-bit fixed point. Return the bytes and each row's scale.

        Return None if these kernels lack that format, or the matrix is small or does not suit it.
        """
        if not hasattr(self._module, "to_fixed_point") or 2 * panels.numel() < _LEAST_FIXED_WEIGHTS:
            return None
        plain = panels.contiguous().flatten(1).view(torch.int8)
        data = torch.empty(len(plain), plain.shape[1] * 3 // 4, dtype=torch.int8)
        scales = torch.empty(len(plain) * self._columns, dtype=torch.float32)
        return (data, scales) if self._module.to_fixed_point(plain, data, scales) else None

    def _order_outputs(self, matrix: torch.Tensor, gated: bool) -> torch.Tensor:
        """Pad a matrix's rows to whole tiles. If `gated`, interleave gate and up rows by SIMD vector."""
        if gated:
            halves = [
                _pad_rows(half, self._lanes).unflatten(0, (-1, self._lanes)) for half in matrix.chunk(2)
            ]
            matrix = torch.stack(halves, dim=1).flatten(0, 2)
        return _pad_rows(matrix, self._columns)

    def _by_lines(self, words: torch.Tensor) -> torch.Tensor:
        """Rearrange [output row, word] into tiles of rows: [tile, word, row in the tile]."""
        return words.view(-1, self._columns, words.shape[1]).transpose(1, 2)
