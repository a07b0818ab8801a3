# mypy: disable-error-code="untyped-decorator"
"""The KV cache's layout, and the kernel that applies RoPE and writes keys and values to the cache.

A block is [key or value, head, token, dimension]. In int8, a float32 scale for each of those vectors follows.
"""

import torch
import triton
import triton.language as tl

from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.gpu.staging import Staging
from aviary.kernels.interface import Attention, Heads

TOKENS = tl.constexpr(BLOCK_TOKENS)


def block_items(heads: Heads) -> int:
    """Return the number of elements in one KV block, including the scales of an int8 cache."""
    return 2 * heads.kv * BLOCK_TOKENS * (heads.dim + 4 * heads.int8_cache)


def units_of(cache: torch.Tensor, heads: Heads) -> torch.Tensor | None:
    """Return a view of an int8 cache's per-vector scales, or None for an unquantized cache."""
    return (
        cache[:, 2 * heads.kv * BLOCK_TOKENS * heads.dim :].view(torch.float32) if heads.int8_cache else None
    )


@triton.jit
def _rotate(
    heads: tl.tensor,
    real: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load head vectors, and apply the optional RMS norm and RoPE. `real` masks the rows of `heads`."""
    dims = tl.arange(0, WIDTH)[None, :]
    is_low, is_turned = dims < ROTATED // 2, dims < ROTATED
    partners = tl.where(is_low, dims + ROTATED // 2, dims - ROTATED // 2)
    values = tl.load(heads + dims, real & (dims < DIM), 0).to(tl.float32)
    others = tl.load(heads + partners, real & is_turned, 0).to(tl.float32)
    if scales is not None:
        factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + epsilon)
        values *= factors * tl.load(scales + dims, dims < DIM, 0)
        others *= factors * tl.load(scales + partners, is_turned, 0)
    if ROTATED > 0:
        at = angles + tl.where(is_low, dims, partners)
        cos, sin = tl.load(at, is_turned, 1), tl.load(at + ROTATED // 2, is_turned, 0)
        values = values * cos + others * tl.where(is_low, -sin, sin)
    return values


@triton.jit
def _keep(
    vector: tl.tensor,
    cache: tl.tensor,
    units: tl.tensor,
    start: tl.tensor,
    index: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write a key or value vector to the cache, quantizing it if the cache is int8."""
    dims = tl.arange(0, WIDTH)[None, :]
    if units is not None:
        unit = tl.maximum(tl.max(tl.abs(vector)), 1e-30) / 127
        tl.store(units + start // 4 + index, unit)
        vector = tl.floor(vector / unit + 0.5)
    tl.store(cache + start + index * DIM + dims, vector, dims < DIM)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    units: tl.tensor,
    positions: tl.tensor,
    turns: tl.tensor,
    slots: tl.tensor,
    rotations: tl.tensor,
    gains: tl.tensor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    epsilon: tl.tensor,
    BORROWS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For one token and KV head, apply RoPE, write the queries, and cache the key and value."""
    row, head = tl.program_id(0), tl.program_id(1)
    slot, angles = tl.load(slots + row), rotations + tl.load(turns + row).to(tl.int64) * ROTATED
    if slot >= 0:
        source, dims = qkv + row * (GROUP + 2) * KV_HEADS * DIM, tl.arange(0, WIDTH)[None, :]
        members, one = tl.arange(0, HEIGHT)[:, None], tl.arange(0, 1)[:, None]
        own = (head * GROUP + members) * DIM
        turned = _rotate(source + own, members < GROUP, query_scales, epsilon, angles, DIM, ROTATED, WIDTH)
        if gains is not None:
            turned *= tl.load(gains + tl.load(positions + row))
        tl.store(
            queries + row * GROUP * KV_HEADS * DIM + own + dims, turned, (members < GROUP) & (dims < DIM)
        )
        key_at = source + (GROUP * KV_HEADS + head + one) * DIM
        key = _rotate(key_at, one == 0, key_scales, epsilon, angles, DIM, ROTATED, WIDTH)
        value = tl.load(key_at + KV_HEADS * DIM + dims, dims < DIM, 0).to(tl.float32)
        start, index = (slot // TOKENS).to(tl.int64) * BLOCK_ITEMS, head * TOKENS + slot % TOKENS
        if not BORROWS:
            _keep(key, cache, units, start, index, DIM, WIDTH)
            _keep(value, cache, units, start, index + KV_HEADS * TOKENS, DIM, WIDTH)


def rotate_and_cache(
    qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, batch: Staging
) -> torch.Tensor:
    """Apply RoPE to the queries and keys, write the keys and values to the cache, return the queries."""
    queries, group = qkv.new_empty((len(qkv), heads.query * heads.dim)), heads.query // heads.kv
    norms = (
        (style.norms[0].scales, style.norms[1].scales, style.norms[0].epsilon)
        if style.norms
        else (None, None, 0.0)
    )
    _rotate_and_cache[len(qkv), heads.kv](
        *(
            qkv,
            queries,
            cache,
            units_of(cache, heads),
            batch["positions"],
            batch["turns"],
            batch[f"slots{style.cache_group}"],
            style.rotations,
            style.gains,
            *norms,
        ),
        *(style.borrows, cache.stride(0), heads.kv, group, heads.dim, style.rotations.shape[1]),
        *(triton.next_power_of_2(group), triton.next_power_of_2(heads.dim)),
        num_warps=1 if group * heads.dim <= 512 else 4,
    )
    return queries
