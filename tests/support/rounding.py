"""The torch reference, with int8 products as the kernels that multiply bytes define them."""

import torch
from torch.nn.functional import pad

from aviary.kernels.quantize import GROUP, quantize_rotated, rotate
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.kernels.reference.program import Dense

STRETCH = 256


class _RoundsInputs(Dense):
    def apply(self, rows, *arguments):
        turned = rotate(pad(rows, (0, -self.inputs % GROUP)) * self.gains)
        units = [part.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127 for part in turned.split(STRETCH, 1)]
        parts = [
            (part / unit).round() * unit for part, unit in zip(turned.split(STRETCH, 1), units, strict=True)
        ]
        return super().apply(
            (rotate(torch.cat(parts, 1)) / (self.gains * GROUP))[:, : self.inputs], *arguments
        )


class _ByteReference(ReferenceKernels):
    def pack(self, weight, bias=None, *, gated=False, bits=16):
        if bits != 8 or not isinstance(weight, torch.Tensor):
            return super().pack(weight, bias, gated=gated, bits=bits)
        quantized, gains = quantize_rotated(weight)
        restored = (rotate(quantized.restore()) * gains)[:, : weight.shape[1]]
        packed = _RoundsInputs(*super().pack(restored, bias, gated=gated))
        packed.gains = gains
        return packed


def reference_for(native):
    return (_ByteReference if native.rounds_inputs else ReferenceKernels)(torch.float32)


def assert_rounds_like(logits, expected, exact, *, has_byte_inputs):
    """Two sums that differ in their last bit may round to different bytes, and each layer adds to that.

    So layers with 8-bit inputs are held to the reference's loss, and single products to its results.
    """
    if has_byte_inputs:
        assert torch.mean((logits - exact).abs()) < 1.25 * torch.mean((expected - exact).abs())
    else:
        assert torch.mean((logits - expected).abs()) < 0.01
