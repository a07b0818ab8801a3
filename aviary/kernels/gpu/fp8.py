# mypy: disable-error-code="untyped-decorator"
"""FP8 matrix multiplication through torch's kernel, with per-row scales for weights and inputs."""

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu.matrix import Matrix

FP8 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)
_MULTIPLE = 16  # torch's kernel needs both sizes of a matrix to be multiples of this.


def pack(weight: torch.Tensor, bias: torch.Tensor | None, *, gated: bool) -> Matrix | None:
    """Quantize a weight to FP8. Return None if torch's kernel does not support its shape."""
    if any(size % _MULTIPLE for size in weight.shape):
        return None
    scales = weight.float().abs().amax(1).clamp(min=1e-30) / _LARGEST.value
    return Matrix((weight / scales[:, None]).to(FP8).contiguous(), scales, 8, 0, len(weight), bias, gated)


@triton.jit
def _round_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Quantize one row of `x` to FP8 E4M3, and store its codes and its scale."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * width + columns, columns < width, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / _LARGEST
    tl.store(scales + row, scale)
    # By hand, so that every GPU compiles it and the interpreter rounds as they do. An E4M3 is the top of a
    # float16 that is 256 times smaller.
    sizes = tl.minimum(tl.abs(values) / scale, _LARGEST) / 256
    bits = sizes.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    rounded = (bits + 63 + (bits >> 7 & 1)) >> 7
    tl.store(
        codes + row * width + columns, (rounded + tl.where(values < 0, 128, 0)).to(tl.uint8), columns < width
    )


def product(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Quantize the rows of `x` to FP8, and multiply them by an FP8 matrix."""
    assert matrix.scales is not None
    (rows, width), codes = x.shape, torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    _round_rows[(rows,)](x, codes, scales, width, triton.next_power_of_2(width), num_warps=8)
    return torch._scaled_mm(
        codes.view(FP8), matrix.data.T, scales, matrix.scales[None], out_dtype=torch.bfloat16
    ).to(x.dtype)
