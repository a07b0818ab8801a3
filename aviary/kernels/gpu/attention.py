# mypy: disable-error-code="untyped-decorator"
"""Causal attention over the paged KV cache. One kernel does both kinds of work that staging.py plans."""

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu.cache import TOKENS, rotate_and_cache, units_of
from aviary.kernels.gpu.staging import MOST_SPLITS, SHORT_CHUNK, Shape, Staging
from aviary.kernels.interface import Attention, Heads

_MOST_ROW_PROGRAMS = 256  # With more rows than this, each program takes several items.


def shape_work(heads: Heads, itemsize: int, processors: int) -> Shape:
    """Return how to split a layer's attention: tokens per prefill tile, and split-KV pieces to fill the GPU.

    `processors` is the SM count.
    """
    group = heads.query // heads.kv
    height = max(128 if heads.dim * itemsize <= 256 else 32, triton.next_power_of_2(group))
    return Shape(tile_tokens=height // group, pieces=max(3 * processors // heads.kv, 1))


@triton.jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    units: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    item_count: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    sights: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Run flash attention for one KV head over `items`, each a tile of queries or a split-KV slice.

    An unsplit item writes to `out`. A split one writes partial sums and log weights for `_merge`.
    """
    kv_head, dims, lanes = tl.program_id(0), tl.arange(0, WIDTH)[None, :], tl.arange(0, HEIGHT)
    heads = kv_head * GROUP + lanes % GROUP
    for item in range(tl.program_id(1), tl.load(item_count), tl.num_programs(1)):
        row = tl.load(items + 5 * item)
        rows = tl.load(items + 5 * item + 1)
        table = tl.load(items + 5 * item + 2)
        split, splits = tl.load(items + 5 * item + 3), tl.load(items + 5 * item + 4)
        position, real = tl.load(positions + row), lanes < rows * GROUP
        own_positions = (position + lanes // GROUP)[:, None]
        at = (((row + lanes // GROUP) * KV_HEADS * GROUP + heads) * DIM)[:, None] + dims
        held = real[:, None] & (dims < DIM)
        query = tl.load(queries + at, held, 0)

        begin = position // window * window if CHUNKED else tl.maximum(position + 1 - window, 0)
        own_ends, last = own_positions + 1, position + rows
        if sights is not None:
            own_ends = tl.load(sights + row + lanes // GROUP, real, 0)[:, None]
            last = tl.load(sights + row + rows - 1)
        span = tl.cdiv(tl.cdiv(last - begin, splits), KEYS) * KEYS
        begin += split * span
        end = tl.minimum(begin + span, last)
        most, total = tl.full((HEIGHT,), -1e30, tl.float32), tl.zeros((HEIGHT,), tl.float32)
        if sinks is not None:  # Only the first split counts the attention sinks.
            most = tl.where(split == 0, tl.load(sinks + heads) * 1.44269504, most)
            total += (split == 0).to(tl.float32)
        reach = own_positions % window + 1 if CHUNKED else window
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(begin, end, KEYS):
            tokens = first + tl.arange(0, KEYS)
            exists = tokens < end
            starts = tl.load(tables + table + tokens // TOKENS, exists, 0).to(tl.int64) * BLOCK_ITEMS
            indexes = kv_head * TOKENS + tokens % TOKENS
            entries, wanted = cache + (starts + indexes * DIM)[:, None] + dims, exists[:, None] & (dims < DIM)
            keys = tl.load(entries, wanted, 0).to(query.dtype)
            values = tl.load(entries + KV_HEADS * TOKENS * DIM, wanted, 0).to(query.dtype)
            # Scores are in base 2.
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * (scale * 1.44269504)
            if units is not None:
                scores *= tl.load(units + starts // 4 + indexes, exists, 0)[None, :]
            if SOFTCAP > 0:
                scores = SOFTCAP * 1.44269504 * (1 - 2 / (tl.exp2(scores * (2 / SOFTCAP)) + 1))
            ages = own_positions - tokens[None, :]
            scores = tl.where((tokens[None, :] < own_ends) & (ages < reach), scores, float("-inf"))
            new_most = tl.maximum(most, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_most[:, None]), tl.exp2(most - new_most)
            most, total = new_most, total * fade + tl.sum(weights, 1)
            if units is not None:
                weights *= tl.load(units + starts // 4 + indexes + KV_HEADS * TOKENS, exists, 0)[None, :]
            sums = tl.dot(weights.to(query.dtype), values, sums * fade[:, None], input_precision="ieee")

        total = tl.maximum(total, 1e-30)  # A sliding window may leave a split with no keys.
        sums /= total[:, None]
        if splits == 1:
            tl.store(out + at, sums, held)
        elif partial_sums is not None:
            place = item * KV_HEADS * GROUP + heads
            tl.store(partial_sums + place[:, None] * DIM + dims, sums, held)
            tl.store(partial_weights + place, most + tl.log2(total), real)


@triton.jit
def _merge(
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    merges: tl.tensor,
    merge_count: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Combine one row's split-KV partial results for one head, weighted by their log-sum-exp."""
    head, heads, merge = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    if merge < tl.load(merge_count):
        row = tl.load(merges + 3 * merge)
        first = tl.load(merges + 3 * merge + 1)
        count = tl.load(merges + 3 * merge + 2)
        splits, dims = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
        places, real = (first + splits) * heads + head, splits < count
        logs = tl.load(partial_weights + places, real, float("-inf"))
        weights = tl.exp2(logs - tl.max(logs))
        sums = tl.load(
            partial_sums + places[:, None] * DIM + dims[None, :], real[:, None] & (dims < DIM)[None, :], 0
        )
        merged = tl.sum(sums * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (row * heads + head) * DIM + dims, merged, dims < DIM)


def new_partials(shape: Shape, heads: int, dim: int, like: torch.Tensor) -> list[torch.Tensor]:
    """Allocate the buffers for split-KV partial results and their log-sum-exp weights."""
    return [like.new_empty((2 * shape.pieces, heads, size), dtype=torch.float32) for size in (dim, 1)]


def piece_programs(shape: Shape, rows: int) -> int:
    """Return how many Triton programs to launch for split-KV attention over `rows` query rows."""
    return min(rows * MOST_SPLITS, min(rows, _MOST_ROW_PROGRAMS) + shape.pieces)


def merge_pieces(
    partials: list[torch.Tensor], batch: Staging, shape: Shape, rows: int, out: torch.Tensor
) -> None:
    """Combine the split-KV partial results into `out`."""
    _, heads, dim = partials[0].shape
    width = max(triton.next_power_of_2(dim), 16)
    _merge[heads, min(rows, shape.pieces)](
        *partials, *batch.planned(shape, "merges"), out, dim, MOST_SPLITS, width
    )


def attend(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    heads: Heads,
    style: Attention,
    batch: Staging,
    shape: Shape,
    out: torch.Tensor,
) -> None:
    """Apply RoPE, write the KV cache, and run paged attention for a batch's prefill and decode rows."""
    # All writes come first: a sequence may read blocks that another fills in this same step.
    queries = rotate_and_cache(qkv, cache, heads, style, batch)
    tile_tokens, rows, group = shape.tile_tokens, len(qkv), heads.query // heads.kv
    width = max(triton.next_power_of_2(heads.dim), 16)
    keys = min(64, max((1 << 14) // (width * qkv.itemsize), 16))  # Two stages fit 99 KB of shared memory.
    is_wide = width * qkv.itemsize > 512
    common = (queries, cache, units_of(cache, heads), batch["positions"], batch[f"tables{style.cache_group}"])
    settings = (
        batch["sights"] if style.sees_ahead else None,
        style.sinks,
        float(style.scale),
        style.window or 1 << 30,
        style.chunked,
        float(style.softcap),
        cache.stride(0),
        heads.kv,
        group,
        heads.dim,
    )

    if rows > SHORT_CHUNK:
        height = max(triton.next_power_of_2(tile_tokens * group), 16)
        _attend[heads.kv, rows // tile_tokens + 4](
            *(*common, *batch.planned(shape, "tiles"), out, None, None, *settings, height, width, keys),
            num_warps=8 if height >= 128 else 4,
            num_stages=1 if is_wide else 5 if height >= 128 else 3,
        )
    partials = new_partials(shape, heads.query, heads.dim, qkv)
    height = max(triton.next_power_of_2(group), 16)
    _attend[heads.kv, piece_programs(shape, rows)](
        *(*common, *batch.planned(shape, "pieces"), out, *partials, *settings, height, width, min(keys, 32)),
        num_warps=2 if height * width <= 2048 else 4,
        num_stages=1 if is_wide else 5,
    )
    merge_pieces(partials, batch, shape, rows, out)
