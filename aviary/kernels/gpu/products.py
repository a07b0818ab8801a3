# mypy: disable-error-code="untyped-decorator"
"""The matmuls that cuBLAS cannot do: quantized weights, float32 output, or a matrix for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu import fp8
from aviary.kernels.gpu.blocks import decode
from aviary.kernels.gpu.matrix import Matrix
from aviary.kernels.gpu.rowwise import finish
from aviary.kernels.interface import Activation

_MOST_SPLITS = 8
_MOST_QUANTIZED_ROWS = 192  # For more, it is quicker to restore the whole matrix for cuBLAS.


class Branches(NamedTuple):
    """Same-shaped expert or adapter matrices, addressed by their offsets from the first."""

    first: Matrix  # Its `bias` and `units` are stacked from all branches.
    offsets: torch.Tensor  # int64 [branch, 2]: of the data and of the scales, in their own items.

    @classmethod
    def of(cls, matrices: Sequence[Matrix]) -> "Branches":
        """Group same-shaped expert or adapter matrices for one launch, by their offsets from the first."""

        def distance(to: torch.Tensor | None, base: torch.Tensor | None) -> int:
            """Return how many elements `to` lies after `base` in memory, or 0 if either is None."""
            return 0 if to is None or base is None else (to.data_ptr() - base.data_ptr()) // base.itemsize

        first = matrices[0]
        offsets = [
            (distance(each.data, first.data), distance(each.scales, first.scales)) for each in matrices
        ]
        stacked: dict[str, Any] = {
            field: torch.stack([getattr(each, field) for each in matrices])
            for field in ("bias", "units")
            if getattr(first, field) is not None
        }
        return cls(first._replace(**stacked), torch.tensor(offsets, device=first.data.device))


class Members(NamedTuple):
    """The result rows that each expert or adapter computes. Each input row has `per_row` results."""

    results: torch.Tensor  # [branch, place]
    counts: torch.Tensor
    per_row: int


@triton.jit
def _restore(codes: tl.tensor, words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Dequantize 4-bit codes, with the float16 scale and zero point that each of `words` holds."""
    step = (words & 0xFFFF).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(dtype)
    zero = (words >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(dtype)
    # Set into the low bits of a float, a code needs none of the GPU's few integer converters.
    if dtype == tl.bfloat16:
        values = (codes.to(tl.uint16) | 0x4300).to(tl.uint16).to(dtype, bitcast=True) - tl.full(
            (), 128, dtype
        )
    elif dtype == tl.float16:
        values = (codes.to(tl.uint16) | 0x6400).to(tl.uint16).to(dtype, bitcast=True) - tl.full(
            (), 1024, dtype
        )
    else:
        values = codes.to(dtype)
    return (values - zero[:, None]) * step[:, None]


@triton.jit
def _dot(
    weights: tl.tensor, rows: tl.tensor, live: tl.tensor, at: tl.tensor, inputs: tl.tensor, sums: tl.tensor
) -> tl.tensor:
    """Return `sums + weights @ x.T`, where x is loaded from the columns `at` of the row pointers `rows`.

    `live` masks the rows, and `inputs` is their width.
    """
    # The weights go on the left, where tensor cores take them from registers, and few rows waste least.
    x = tl.load(rows[:, None] + at[None, :], live[:, None] & (at < inputs)[None, :], 0)
    return tl.dot(weights, tl.trans(x), sums, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "splits", "per_row", "places"])
