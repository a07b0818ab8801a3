"""Encodes matrices that are quantized in groups, and lays them out as csrc/block_linear.h reads them."""

from math import gcd
from typing import NamedTuple, get_args

import torch

from aviary.kernels.blocks import LARGEST_GROUP, Blocks, Kind, to_small_floats
from aviary.kernels.quantize import GROUP, Quantized

PANEL_VECTORS = 4
_CHUNK_LINES = 4
_SUPERBLOCK = 256  # So many inputs of a K-quant share their units.
_FP4_CENTRE = 12  # See Fp4Codes in csrc/.


class BlockFormat(NamedTuple):
    """The fields of BlockMatrix in csrc/ that describe its format."""

    kind: int
    group: int
    block_groups: int
    centre: int
    has_offsets: bool
    has_factors: bool


class Encoded(NamedTuple):
    """A matrix in the numbers that the kernels read, before it is cut into panels.

    A group's step, and its offset if it has one, is its block's unit times its own factor.
    """

    codes: torch.Tensor  # uint8 [outputs, inputs]
    units: torch.Tensor  # Small floats, [outputs, blocks, 1 or 2]
    factors: torch.Tensor  # uint8 [outputs, groups, 0, 1 or 2]
    scales: torch.Tensor  # float32 [outputs]
    kind: Kind
    bits: int
    centre: int  # What the kernels subtract from each code.

    def format(self) -> BlockFormat:
        """Return the matrix's kind, group size and other format fields, as csrc/ takes them."""
        (_, blocks, fields), (_, groups, factors) = self.units.shape, self.factors.shape
        kind, group = get_args(Kind).index(self.kind), self.codes.shape[1] // groups
        return BlockFormat(kind, group, groups // blocks, self.centre, fields == 2, factors > 0)


class BlockEncoder:
    def __init__(self, lanes: int, *, multiplies_bytes: bool, byte_bias: int) -> None:
        """Set up the encoding of quantized weights for C++ kernels with SIMD vectors of `lanes` floats.

        `multiplies_bytes` means that they use int8 dot products, with `byte_bias` added to each 8-bit weight.
        """
        self._lanes, self._multiplies_bytes = lanes, multiplies_bytes
        self._byte_bias = byte_bias if multiplies_bytes else 0

    def encode_blocks(self, weight: Blocks) -> Encoded:
        """Convert a checkpoint's block-quantized matrix to the codes and scales that the C++ kernels read.

        Its input columns must already be padded to whole quantization groups.
        """
        outputs, inputs = weight.shape
        if weight.kind == "fp4":
            factors, scales = weight.headers()
            ones, _ = to_small_floats(torch.ones(outputs, 1, 1))
            codes = _look_up([*range(7, 15), *range(7, -1, -1)], weight.codes)
            return Encoded(codes, ones, factors, scales / 2, "fp4", 4, _FP4_CENTRE)
        if factored := _factor_steps(weight):
            return factored
        codes, group, centre = weight.codes, weight.group, 1 << weight.bits - 1
        if weight.kind == "fp8":
            # The four least of FP8's 126 sizes move a little, by under 1/100,000 of the largest.
            sizes = [0, 0, 0, 1, 1, 2, 4, 6, *range(8, 127), 0]
            codes, centre = _look_up([*sizes, *(size and size + 128 for size in sizes)], codes), 0
        elif self._multiplies_bytes:
            group = min(group, GROUP)  # A large input costs all of its group their precision.
        if weight.kind == "integer" and weight.bits == 8:
            codes, centre = codes ^ 128 ^ self._byte_bias, self._byte_bias
        units, scales = weight.headers()
        factors = torch.empty(outputs, inputs // group, 0, dtype=torch.uint8)
        return Encoded(codes, units, factors, scales, weight.kind, weight.bits, centre)

    def encode_quantized(self, weight: Quantized) -> Encoded:
        """Convert a matrix in Aviary's own int4 or int8 to the codes and scales that the C++ kernels read."""
        outputs, inputs = weight.codes.shape
        if weight.steps is None or weight.offsets is None:
            ones, _ = to_small_floats(torch.ones(outputs, 1, 1))
            factors = torch.empty(outputs, inputs // gcd(inputs, LARGEST_GROUP), 0, dtype=torch.uint8)
            return Encoded(weight.codes.view(torch.uint8), ones, factors, weight.scales, "integer", 8, 0)
        units, powers = to_small_floats(torch.tensor([1.0, 8.0]).expand(outputs, 1, 2))
        factors = torch.stack([weight.steps, weight.offsets.view(torch.uint8)], dim=2)
        return Encoded(weight.nibbles(), units, factors, weight.scales * powers, "integer", 4, 0)

    def lay_out(self, weight: Encoded) -> torch.Tensor:
        """Serialize a quantized matrix for the C++ matmul, as uint8 [panel, quantization block, byte].

        A panel is the output rows that are computed together. The rows must fill whole panels.
        """
        columns = PANEL_VECTORS * self._lanes
        units, factors = (
            field.unflatten(0, (-1, columns)).permute(0, 2, 3, 1).flatten(2)
            for field in (weight.units, weight.factors)
        )
        chunks = self._lay_out_codes(weight).view(*factors.shape[:2], -1)
        groups = torch.cat([factors, chunks], dim=2).view(*units.shape[:2], -1)
        return torch.cat([units.contiguous().view(torch.uint8), groups], dim=2)

    def _lay_out_codes(self, weight: Encoded) -> torch.Tensor:
        """Bit-pack the quantized weights in the order that the C++ matmul loads them.

        The result is uint8 [panel of output rows, chunk of inputs, byte].
        """
        by_bytes = self._multiplies_bytes and weight.kind != "fp8"
        word = torch.int32 if by_bytes else torch.int16  # The codes of one column in one line.
        words = weight.codes.contiguous().view(word)
        lines = words.view(-1, PANEL_VECTORS * self._lanes, words.shape[1]).transpose(1, 2).contiguous()
        # [panel, chunk, vector, input of a column]
        vectors = lines.view(len(lines), -1, _CHUNK_LINES * PANEL_VECTORS, self._lanes).view(torch.uint8)
        if weight.bits == 8:
            return vectors.flatten(2)
        integer = torch.uint8 if by_bytes else torch.int16
        planes = [_interleave((vectors & 15).to(integer), 4)]
        if weight.bits > 4:
            planes.append(_interleave((vectors >> 4).to(integer), weight.bits - 4))
        return torch.cat(planes, dim=2).flatten(2).view(torch.uint8)


def _factor_steps(weight: Blocks) -> Encoded | None:
    """Encode a GGUF K-quant matrix with a float scale per superblock and a byte scale per group.

    Return None if it is no K-quant, or was cut or reordered inside a superblock.
    """
    if weight.units is None:
        return None
    by_block = weight.units.unflatten(1, (-1, gcd(weight.shape[1], _SUPERBLOCK) // weight.group))
    if (by_block != by_block[:, :, :1]).any():  # It was cut or reordered inside a superblock.
        return None
    fields, centre = [weight.steps], 1 << weight.bits - 1
    if weight.offsets is not None:
        fields, centre = [weight.steps, weight.offsets - centre * weight.steps], 0
    factors = (torch.stack(fields, dim=2) / weight.units).nan_to_num().round().clamp(-128, 127)
    units, powers = to_small_floats(by_block[:, :, 0])
    octets = factors.to(torch.int8).view(torch.uint8)
    return Encoded(weight.codes, units, octets, weight.scales * powers, "integer", weight.bits, centre)


def _look_up(table: list[int], codes: torch.Tensor) -> torch.Tensor:
    """Replace each code with its entry in `table`."""
    return torch.tensor(table, dtype=torch.uint8).index_select(0, codes.flatten().int()).view(codes.shape)


def _interleave(vectors: torch.Tensor, bits: int) -> torch.Tensor:
    """Merge neighbouring vectors of `bits`-bit fields into whole integers, the first vector lowest."""
    first, *others = vectors.unflatten(2, (-1, 8 * vectors.itemsize // bits)).unbind(3)
    merged: torch.Tensor = first.clone()
    for index, field in enumerate(others, 1):
        merged |= field << index * bits
    return merged
