"""Lays matrices out as csrc/linear.h and csrc/integer_linear.h read them."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from aviary.kernels.memory import Arena
from aviary.kernels.quantize import GROUP, Grouped, Quantized, quantize, regroup

_PANEL_VECTORS = 4


class Packed(NamedTuple):
    panels: torch.Tensor  # int8 [panel, byte]
    bits: int
    pairs: int  # Of inputs, padded to whole groups.
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    gated: bool
    outputs: int  # After gating.


def _pad_rows(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(matrix) % multiple
    return pad(matrix, (0, 0, 0, missing)) if missing else matrix


class Packer:
    def __init__(self, lanes: int) -> None:
        self._lanes, self._columns = lanes, lanes * _PANEL_VECTORS
        self._arena = Arena()

    def pack(
        self, weight: torch.Tensor | Grouped, bias: torch.Tensor | None, gated: bool, bits: int
    ) -> Packed:
        outputs, inputs = weight.shape
        inputs, scales = inputs + -inputs % GROUP, None
        if isinstance(weight, Grouped):
            quantized = regroup(Grouped(*(self._order_outputs(part, gated) for part in weight)))
            bits, scales, panels = 4, quantized.scales, self._by_groups(quantized)
        elif bits == 16:
            weight = self._order_outputs(weight, gated)
            weight = pad(weight, (0, missing)) if (missing := inputs - weight.shape[1]) else weight
            panels = self._by_pairs(weight.to(torch.bfloat16).contiguous().view(torch.int32))
        else:
            quantized = quantize(self._order_outputs(weight, gated), bits)
            scales, codes = quantized.scales, quantized.codes.contiguous()
            panels = self._by_pairs(codes.view(torch.int16)) if bits == 8 else self._by_groups(quantized)
        packed = self._arena.zeros(tuple(panels.shape), panels.dtype).copy_(panels).flatten(1)
        if bias is not None:
            bias = self._order_outputs(bias.float()[:, None], gated).flatten().clone()
        return Packed(packed.view(torch.int8), bits, inputs // 2, scales, bias, gated, outputs >> gated)

    def _order_outputs(self, matrix: torch.Tensor, gated: bool) -> torch.Tensor:
        if gated:
            halves = [
                _pad_rows(half, self._lanes).unflatten(0, (-1, self._lanes)) for half in matrix.chunk(2)
            ]
            matrix = torch.stack(halves, dim=1).flatten(0, 2)
        return _pad_rows(matrix, self._columns)

    def _by_pairs(self, pairs: torch.Tensor) -> torch.Tensor:
        return pairs.view(-1, self._columns, pairs.shape[1]).transpose(1, 2)

    def _by_groups(self, quantized: Quantized) -> torch.Tensor:
        assert quantized.steps is not None and quantized.offsets is not None
        headers = torch.stack([quantized.steps, quantized.offsets.view(torch.uint8)], dim=2)
        # A byte of codes holds two inputs of one column. In a panel, it holds one input of two columns.
        a, b, c, d = quantized.codes.unflatten(0, (-1, _PANEL_VECTORS, self._lanes)).unbind(1)
        quads = [a & 15 | b << 4, c & 15 | d << 4, a >> 4 | b & 240, c >> 4 | d & 240]
        vectors = torch.stack(quads, dim=3).view(torch.int32)[..., 0].transpose(1, 2)  # [panel, pair, lane]
        groups = vectors.reshape(len(vectors), -1, GROUP // 2 * self._lanes).view(torch.int16)
        return torch.cat([self._by_pairs(headers.view(torch.int16)[..., 0]), groups], dim=2)
