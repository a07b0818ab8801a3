# mypy: disable-error-code="untyped-decorator"
"""Row-wise kernels: embedding lookup, norms, and the epilogue of a matmul."""

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu.blocks import decode
from aviary.kernels.gpu.matrix import Matrix
from aviary.kernels.interface import Activation, Norm, Swiglu

COLUMNS = 1024  # The columns of each Triton program, in kernels that can split a row.


@triton.jit
def _embed(
    table: tl.tensor,
    scales: tl.tensor,
    units: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    CODE_BITS: tl.constexpr,
    FIELDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Look up, dequantize and scale a tile of one token's embedding, and add any learned position."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    index = tl.load(tokens + row).to(tl.int64) - first
    held = (index >= 0) & (index < count)
    real = columns < tl.where(held, width, 0)
    if units is not None:
        indexes, tile = tl.zeros((1,), tl.int64) + index, tl.program_id(1)
        wanted = (indexes >= 0) & (indexes < count)
        values = decode(
            table,
            scales,
            indexes,
            wanted,
            tile,
            table_stride,
            tl.float32,
            KIND,
            CODE_BITS,
            GROUP,
            FIELDS,
            COLUMNS,
        ).reshape(COLUMNS)
        values *= tl.load(units + index, held, 0) * scale
    else:
        values = tl.load(table + index * table_stride + columns, real, 0).to(tl.float32) * scale
        if scales is not None:
            values *= tl.load(scales + index, held, 0)
    if places is not None:
        values += tl.load(places + tl.load(positions + row) * width + columns, columns < width, 0)
    tl.store(out + row * width + columns, values, columns < width)


def embed(
    table: Matrix,
    held: range,
    scale: float,
    places: torch.Tensor | None,
    batch: tuple[torch.Tensor, torch.Tensor],
    out: torch.Tensor,
) -> None:
    """Write the batch's scaled embeddings to `out`, plus any learned position embeddings `places`.

    `batch` is the tokens and their positions. Tokens outside the vocabulary shard `held` give zeros.
    """
    rows, width = out.shape
    _embed[rows, triton.cdiv(width, COLUMNS)](
        *(table.data, table.scales, table.units, places, *batch, out, held.start, len(held), float(scale)),
        *(table.data.stride(0), width, table.group, *table.blocks, COLUMNS),
    )


@triton.jit
def _normalize(
    x: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply an RMS norm to one row, or with `shifts` a layer norm. With ADD, add it to `out`."""
    columns = tl.arange(0, COLUMNS)
    at, real = tl.program_id(0) * width + columns, columns < width
    values, factors = tl.load(x + at, real, 0).to(tl.float32), tl.load(scales + columns, real, 0)
    if shifts is not None:
        values = tl.where(real, values - tl.sum(values) / width, 0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon) * factors
    if shifts is not None:
        values += tl.load(shifts + columns, real, 0)
    if ADD:
        values += tl.load(out + at, real, 0)
    tl.store(out + at, values, real)


def normalize(x: torch.Tensor, norm: Norm | None, add_to: torch.Tensor | None = None) -> torch.Tensor:
    """Return `norm(x)`, or add that to `add_to` in place and return the sum."""
    if norm is None:
        return x if add_to is None else add_to.add_(x)
    out, columns = torch.empty_like(x) if add_to is None else add_to, triton.next_power_of_2(x.shape[1])
    _normalize[(len(x),)](x, *norm, out, x.shape[1], add_to is not None, columns, num_warps=8)
    return out


@triton.jit
def _gather_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    extra: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    """Return one row's `columns`, summed over the split-K partials, plus `bias` and `extra`."""
    at = tl.program_id(0).to(tl.int64) * outputs + columns
    values = tl.load(sums + at, real, 0).to(tl.float32)
    for split in range(1, splits):
        values += tl.load(sums + split * tl.num_programs(0) * outputs + at, real, 0)
    if bias is not None:
        values += tl.load(bias + columns, real, 0)
    if extra is not None:
        values += tl.load(extra + at, real, 0)
    return values


@triton.jit(do_not_specialize=["splits"])
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    extra: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Run a matmul's epilogue on a tile of one row: sum the partials, activate, and store or add."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real, outputs = columns < width, width * (2 if GATED else 1)
    values = _gather_sums(sums, bias, extra, columns, real, outputs, splits)
    if ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.70710678)
    elif ACTIVATION == "gelu_tanh":
        values *= tl.sigmoid(1.59576912 * values * (1 + 0.044715 * values * values))
    elif ACTIVATION == "relu2":
        values *= tl.maximum(values, 0)
    elif ACTIVATION == "swiglu":
        values = tl.minimum(values, LIMIT)
        values *= tl.sigmoid(ALPHA * values)
    if GATED:
        ups = _gather_sums(sums, bias, extra, width + columns, real, outputs, splits)
        values *= tl.clamp(ups, -LIMIT, LIMIT) + 1 if ACTIVATION == "swiglu" else ups
    to = out + tl.program_id(0).to(tl.int64) * out_stride + columns
    if ADD:
        values += tl.load(to, real, 0)
    tl.store(to, values, real)


def finish(
    sums: torch.Tensor,
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    extra: torch.Tensor | None = None,
    activation: Activation | None = None,
    add: bool = False,
) -> None:
    """Sum a matmul's [split, row, output] partials, apply `bias`, `extra` and the activation, into `out`.

    With `add`, the result is added to `out`. If `sums` is twice as wide, the activation is gated.
    """
    rows, width = out.shape
    _finish[rows, triton.cdiv(width, COLUMNS)](
        sums,
        bias,
        extra,
        out,
        len(sums),
        width,
        out.stride(0),
        *(
            ("swiglu", *map(float, activation))
            if isinstance(activation, Swiglu)
            else (activation or "", 0, 0)
        ),
        sums.shape[2] > width,
        add,
        COLUMNS,
    )