def _multiply(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    units: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    per_row: tl.tensor,
    places: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    data_stride: tl.tensor,
    out_stride: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    CODE_BITS: tl.constexpr,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of a matmul, for one expert and one split-K slice, dequantizing as it reads."""
    branch, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    count = rows
    if members is not None:
        count = tl.load(counts + branch)
        data += tl.multiple_of(tl.load(offsets + 2 * branch), 16)
        if scales is not None:
            scales += tl.multiple_of(tl.load(offsets + 2 * branch + 1), 16)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < outputs
    dtype: tl.constexpr = x.dtype.element_ty
    tiles = tl.cdiv(inputs, DEPTH)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        results = first + tl.arange(0, ROWS)
        live = results < count
        if members is not None:
            results = tl.load(members + branch * places + results, live, 0)
        sources = x + (results // per_row).to(tl.int64) * inputs
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        for tile in range(tiles * split // splits, tiles * (split + 1) // splits):
            if BITS == 4:
                half = tl.arange(0, DEPTH // 2)
                codes = tl.load(
                    data + (tile * outputs + columns[:, None]) * (DEPTH // 2) + half[None, :],
                    real[:, None],
                    0,
                )
                for nibble in tl.static_range(2):
                    start = tile * DEPTH + nibble * (DEPTH // 2)
                    words = tl.load(scales + start // GROUP * outputs + columns, real, 0)
                    weights = _restore((codes >> 4 * nibble) & 15, words, dtype)
                    sums = _dot(weights, sources, live, start + half, inputs, sums)
            else:
                at = tile * DEPTH + tl.arange(0, DEPTH)
                if units is not None:
                    weights = decode(
                        data,
                        scales,
                        columns,
                        real,
                        tile,
                        data_stride,
                        dtype,
                        KIND,
                        CODE_BITS,
                        GROUP,
                        FIELDS,
                        DEPTH,
                    )
                else:
                    starts = data + columns[:, None].to(tl.int64) * data_stride
                    weights = tl.load(starts + at[None, :], real[:, None] & (at < inputs)[None, :], 0)
                sums = _dot(weights.to(dtype), sources, live, at, inputs, sums)
        if units is not None:
            sums *= tl.load(units + branch * outputs + columns, real, 0)[:, None]
        elif BITS == 8:
            sums *= tl.load(scales + columns, real, 0)[:, None]
        if biases is not None:
            sums += tl.load(
                biases + branch * outputs + columns, columns < tl.where(split == 0, outputs, 0), 0
            )[:, None]
        to = out + (split * rows + results).to(tl.int64)[None, :] * out_stride + columns[:, None]
        tl.store(to, sums, real[:, None] & live[None, :])


@triton.jit
def _restore_all(
    data: tl.tensor,
    scales: tl.tensor,
    units: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    data_stride: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    CODE_BITS: tl.constexpr,
    FIELDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Dequantize one tile of a quantized matrix into `out`."""
    tile, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real, to = columns < outputs, out + columns[:, None].to(tl.int64) * inputs
    if BITS == 4:
        half = tl.arange(0, DEPTH // 2)[None, :]
        codes = tl.load(data + (tile * outputs + columns[:, None]) * (DEPTH // 2) + half, real[:, None], 0)
        for nibble in tl.static_range(2):
            start = tile * DEPTH + nibble * (DEPTH // 2)
            words = tl.load(scales + start // GROUP * outputs + columns, real, 0)
            weights = _restore((codes >> 4 * nibble) & 15, words, out.dtype.element_ty)
            tl.store(to + start + half, weights, real[:, None] & (start + half < inputs))
    else:
        at = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
        held = real[:, None] & (at < inputs)
        own = columns[:, None].to(tl.int64)
        if units is not None:
            values = decode(
                data,
                scales,
                columns,
                real,
                tile,
                data_stride,
                tl.float32,
                KIND,
                CODE_BITS,
                GROUP,
                FIELDS,
                DEPTH,
            )
            values *= tl.load(units + columns, real, 0)[:, None]
        else:
            values = tl.load(data + own * data_stride + at, held, 0).to(tl.float32)
            values *= tl.load(scales + columns, real, 0)[:, None]
        tl.store(to + at, values, held)


def _restored(matrix: Matrix, x: torch.Tensor) -> Matrix:
    """Return a quantized matrix dequantized to the dtype of `x`, for cuBLAS."""
    out = x.new_empty((matrix.outputs, x.shape[1]))
    depth = 2 * matrix.data.shape[2] if matrix.bits == 4 else 128
    _restore_all[triton.cdiv(x.shape[1], depth), triton.cdiv(matrix.outputs, 64)](
        *(matrix.data, matrix.scales, matrix.units, out, x.shape[1], matrix.outputs, matrix.data.stride(0)),
        *(matrix.bits, matrix.group, *matrix.blocks, 64, depth),
    )
    return matrix._replace(data=out, scales=None, bits=16, units=None)


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    per_processor: int  # How many programs keep one SM busy.


def _tiling(matrix: Matrix, rows: int, itemsize: int) -> _Tiling:
    """Choose the matmul's tile sizes, to fit the 99 KB of shared memory of smaller Ampere and Ada GPUs.

    They were tuned on an H200.
    """
    if rows > 64 and itemsize == 2:
        tiling = _Tiling(128, 128, 64, 8, 3, 1)
    else:
        height, columns = min(max(triton.next_power_of_2(rows), 16), 64), 128 if matrix.bits == 4 else 64
        tiling = _Tiling(height, columns, 256 // itemsize, 4, 3, 4 if matrix.bits == 16 else 2)
    if matrix.units is not None:  # Chosen by the compiler's instruction counts, and not timed.
        return tiling._replace(columns=128, depth=128 if tiling.rows * itemsize <= 128 else 64, stages=2)
    if matrix.bits == 4:
        depth = 2 * matrix.data.shape[2]
        return tiling._replace(
            depth=depth, stages=2 if tiling.rows * depth * itemsize > 1 << 14 else tiling.stages
        )
    return tiling


def multiply(
    x: torch.Tensor,
    weight: Matrix | Branches,
    out: torch.Tensor,
    processors: int,
    *,
    members: Members | None = None,
    extra: torch.Tensor | None = None,
    activation: Activation | None = None,
    add: bool = False,
) -> None:
    """Write `activation(x @ weight.T + bias + extra)` to `out`, or with `add` add it.

    With `Branches`, `members` says which rows each expert or adapter takes. It uses cuBLAS or torch's FP8
    kernel where it can, and otherwise the Triton matmul.
    """
    matrix, offsets = weight if isinstance(weight, Branches) else (weight, None)
    bias, biases = (matrix.bias, None) if offsets is None else (None, matrix.bias)
    rows, is_bare = len(out), extra is None and not activation
    if matrix.data.dtype == fp8.FP8:
        return finish(
            fp8.product(x, matrix)[None], out, bias=bias, extra=extra, activation=activation, add=add
        )
    suits_cublas = members is None and out.dtype == x.dtype
    if suits_cublas and matrix.bits < 16 and rows > _MOST_QUANTIZED_ROWS:
        matrix = _restored(matrix, x)
    if suits_cublas and matrix.bits == 16:
        if is_bare and bias is None:
            out.addmm_(x, matrix.data.T, beta=int(add))
            return None
        if is_bare and bias is not None and not add:
            torch.addmm(bias, x, matrix.data.T, out=out)
            return None
        sums = (x @ matrix.data.T)[None]
    else:
        branches = 1 if offsets is None else len(offsets)
        each = triton.cdiv(rows, branches)
        tiling = _tiling(matrix, each, x.itemsize)
        grid = (triton.cdiv(each, tiling.rows), triton.cdiv(matrix.outputs, tiling.columns))
        # Few rows leave most of the GPU idle, unless the inputs are shared out too.
        wanted = tiling.per_processor * processors // (grid[0] * grid[1] * min(branches, rows))
        splits = max(min(wanted, _MOST_SPLITS, x.shape[1] // (2 * tiling.depth)), 1)
        is_direct = splits == 1 and is_bare and bias is None and not add
        dtype = x.dtype if splits == 1 and out.dtype == x.dtype else torch.float32
        sums = out[None] if is_direct else x.new_empty((splits, rows, matrix.outputs), dtype=dtype)
        results, counts, per_row = members or (None, None, 1)
        _multiply[*grid, branches * splits](
            *(x, matrix.data, matrix.scales, matrix.units, biases),
            *(sums, offsets, results, counts, rows, splits, per_row),
            *(0 if results is None else results.shape[1], x.shape[1], matrix.outputs),
            *(matrix.data.stride(0), sums.stride(1), matrix.bits, matrix.group, *matrix.blocks, *tiling[:3]),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if is_direct:
            return None
    return finish(sums, out, bias=bias, extra=extra, activation=activation, add=add)
