"""Matrices that a checkpoint brings quantized, in one form for all formats. The codes are never changed."""

from collections.abc import Sequence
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

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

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

    def rows(self, rows: torch.Tensor | slice) -> "Blocks":
        """Return the matrix of the given output rows, still quantized."""
        offsets = None if self.offsets is None else self.offsets[rows]
        return Blocks(self.codes[rows], self.steps[rows], offsets, self.scales[rows], *self[4:])

    def to(self, device: str) -> "Blocks":
        codes, steps, scales = (part.to(device, copy=True) for part in (self.codes, self.steps, self.scales))
        offsets = None if self.offsets is None else self.offsets.to(device, copy=True)
        return Blocks(codes, steps, offsets, scales, *self[4:])

    def columns(self, held: range, group: int = LARGEST_GROUP) -> "Blocks | torch.Tensor":
        """Return the input columns `held`, in groups that the kernels support, or else dequantized."""
        own = 0 if self.steps.shape[1] == 1 else gcd(self.group, held.start)
        group = gcd(group, own, len(held) + -len(held) % GROUP)
        if group < LEAST_GROUP:
            return self.restore()[:, held.start : held.stop]
        owners = torch.arange(held.start, held.stop, group) // self.group
        offsets = None if self.offsets is None else self.offsets[:, owners]
        codes = self.codes[:, held.start : held.stop]
        return Blocks(codes, self.steps[:, owners], offsets, self.scales, self.kind, self.bits, group)

    def padded(self) -> "Blocks":
        """Pad the inputs to whole groups, as the matrix products read them. Padding has a step of zero."""
        inputs = self.shape[1] + -self.shape[1] % GROUP
        more = (0, inputs // self.group - self.steps.shape[1])
        offsets = None if self.offsets is None else pad(self.offsets, more)
        codes = pad(self.codes, (0, inputs - self.shape[1]))
        return Blocks(codes, pad(self.steps, more), offsets, *self[3:])

    def headers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return steps and offsets as small floats, [output, group, 1 or 2], and their rows' scales.

        They have five bits of exponent, for values under 2, and ten more with a sign, or for FP4 three.
        """
        fields = torch.stack([part for part in (self.steps, self.offsets) if part is not None], dim=2)
        powers = fields.abs().amax((1, 2)).clamp(min=1e-30).mul(1.07).log2().floor().exp2()
        dropped = 20 if self.kind == "fp4" else 13
        bits = (fields.abs() / powers[:, None, None]).view(torch.int32) - (_LEAST_EXPONENT << 23)
        bits = bits.clamp(min=0) + (1 << dropped - 1) >> dropped
        return bits.byte() if self.kind == "fp4" else (
            bits - (fields < 0) * 32768
        ).short(), self.scales * powers


def stack(parts: "Sequence[Blocks | torch.Tensor]") -> "Blocks | torch.Tensor":
    """Concatenate matrices by rows, in the narrowest format that holds them all."""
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
    return Blocks(
        torch.cat([part.codes + ((1 << bits - 1) - (1 << part.bits - 1)) for part in coded]),
        join([part.steps for part in coded]),
        join(offsets) if any(part.offsets is not None for part in coded) else None,
        torch.cat([part.scales for part in coded]),
        coded[0].kind,
        bits,
        group,
    )
