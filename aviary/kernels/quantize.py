"""Rounds weights to 8 or 4 bits. It needs no calibration data, so it can run at load.

In both formats a weight is an integer times its row's scale. With 8 bits the integer is stored. With 4,
it is code * step + 8 * offset, where each group of 32 inputs has a step and an offset of one byte each.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch.nn.functional import pad

GROUP = 32

_INT4_REACH = 1016  # A row's largest weight, as an integer. It is 8 times the largest offset.
_INT4_LARGEST = 1200  # No integer is larger, once a grid has been fitted.
_REFITS = 3
_CHUNK_WEIGHTS = 1 << 17  # The passes over a chunk then stay in the cache.


class Quantized(NamedTuple):
    """A matrix in Aviary's own int8 or int4 format. Inputs are padded with zeros to whole groups."""

    scales: torch.Tensor  # float32 [outputs]
    # int8 [outputs, inputs]; or uint8 [outputs, inputs / 2], the even input's nibble low.
    codes: torch.Tensor
    steps: torch.Tensor | None = None  # uint8 [outputs, groups]
    offsets: torch.Tensor | None = None  # int8 [outputs, groups]

    def nibbles(self) -> torch.Tensor:
        """Unpack the 4-bit codes, to one for each byte."""
        return torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)

    def restore(self) -> torch.Tensor:
        """Dequantize the matrix to float32."""
        if self.steps is None or self.offsets is None:
            return self.codes * self.scales[:, None]
        groups: torch.Tensor = self.nibbles().unflatten(1, (-1, GROUP)).float()
        integers = groups * self.steps[..., None] + 8.0 * self.offsets[..., None]
        return integers.flatten(1) * self.scales[:, None]


class Grouped(NamedTuple):
    """Four-bit weights as AWQ and GPTQ define them: (code - zero) * step, for groups of 32 inputs or more."""

    codes: torch.Tensor  # uint8 [outputs, inputs]
    steps: torch.Tensor  # float32 [outputs, groups]
    zeros: torch.Tensor  # float32 [outputs, groups]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def restore(self) -> torch.Tensor:
        """Dequantize the matrix to float32."""
        groups: torch.Tensor = self.codes.unflatten(1, (self.steps.shape[1], -1))
        return ((groups - self.zeros[..., None]) * self.steps[..., None]).flatten(1)


def regroup(weight: Grouped) -> Quantized:
    """Convert AWQ or GPTQ weights to Aviary's int4 format, rounding only the scales and zero points."""
    repeats = weight.shape[1] // weight.steps.shape[1] // GROUP
    steps, zeros = (part.repeat_interleave(repeats, dim=1) for part in weight[1:])
    codes = weight.codes.unflatten(1, (-1, GROUP))
    codes = torch.where(steps[..., None] < 0, 15 - codes, codes).flatten(1)
    middles, steps = (7.5 - zeros) * steps, steps.abs()
    scales = _row_scales(middles.abs() + 7.5 * steps, _INT4_REACH)
    steps = (steps / scales[:, None]).round()
    offsets = ((middles / scales[:, None] - 7.5 * steps) / 8).round().clamp(-128, 127)
    return Quantized(scales, codes[:, ::2] | codes[:, 1::2] << 4, steps.byte(), offsets.char())


def quantize(weight: torch.Tensor, bits: int) -> Quantized:
    """Quantize a matrix to symmetric int8 by row, or to int4 in groups of 32, with no calibration.

    Its inputs are padded with zeros to whole groups.
    """
    round_rows = _to_int8 if bits == 8 else _to_int4
    parts = [round_rows(pad(chunk.float(), (0, -weight.shape[1] % GROUP))) for chunk in row_chunks(weight)]
    return Quantized(*(torch.cat(field) for field in zip(*parts, strict=True)))


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Multiply each group of 32 columns by an unnormalized Hadamard matrix. Twice gives `GROUP * rows`."""
    matrix = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (GROUP.bit_length() - 1))
    return (rows.reshape(-1, GROUP) @ matrix).view(rows.shape)


def quantize_rotated(weight: torch.Tensor) -> tuple[Quantized, torch.Tensor]:
    """Quantize a matrix to int8 after SmoothQuant-like scaling and a Hadamard rotation, for W8A8.

    Return it and a factor for each input column. Activations must be multiplied by those factors and rotated
    too. The rotation spreads an outlier over its group.
    """
    chunks, missing = row_chunks(weight), -weight.shape[1] % GROUP
    sizes = torch.stack([chunk.float().square().sum(0) for chunk in chunks]).sum(0).sqrt()
    sizes = sizes / sizes.mean().clamp(min=1e-30)
    gains = pad(sizes.clamp(min=1 / 16).sqrt(), (0, missing), value=1)
    parts = [_to_int8(rotate(pad(chunk.float(), (0, missing)) / (gains * GROUP))) for chunk in chunks]
    return Quantized(*map(torch.cat, zip(*parts, strict=True))), gains


def row_chunks(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Split a matrix into chunks of rows that fit the CPU's cache, or larger ones on a GPU."""
    return tuple(weight.split(max(_CHUNK_WEIGHTS * (1 if weight.is_cpu else 256) // weight.shape[1], 1)))


def _row_scales(rows: torch.Tensor, largest: int) -> torch.Tensor:
    """Return each row's scale, which maps its largest magnitude to the integer `largest`."""
    return rows.abs().amax(1).clamp(min=1e-20) / largest


def _to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Quantize rows symmetrically to int8. Return their scales and codes."""
    scales = _row_scales(rows, 127)
    return scales, (rows / scales[:, None]).round_().to(torch.int8)


def _to_int4(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Quantize rows to 4 bits, with a least-squares scale and offset for each group of 32 inputs.

    Return the row scales, the packed codes, and the groups' scales and offsets.
    """
    scales = _row_scales(rows, _INT4_REACH)
    # Groups run along the last axis, and their members along the first: sums over that one vectorise.
    groups = (rows / scales[:, None]).reshape(-1, GROUP).T.contiguous()
    low, mean = groups.amin(0), groups.mean(0)
    step = (groups.amax(0) - low) / 15

    def round_to_grid() -> torch.Tensor:
        """Return each weight's nearest code, from 0 to 15, on its group's current grid."""
        return (groups - low).mul_(1 / step.clamp(min=1e-3)).round_().clamp_(0, 15)

    for _ in range(_REFITS):  # Round, and fit the grid to those codes by least squares.
        codes = round_to_grid()
        middle = codes.mean(0)
        codes -= middle
        step = (codes * groups).sum(0) / codes.square_().sum(0).clamp(min=1e-3)
        low = mean - step * middle
    step = step.round().clamp(1, 140)
    offsets = ((mean - step * middle) / 8).round().clamp(-128, 127)
    low = 8 * offsets
    codes = torch.minimum(round_to_grid(), ((_INT4_LARGEST - low) / step).floor())
    codes = codes.to(torch.uint8).T.reshape(len(rows), -1)
    by_row = (len(rows), -1)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return scales, packed, step.to(torch.uint8).view(by_row), offsets.to(torch.int8).view(by_row)
