"""The torch reference, with integer products as the kernels that multiply bytes define them."""

import torch
from torch.nn.functional import pad

from aviary.kernels.blocks import Blocks
from aviary.kernels.quantize import GROUP, quantize_rotated, rotate
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.kernels.reference.program import Dense

STRETCH = 256


def _round_to_bytes(rows, size):
    """Round each run of `size` inputs to 8 bits, with a unit of its own."""
    runs = pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))
    units = runs.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    return ((runs * (1 / units)).round() * units).flatten(1)[:, : rows.shape[1]]


class _RoundsInputs(Dense):
    def apply(self, rows, *arguments):
        turned = _round_to_bytes(rotate(pad(rows, (0, -self.inputs % GROUP)) * self.gains), STRETCH)
        return super().apply((rotate(turned) / (self.gains * GROUP))[:, : self.inputs], *arguments)


class _RoundsGroups(Dense):
    def apply(self, rows, *arguments):
        size = min(self.stored.group, GROUP) if isinstance(self.stored, Blocks) else GROUP
        return super().apply(_round_to_bytes(rows, size), *arguments)


class ByteReference(ReferenceKernels):
    def pack(self, weight, bias=None, *, gated=False, bits=16):
        is_plain = isinstance(weight, torch.Tensor)
        if bits != 8 or not is_plain:
            packed = super().pack(weight, bias, gated=gated, bits=bits)
            is_floating = bits == 16 if is_plain else isinstance(weight, Blocks) and weight.kind == "fp8"
            return packed if is_floating else _RoundsGroups(*packed)
        quantized, gains = quantize_rotated(weight)
        restored = (rotate(quantized.restore()) * gains)[:, : weight.shape[1]]
        packed = _RoundsInputs(*super().pack(restored, bias, gated=gated))
        packed.gains = gains
        return packed


def reference_for(native):
    return (ByteReference if native.rounds_inputs else ReferenceKernels)(torch.float32)


def assert_rounds_like(logits, expected, exact, *, has_byte_inputs):
    """Two sums that differ in their last bit may round to different bytes, and each layer adds to that.

    So layers with 8-bit inputs are held to the reference's loss, and single products to its results.
    """
    if has_byte_inputs:
        assert torch.mean((logits - exact).abs()) < 1.25 * torch.mean((expected - exact).abs())
    else:
        assert torch.mean((logits - expected).abs()) < 0.01
