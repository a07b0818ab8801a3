# mypy: disable-error-code="untyped-decorator"
"""Decodes the matrices of aviary/kernels/blocks.py, as matrix.py lays them out."""

import triton
import triton.language as tl


@triton.jit
def _small_float(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    wide = bits.to(tl.int32) << 20 if KIND == "fp4" else bits.to(tl.int32) << 13 & -0x70002000
    return (wide + (96 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def decode(
    data: tl.tensor,
    headers: tl.tensor,
    outputs: tl.tensor,
    at: tl.tensor,
    held: tl.tensor,
    data_stride: tl.tensor,
    KIND: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELDS: tl.constexpr,
) -> tl.tensor:
    """Return the weights of these outputs for the inputs `at`, in float32 and without their rows' scales."""
    PER_BYTE: tl.constexpr = 8 // CODE_BITS
    codes = tl.load(data + outputs * data_stride + at // PER_BYTE, held, 0).to(tl.int32)
    if CODE_BITS == 4:
        codes = codes >> 4 * (at % 2) & 15
    if KIND == "fp8":  # Both kinds are the top of a float16, with another bias.
        values = ((codes & 127) << 7 | (codes & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    elif KIND == "fp4":
        values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 16384
    else:
        values = (codes - (1 << CODE_BITS - 1)).to(tl.float32)
    own = headers + (outputs * (data_stride * PER_BYTE // GROUP) + at // GROUP) * FIELDS
    values *= _small_float(tl.load(own, held, 0), KIND)
    if FIELDS == 2:
        values += _small_float(tl.load(own + 1, held, 0), KIND)
    return values
