# mypy: disable-error-code="untyped-decorator"
"""Dequantizes the block-quantized matrices of aviary/kernels/blocks.py, in matrix.py's layout.

A product is bound by memory only if a weight takes a few instructions. So codes are loaded as 32-bit words,
each header once for its group, and floats are made two at a time, in the halves of a word.
"""

import triton
import triton.language as tl


@triton.jit
def _small_float(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Decode a quantization group's scale or offset to float32, from 16 bits, or 8 bits for FP4."""
    wide = bits.to(tl.int32) << 20 if KIND == "fp4" else bits.to(tl.int32) << 13 & -0x70002000
    return (wide + (96 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _shifted(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """Shift left by LEFT bits, or right if LEFT is negative."""
    return words << LEFT if LEFT >= 0 else words >> -LEFT


@triton.jit
def _pair(
    words: tl.tensor, PLACE: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Convert the quantized value at index PLACE of each half of 32-bit `words` to a 16-bit float's bits.

    Each result stays in its half. FP4 and FP8 values come out too small by a power of two, and integer codes
    as 1024 plus the code. The caller corrects both.
    """
    if KIND == "integer":
        pairs = words >> BITS * PLACE & ((1 << BITS) - 1) * 0x10001 | 0x64006400
    else:
        LOWEST: tl.constexpr = (7 if dtype == tl.bfloat16 else 10) - (1 if KIND == "fp4" else 3)
        sizes = _shifted(words, LOWEST - BITS * PLACE) & ((1 << BITS - 1) - 1 << LOWEST) * 0x10001
        pairs = sizes | _shifted(words, 16 - BITS - BITS * PLACE) & 0x80008000
    return pairs


@triton.jit
def _unpack(words: tl.tensor, KIND: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Unpack 32-bit `words` of 4- or 8-bit quantized values into 16-bit floats, in order on new last axes.

    FP4 and FP8 values come out too small by a power of two, and integer codes as 1024 plus the code.
    """
    if BITS == 8:
        pairs = tl.join(_pair(words, 0, KIND, 8, dtype), _pair(words, 1, KIND, 8, dtype))
    else:
        even = tl.join(_pair(words, 0, KIND, 4, dtype), _pair(words, 2, KIND, 4, dtype))
        pairs = tl.join(even, tl.join(_pair(words, 1, KIND, 4, dtype), _pair(words, 3, KIND, 4, dtype)))
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def decode(
    data: tl.tensor,
    headers: tl.tensor,
    outputs: tl.tensor,
    real: tl.tensor,
    tile: tl.tensor,
    data_stride: tl.tensor,
    dtype: tl.constexpr,
    KIND: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELDS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Dequantize the `tile`th run of DEPTH inputs of the rows `outputs`, without the rows' scales.

    Return [output, input] weights. `real` masks the rows.
    """
    BITS: tl.constexpr = 4 if CODE_BITS == 4 else 8
    SPAN: tl.constexpr = GROUP if GROUP < DEPTH else DEPTH
    OUTPUTS: tl.constexpr = outputs.shape[0]
    rows, real = outputs.to(tl.int64)[:, None], real[:, None]
    places = tile * (DEPTH * BITS // 32) + tl.arange(0, DEPTH * BITS // 32)[None, :]
    starts = (data + rows * data_stride).to(tl.pointer_type(tl.uint32))
    words = tl.load(starts + places, real & (places < data_stride // 4), 0)
    groups, count = (
        tile * DEPTH // GROUP + tl.arange(0, DEPTH // SPAN)[None, :],
        data_stride * 8 // BITS // GROUP,
    )
    own, held = headers + (rows * count + groups) * FIELDS, real & (groups < count)
    steps = _small_float(tl.load(own, held, 0), KIND)[:, :, None]
    narrow: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 and KIND != "integer" else tl.float16
    values = _unpack(words, KIND, BITS, narrow).reshape(OUTPUTS, DEPTH // SPAN, SPAN)
    if KIND == "integer":
        weights = (values - (1024.0 + (1 << CODE_BITS - 1))).to(tl.float32) * steps
    else:
        # The difference between the exponents' biases.
        steps *= 2.0 ** ((127 if narrow == tl.bfloat16 else 15) - (1 if KIND == "fp4" else 7))
        if dtype == tl.float32:
            weights = values.to(tl.float32) * steps
        elif KIND == "fp4":  # Its steps have four bits, so the product is exact.
            weights = values * steps.to(dtype)
        else:
            weights = values * steps.to(dtype) + values * (steps - steps.to(dtype).to(tl.float32)).to(dtype)
    if FIELDS == 2:
        weights += _small_float(tl.load(own + 1, held, 0), KIND)[:, :, None]
    return weights.to(dtype).reshape(OUTPUTS, DEPTH)
