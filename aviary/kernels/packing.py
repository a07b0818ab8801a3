"""Lays matrices out as the products in csrc/ read them."""

from typing import Any, NamedTuple, get_args

import torch
from torch.nn.functional import pad

from aviary.kernels.blocks import Blocks, Kind
from aviary.kernels.interface import Weight
from aviary.kernels.memory import Arena
from aviary.kernels.quantize import GROUP, Grouped, Quantized, quantize, quantize_rotated, regroup

_PANEL_VECTORS = 4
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
    # Block quantization's kind and group size, and whether it has offsets.
    blocks: tuple[int, int, bool] | None = None


def _pad_rows(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    """Append rows of zeros, up to a multiple of `multiple` rows."""
    missing = -len(matrix) % multiple
    return pad(matrix, (0, 0, 0, missing)) if missing else matrix


class Packer:
    def __init__(self, module: Any, *, compacts: bool) -> None:
        """Pack for the C++ kernel `module`. `compacts` lets bfloat16 weights take 12 bits."""
        self._module, self._compacts = module, compacts
        self._lanes, self._columns = module.LANES, module.LANES * _PANEL_VECTORS
        self._arena = Arena()

    def pack(self, weight: Weight, bias: torch.Tensor | None, gated: bool, bits: int) -> Packed:
        """Quantize a matrix to `bits` if needed, and lay it out in panels. 16 bits may shrink to 12."""
        outputs, inputs = weight.shape
        inputs, starts, scales, gains = inputs + -inputs % GROUP, None, None, None
        blocks = None
        if isinstance(weight, Blocks):
            blocks = (get_args(Kind).index(weight.kind), weight.group, weight.offsets is not None)
            bits, (panels, scales) = weight.bits, self._by_quads(weight.padded(), gated)
        elif isinstance(weight, Grouped):
            quantized = regroup(Grouped(*(self._order_outputs(part, gated) for part in weight)))
            bits, scales, panels = 4, quantized.scales, self._by_groups(quantized)
        elif bits == 16:
            panels = self.plain_panels(weight, gated)
        elif bits == 8 and self._module.HAS_DOTS:
            (scales, codes, *_), gains = quantize_rotated(self._order_outputs(weight, gated))
            panels = self._by_lines((codes.view(torch.uint8) ^ self._module.BYTE_BIAS).view(torch.int32))
        else:
            quantized = quantize(self._order_outputs(weight, gated), bits)
            scales, codes = quantized.scales, quantized.codes.contiguous()
            panels = self._by_lines(codes.view(torch.int16)) if bits == 8 else self._by_groups(quantized)
        count = len(panels)
        if bits == 16 and self._compacts and (compact := self._compact(panels)):
            bits, (panels, starts) = 12, compact
        elif bits == 16 and self._compacts and (fixed := self._in_fixed_point(panels)):
            bits, (panels, scales) = 12, fixed
        data = self._arena.zeros(tuple(panels.shape), panels.dtype).copy_(panels).flatten().view(torch.int8)
        if bias is not None:
            bias = self._order_outputs(bias.float()[:, None], gated).flatten().clone()
        return Packed(data, bits, count, inputs, starts, scales, gains, bias, gated, outputs >> gated, blocks)

    def plain_panels(self, weight: torch.Tensor, gated: bool = False) -> torch.Tensor:
        """Return a matrix's panels in bfloat16."""
        weight = self._order_outputs(weight, gated)
        weight = pad(weight, (0, missing)) if (missing := -weight.shape[1] % GROUP) else weight
        return self._by_lines(weight.to(torch.bfloat16).contiguous().view(torch.int32))

    def plain_zeros(self, outputs: int, inputs: int) -> Packed:
        """Return a matrix with room for `plain_panels`. Its memory is untouched until it is written."""
        panels, inputs = -(-outputs // self._columns), inputs + -inputs % GROUP
        data = self._arena.zeros((2 * panels * self._columns * inputs,), torch.int8)
        return Packed(data, 16, panels, inputs, None, None, None, None, False, outputs)

    def _compact(self, panels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Return AMX's lossless 12-bit form and each panel's start, or None if it does not apply."""
        if not hasattr(self._module, "compact"):
            return None
        plain = panels.contiguous().flatten(1).view(torch.int8)
        data = torch.empty(int(plain.nbytes * _COMPACT_SHARE), dtype=torch.int8)
        starts = torch.zeros(len(plain) + 1, dtype=torch.int64)
        return (data[: starts[-1]], starts) if self._module.compact(plain, data, starts) else None

    def _in_fixed_point(self, panels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Return 12-bit fixed-point panels and their scales, or None if that does not apply."""
        if not hasattr(self._module, "to_fixed_point") or 2 * panels.numel() < _LEAST_FIXED_WEIGHTS:
            return None
        plain = panels.contiguous().flatten(1).view(torch.int8)
        data = torch.empty(len(plain), plain.shape[1] * 3 // 4, dtype=torch.int8)
        scales = torch.empty(len(plain) * self._columns, dtype=torch.float32)
        return (data, scales) if self._module.to_fixed_point(plain, data, scales) else None

    def _order_outputs(self, matrix: torch.Tensor, gated: bool) -> torch.Tensor:
        """Pad the rows to whole panels. In a gated matrix, interleave gate and up rows by vector."""
        if gated:
            halves = [
                _pad_rows(half, self._lanes).unflatten(0, (-1, self._lanes)) for half in matrix.chunk(2)
            ]
            matrix = torch.stack(halves, dim=1).flatten(0, 2)
        return _pad_rows(matrix, self._columns)

    def _by_lines(self, words: torch.Tensor) -> torch.Tensor:
        """Rearrange [output, word] into panels: [panel, word, output in the panel]."""
        return words.view(-1, self._columns, words.shape[1]).transpose(1, 2)

    def _by_groups(self, quantized: Quantized) -> torch.Tensor:
        """Lay int4 weights out in panels, with each group's steps and offsets before its codes."""
        assert quantized.steps is not None and quantized.offsets is not None
        headers = torch.stack([quantized.steps, quantized.offsets.view(torch.uint8)], dim=2)
        # A byte of codes holds two inputs of one column. In a panel, it holds one input of two columns.
        a, b, c, d = quantized.codes.unflatten(0, (-1, _PANEL_VECTORS, self._lanes)).unbind(1)
        quads = [a & 15 | b << 4, c & 15 | d << 4, a >> 4 | b & 240, c >> 4 | d & 240]
        vectors = torch.stack(quads, dim=3).view(torch.int32)[..., 0].transpose(1, 2)  # [panel, pair, lane]
        groups = vectors.reshape(len(vectors), -1, GROUP // 2 * self._lanes).view(torch.int16)
        return torch.cat([self._by_lines(headers.view(torch.int16)[..., 0]), groups], dim=2)

    def _by_quads(self, weight: Blocks, gated: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Lay block-quantized weights out as csrc/block_linear.h reads them. Return panels and scales."""
        headers, scales = weight.headers()
        scales = scales / 2 if weight.kind == "fp4" else scales
        headers = self._order_outputs(headers.flatten(1), gated).view(-1, self._columns, *headers.shape[1:])
        codes = self._order_outputs(_recode(weight), gated)
        if weight.bits == 8:
            quads = self._by_lines(codes.contiguous().view(torch.int16))
        else:
            # [panel, quad, pair, vector, lane and input of the pair]
            cells = codes.reshape(len(headers), _PANEL_VECTORS, self._lanes, -1, 4, 2).permute(
                0, 3, 4, 1, 2, 5
            )
            cells = cells.flatten(4)
            quads = _interleave(cells & 15, 4)
            if high := weight.bits - 4:
                quads = torch.cat(
                    [quads, _interleave((cells >> 4).flatten(2, 3).unflatten(2, (high, -1)), high)], 2
                )
        groups = [
            part.contiguous().view(torch.uint8).view(len(headers), headers.shape[2], -1)
            for part in (headers.permute(0, 2, 3, 1).flatten(), quads)
        ]
        return torch.cat(groups, dim=2), self._order_outputs(scales[:, None], gated).flatten()


def _interleave(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Put the last axis but one into 16-bit words, the first field lowest."""
    words = torch.zeros_like(fields[..., 0, :], dtype=torch.int16)
    for index, field in enumerate(fields.unbind(-2)):
        words |= field.short() << index * bits
    return words


def _recode(weight: Blocks) -> torch.Tensor:
    """Choose the codes that are quickest to decode."""
    if weight.kind == "integer":
        return weight.codes ^ 128 if weight.bits == 8 else weight.codes
    if weight.kind == "fp4":
        table = [*range(7, 15), *range(7, -1, -1)]
    else:  # The four least of FP8's 126 sizes move a little, by under 1/100,000 of the largest.
        sizes = [0, 0, 0, 1, 1, 2, 4, 6, *range(8, 127), 0]
        table = [*sizes, *(size and size + 128 for size in sizes)]
    return (
        torch.tensor(table, dtype=torch.uint8)
        .index_select(0, weight.codes.flatten().int())
        .view(weight.shape)
    )
