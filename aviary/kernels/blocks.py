"""Matrices that a checkpoint brings quantized, in one form for all formats. The codes are never changed."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Literal, NamedTuple

import torch
from torch.nn.functional import pad

from aviary.kernels.quantize import GROUP

Kind = Literal["integer", "fp4", "fp8"]
LEAST_GROUP, LARGEST_GROUP = 16, 128
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_LEAST_EXPONENT = 96  # The smallest float32 exponent of a step: see BlockMatrix::header in csrc/.


class Blocks(NamedTuple):
    """A block-quantized matrix.

    A weight is (the value of its code * its group's step + its group's offset) * its row's scale.
    """

    codes: torch.Tensor  # uint8 [outputs, inputs]. An integer's value is its code less half of the range.
    steps: torch.Tensor  # float32 [outputs, groups]. The last group may be short.
    offsets: torch.Tensor | None
    scales: torch.Tensor  # float32 [outputs]
    kind: Kind
    bits: int
    group: int
    # A K-quant's steps, and its weights for the code 0, are multiples of these: [outputs, groups, 1 or 2].
    units: torch.Tensor | None = None
    # The matrices that this one was stacked from, if their formats differ. Kernels may keep them apart.
    parts: "tuple[Blocks, ...]" = ()

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def format(self) -> tuple[Kind, int, int, bool]:
        """Return the quantization format: (number type, bits, group size, whether groups have offsets)."""
        return self.kind, self.bits, self.group, self.offsets is not None

    def values(self) -> torch.Tensor:
        """Return the lookup table from each code to its value."""
        codes = torch.arange(1 << self.bits, device=self.codes.device)
        if self.kind == "fp8":
            return codes.byte().cpu().view(torch.float8_e4m3fn).float().nan_to_num().to(codes.device)
        if self.kind == "fp4":
            return torch.tensor([*_FP4, *(-value for value in _FP4)], device=codes.device)
        return codes.float() - (1 << self.bits - 1)

    def restore(self) -> torch.Tensor:
        """Dequantize the matrix to float32."""

        def spread(by_group: torch.Tensor) -> torch.Tensor:
            """Repeat each group's value for all of the group's input columns."""
            return by_group.repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

        weights = self.values()[self.codes.int()] * spread(self.steps)
        return (weights if self.offsets is None else weights + spread(self.offsets)) * self.scales[:, None]

    def map_groups(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Blocks":
        """Return a copy with `change` applied to each per-group tensor: `steps`, `offsets` and `units`."""
        offsets, units = (None if field is None else change(field) for field in (self.offsets, self.units))
        return self._replace(steps=change(self.steps), offsets=offsets, units=units, parts=())

    def rows(self, rows: torch.Tensor | slice) -> "Blocks":
        """Return the matrix of the given output rows, still quantized."""
        own = self.map_groups(lambda field: field[rows])
        return own._replace(codes=self.codes[rows], scales=self.scales[rows])

    def to(self, device: str) -> "Blocks":
        """Copy the matrix to a device, without the `units` and `parts` that only the C++ kernels use."""
        codes, scales = (part.to(device, copy=True) for part in (self.codes, self.scales))
        own = self._replace(codes=codes, scales=scales, units=None)
        return own.map_groups(lambda field: field.to(device, copy=True))

    def columns(self, held: range, group: int = LARGEST_GROUP) -> "Blocks | torch.Tensor":
        """Return the input columns `held`, regrouped into quantization groups of at most `group` inputs.

        If the cut would leave groups of under 16, return a dequantized tensor instead.
        """
        own = 0 if self.steps.shape[1] == 1 else gcd(self.group, held.start)
        group = gcd(group, own, len(held) + -len(held) % GROUP)
        if group < LEAST_GROUP:
            return self.restore()[:, held.start : held.stop]
        owners = torch.arange(held.start, held.stop, group) // self.group
        codes = self.codes[:, held.start : held.stop]
        return self.map_groups(lambda field: field[:, owners])._replace(codes=codes, group=group)

    def padded(self) -> "Blocks":
        """Pad the input columns to a multiple of 32 for the matmul kernels. Added groups have scale 0."""
        if not (missing := -self.shape[1] % GROUP):
            return self
        more = (0, (self.shape[1] + missing) // self.group - self.steps.shape[1])
        own = self._replace(codes=pad(self.codes, (0, missing)), units=None)
        return own.map_groups(lambda field: pad(field, more))

    def headers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the groups' scales and offsets in the kernels' compact form, and each row's scale.

        The first is [output, group, 1 or 2], with the bits of 16-bit floats, or of 8-bit ones for FP4.
        """
        fields = torch.stack([part for part in (self.steps, self.offsets) if part is not None], dim=2)
        floats, powers = to_small_floats(fields, in_bytes=self.kind == "fp4")
        return floats, self.scales * powers


def to_small_floats(fields: torch.Tensor, *, in_bytes: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Encode [output, group, field] quantization scales as 16-bit floats, or with `in_bytes` 8-bit ones.

    Each row is first divided by a power of two. Return the floats' bits and those powers. Both formats have
    five exponent bits. The 16-bit one has a sign and ten mantissa bits, and the 8-bit one three and no sign.
    """
    powers = fields.abs().amax((1, 2)).clamp(min=1e-30).mul(1.07).log2().floor().exp2()
    dropped = 20 if in_bytes else 13
    bits = (fields.abs() / powers[:, None, None]).view(torch.int32) - (_LEAST_EXPONENT << 23)
    bits = bits.clamp(min=0) + (1 << dropped - 1) >> dropped
    return bits.byte() if in_bytes else (bits - (fields < 0) * 32768).short(), powers


def stack(parts: "Sequence[Blocks | torch.Tensor]") -> "Blocks | torch.Tensor":
    """Concatenate matrices by rows, in the narrowest quantized format that holds them all.

    The result is a dequantized tensor if any is plain, or if integer and float codes are mixed.
    """
    if len(parts) == 1:
        return parts[0]
    coded = [part for part in parts if isinstance(part, Blocks)]
    if len(coded) < len(parts) or len({part.kind for part in coded}) > 1:
        return torch.cat([part.restore() if isinstance(part, Blocks) else part for part in parts])
    bits, group = max(part.bits for part in coded), min(part.group for part in coded)
    groups = -(-coded[0].shape[1] // group)

    def join(fields: Sequence[torch.Tensor]) -> torch.Tensor:
        """Concatenate the parts' per-group values by rows, repeated to the common group size."""
        pairs = zip(fields, coded, strict=True)
        return torch.cat(
            [field.repeat_interleave(part.group // group, 1)[:, :groups] for field, part in pairs]
        )

    offsets = [torch.zeros_like(part.steps) if part.offsets is None else part.offsets for part in coded]
    units = [part.units for part in coded if part.units is not None]
    is_uniform = len({part.format() for part in coded}) == 1
    return Blocks(
        torch.cat([part.codes + ((1 << bits - 1) - (1 << part.bits - 1)) for part in coded]),
        join([part.steps for part in coded]),
        join(offsets) if any(part.offsets is not None for part in coded) else None,
        torch.cat([part.scales for part in coded]),
        coded[0].kind,
        bits,
        group,
        join(units) if is_uniform and len(units) == len(coded) else None,
        () if is_uniform else tuple(coded),
    )
