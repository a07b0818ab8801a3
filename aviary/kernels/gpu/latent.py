# mypy: disable-error-code="untyped-decorator"
"""Multi-head latent attention (MLA), and the indexer that selects tokens for sparse attention."""

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu.attention import merge_pieces, new_partials, piece_programs
from aviary.kernels.gpu.cache import TOKENS
from aviary.kernels.gpu.staging import SHORT_CHUNK, Shape, Staging
from aviary.kernels.interface import Latents

_HEADS = 16  # The heads of each Triton program. `tl.dot` takes no fewer rows.
_SELECTING_PROGRAMS = 256  # Each has a row of scores as long as the context.


def _width(size: int) -> int:
    """Round a size up to a power of two, and to the 16 that `tl.dot` needs."""
    return int(max(triton.next_power_of_2(size), 16))


@triton.jit
def _keep_entries(
    entries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    BLOCK_ITEMS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write one token's latent entry to its slot in the paged cache."""
    row, dims = tl.program_id(0), tl.arange(0, WIDTH)
    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        values = tl.load(entries + row * DIM + dims, dims < DIM)
        tl.store(cache + slot // TOKENS * BLOCK_ITEMS + slot % TOKENS * DIM + dims, values, dims < DIM)


def _keep(entries: torch.Tensor, cache: torch.Tensor, batch: Staging, group: int) -> None:
    """Write the batch's latent entries to their slots in the cache of the layer group `group`."""
    dim = entries.shape[1]
    _keep_entries[(len(entries),)](entries, cache, batch[f"slots{group}"], cache.stride(0), dim, _width(dim))


@triton.jit
def _find(
    cache: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    exists: tl.tensor,
    BLOCK_ITEMS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Return pointers to the cache entries of a sequence's `tokens`, through its block table."""
    blocks = tl.load(table + tokens // TOKENS, exists, 0).to(tl.int64)
    return (cache + blocks * BLOCK_ITEMS + tokens % TOKENS * DIM)[:, None]


@triton.jit
def _count_from(scores: tl.tensor, length: tl.tensor, least: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Count those of the first `length` scores that are at least `least`."""
    count = 0
    for first in range(0, length, RUN):
        at = first + tl.arange(0, RUN)
        count += tl.sum(((at < length) & (tl.load(scores + at, at < length, 0) >= least)).to(tl.int32))
    return count


@triton.jit
def _select(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    live_rows: tl.tensor,
    scores: tl.tensor,
    chosen: tl.tensor,
    context: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Score each row's cached indexer keys, and write the positions of its COUNT best to `chosen`.

    A row with at most COUNT tokens is skipped, since it attends to them all.
    """
    heads, dims = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    scores += tl.program_id(0).to(tl.int64) * context
    for row in range(tl.program_id(0), tl.load(live_rows), tl.num_programs(0)):
        length, table = tl.load(positions + row) + 1, tables + tl.load(owners + row)
        if length > COUNT:
            query = tl.load(queries + (row * HEADS + heads) * DIM + dims, (heads < HEADS) & (dims < DIM), 0)
            gains = tl.load(weights + row * HEADS + heads, heads < HEADS, 0).to(tl.float32)
            for first in range(0, length, 64):
                tokens = first + tl.arange(0, 64)
                entries = _find(cache, table, tokens, tokens < length, BLOCK_ITEMS, DIM)
                keys = tl.load(entries + dims, (tokens < length)[:, None] & (dims < DIM), 0)
                products = tl.dot(query, tl.trans(keys), input_precision="ieee")
                bits = tl.sum(tl.maximum(products, 0) * gains, 0).to(tl.int32, bitcast=True)
                tl.store(
                    scores + tokens, bits ^ (bits >> 31 & 0x7FFFFFFF), tokens < length
                )  # These bits sort as integers in the floats' order.
            tl.debug_barrier()
            least = tl.full((), -(1 << 31), tl.int64)  # The last score that is taken, found a bit at a time.
            for bit in range(32):
                tried = least + (tl.full((), 1 << 31, tl.int64) >> bit)
                least = tl.where(_count_from(scores, length, tried, RUN) >= COUNT, tried, least)
            ties, done = COUNT - _count_from(scores, length, least + 1, RUN), 0
            for first in range(0, length, RUN):
                at = first + tl.arange(0, RUN)
                own = tl.load(scores + at, at < length, 0)
                is_tie = ((at < length) & (own == least)).to(tl.int32)
                taken = ((at < length) & (own > least) | (is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties)).to(
                    tl.int32
                )
                tl.store(chosen + row * COUNT + done + tl.cumsum(taken, 0) - 1, at, taken > 0)
                ties, done = ties - tl.sum(is_tie), done + tl.sum(taken)
            tl.debug_barrier()


def select(
    queries: torch.Tensor,
    keys: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    batch: Staging,
    group: int,
    context: int,
    chosen: torch.Tensor,
) -> None:
    """Cache the indexer's keys, and write each row's top-k tokens to `chosen` if it has more than k."""
    _keep(keys, cache, batch, group)
    programs, heads, dim = min(len(keys), _SELECTING_PROGRAMS), weights.shape[1], keys.shape[1]
    _select[(programs,)](
        *(
            queries,
            weights,
            cache,
            batch["positions"],
            batch["owners"],
            batch[f"tables{group}"],
            batch["row_count"],
        ),
        *(chosen.new_empty((programs, context)), chosen, context, chosen.shape[1], cache.stride(0)),
        *(heads, dim, _width(heads), _width(dim), 1024),
        num_stages=2,
    )


@triton.jit
def _attend_latents(
    queries: tl.tensor,
    rotated: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    item_count: tl.tensor,
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    HEIGHT: tl.constexpr,
    RANK_WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Run MLA's flash attention for a tile of heads over `items`, each a query row or a split-KV slice.

    With `chosen`, a row attends only to the tokens listed there.
    """
    heads = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    dims, turns = tl.arange(0, RANK_WIDTH)[None, :], tl.arange(0, ROPE_WIDTH)[None, :]
    for item in range(tl.program_id(0), tl.load(item_count), tl.num_programs(0)):
        row, table = tl.load(items + 5 * item).to(tl.int64), tables + tl.load(items + 5 * item + 2)
        split, splits = tl.load(items + 5 * item + 3), tl.load(items + 5 * item + 4)
        at, held = (row * HEADS + heads) * RANK + dims, (heads < HEADS) & (dims < RANK)
        query = tl.load(queries + at, held, 0)
        turned = tl.load(rotated + (row * HEADS + heads) * ROPE + turns, (heads < HEADS) & (turns < ROPE), 0)
        length = tl.load(positions + row) + 1
        count = length if chosen is None else tl.minimum(length, COUNT)
        span = tl.cdiv(tl.cdiv(count, splits), KEYS) * KEYS
        end = tl.minimum((split + 1) * span, count)
        most, total = tl.full((HEIGHT,), -1e30, tl.float32), tl.zeros((HEIGHT,), tl.float32)
        sums = tl.zeros((HEIGHT, RANK_WIDTH), tl.float32)
        for first in range(split * span, end, KEYS):
            tokens = first + tl.arange(0, KEYS)
            exists = tokens < end
            if chosen is not None:
                listed = tl.load(chosen + row * COUNT + tokens, exists, 0)
                tokens = tl.where(length > COUNT, listed, tokens)
            entries = _find(cache, table, tokens, exists, BLOCK_ITEMS, RANK + ROPE)
            values = tl.load(entries + dims, exists[:, None] & (dims < RANK), 0)
            keys = tl.load(entries + RANK + turns, exists[:, None] & (turns < ROPE), 0)
            scores = tl.dot(turned, tl.trans(keys), input_precision="ieee")
            scores = tl.dot(query, tl.trans(values), scores, input_precision="ieee") * scale
            scores = tl.where(exists[None, :], scores, float("-inf"))
            new_most = tl.maximum(most, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
            most, total = new_most, total * fade + tl.sum(weights, 1)
            sums = tl.dot(weights.to(query.dtype), values, sums * fade[:, None], input_precision="ieee")
        total = tl.maximum(total, 1e-30)  # The last splits may have no keys.
        sums /= total[:, None]
        if splits == 1:
            tl.store(out + at, sums, held)
        elif partial_sums is not None:
            places = item * HEADS + heads
            tl.store(partial_sums + places * RANK + dims, sums, held)
            tl.store(partial_weights + places, (most * 1.44269504 + tl.log2(total))[:, None], heads < HEADS)


def shape_latent_work(style: Latents, processors: int) -> Shape:
    """Return the split-KV settings with which latent attention fills a GPU of `processors` SMs."""
    return Shape(tile_tokens=1, pieces=max(2 * processors // triton.cdiv(style.heads, _HEADS), 1))


def attend_latents(
    queries: torch.Tensor,
    rotated: torch.Tensor,
    entries: torch.Tensor,
    cache: torch.Tensor,
    style: Latents,
    batch: Staging,
    shape: Shape,
    chosen: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Run multi-head latent attention: cache the new latents `entries`, and write the result to `out`.

    `rotated` is the queries' RoPE part. With `chosen`, each row attends only to the tokens listed there.
    """
    _keep(entries, cache, batch, style.cache_group)
    rank, rope = queries.shape[1] // style.heads, rotated.shape[1] // style.heads
    rows, partials = len(entries), new_partials(shape, style.heads, rank, entries)

    def launch(programs: int, kind: str, *results: torch.Tensor | None) -> None:
        """Launch the MLA kernel on the prefill rows (`kind` "tiles") or the split-KV ones ("pieces")."""
        _attend_latents[programs, triton.cdiv(style.heads, _HEADS)](
            *(queries, rotated, cache, batch["positions"], batch[f"tables{style.cache_group}"], chosen, out),
            *(*batch.planned(shape, kind), *results, style.scale, 0 if chosen is None else chosen.shape[1]),
            *(cache.stride(0), style.heads, rank, rope, _HEADS, _width(rank), _width(rope)),
            64 // queries.itemsize,
            num_warps=8,
            num_stages=1,
        )

    if rows > SHORT_CHUNK:
        launch(rows, "tiles", None, None)
    launch(piece_programs(shape, rows), "pieces", *partials)
    merge_pieces(partials, batch, shape, rows, out)
