"""Paged attention: JAX's own ragged kernel on a TPU, and plain XLA where that cannot serve.

A cache is [block, token, head, dimension], with each KV head's key and then its value, for that kernel.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.interface import Attention, Heads
from aviary.kernels.xla.devices import AXIS, Devices
from aviary.kernels.xla.inputs import TILE_ROWS, Inputs
from aviary.kernels.xla.rows import precision_of

_CHUNK_BLOCKS = 8
_NEVER = -1e30
_LANES = 128
_MOST_TABLE_ENTRIES = 1 << 17  # The kernel keeps the block tables in a TPU's small scalar memory.


class Cache(NamedTuple):
    pages: Any
    units: Any  # For int8, each vector's scale. Otherwise None.


def stored_dim(heads: Heads, devices: Devices) -> int:
    """Return the head size in the KV cache, which on a TPU is padded to a multiple of 128."""
    return heads.dim + -heads.dim % _LANES if devices.platform == "tpu" else heads.dim


def new_cache(blocks: int, heads: Heads, dtype: Any, devices: Devices) -> Cache:
    shape = (blocks, BLOCK_TOKENS, 2 * heads.kv)
    axis = 2 if heads.kv % devices.count == 0 else None
    pages = devices.zeros((*shape, stored_dim(heads, devices)), jnp.int8 if heads.int8_cache else dtype, axis)
    return Cache(pages, devices.zeros(shape, jnp.float32, axis) if heads.int8_cache else None)


def write(cache: Cache, keys: Array, values: Array, slots: Array) -> Cache:
    """Return the cache with keys and values stored in their slots."""
    vectors = jnp.stack([keys, values], axis=2).reshape(len(keys), -1, keys.shape[2])
    # They must be finite, because a block's next owner multiplies them by zero.
    vectors = jnp.nan_to_num(vectors, posinf=6e4, neginf=-6e4)
    vectors = jnp.pad(vectors, ((0, 0), (0, 0), (0, cache.pages.shape[3] - keys.shape[2])))
    place, units = (slots // BLOCK_TOKENS, slots % BLOCK_TOKENS), None
    if cache.units is not None:
        own = jnp.maximum(jnp.abs(vectors).max(2), 1e-30) / 127
        vectors, units = jnp.round(vectors / own[..., None]), cache.units.at[place].set(own, mode="drop")
    return Cache(cache.pages.at[place].set(vectors.astype(cache.pages.dtype), mode="drop"), units)


def attend(
    queries: Array,
    cache: Cache,
    sinks: Array | None,
    inputs: Inputs,
    style: Attention,
    dtype: Any,
    devices: Devices,
) -> Array:
    """Compute paged attention, with the TPU's ragged kernel where it applies."""
    dim, tables = queries.shape[2], inputs.tables[style.cache_group]
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, cache.pages.shape[3] - dim)))
    if devices.platform == "tpu" and sinks is None and _suits_kernel(cache, tables, style, devices):
        return _on_tpu(queries.astype(dtype), cache.pages, inputs, style, devices)[..., :dim].astype(
            jnp.float32
        )
    settings = style.scale, style.window, style.chunked, style.softcap, dtype
    plain: Array = _plain(queries, cache, sinks, tables, inputs, settings)
    return plain[..., :dim]


def _suits_kernel(cache: Cache, tables: Array, style: Attention, devices: Devices) -> bool:
    """Return whether the TPU's ragged attention kernel supports this cache layout and layer."""
    kv = cache.pages.shape[2] // 2
    words = 2 * (kv if kv % devices.count else kv // devices.count) * cache.pages.dtype.itemsize // 4
    is_tiled = words in (1, 2, 4) or words % 8 == 0
    return is_tiled and cache.units is None and not style.chunked and tables.size <= _MOST_TABLE_ENTRIES


def _on_tpu(queries: Array, pages: Array, inputs: Inputs, style: Attention, devices: Devices) -> Array:
    """Run JAX's ragged paged attention kernel, sharded by head if the KV heads divide evenly."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    tables, whole = inputs.tables[style.cache_group], PartitionSpec()
    kernel = partial(
        ragged_paged_attention,
        sm_scale=style.scale,
        sliding_window=style.window or None,
        soft_cap=style.softcap or None,
        num_kv_pages_per_block=min(tables.shape[1], 32),
        num_queries_per_block=min(len(queries), 32),
    )
    axis = None if pages.shape[2] // 2 % devices.count else AXIS
    by_head = PartitionSpec(None, axis)
    specs = (by_head, PartitionSpec(None, None, axis), *[whole] * 4)
    sharded = jax.shard_map(kernel, mesh=devices.mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    attended: Array = sharded(queries, pages, inputs.lengths, tables, inputs.starts, inputs.counts[:1])
    return attended


@partial(jax.jit, static_argnums=5)  # Layers that are alike are traced once.
def _plain(
    queries: Array, cache: Cache, sinks: Array | None, tables: Array, inputs: Inputs, settings: Any
) -> Array:
    """Compute paged attention in plain XLA, with an online softmax over tiles of queries."""
    scale, window, chunked, softcap, dtype = settings
    (rows, heads, dim), kv, span = queries.shape, cache.pages.shape[2] // 2, _CHUNK_BLOCKS * BLOCK_TOKENS
    product = partial(jnp.einsum, precision=precision_of(dtype), preferred_element_type=jnp.float32)
    padded = jnp.pad(queries * scale, ((0, TILE_ROWS), (0, 0), (0, 0))).reshape(-1, kv, heads // kv, dim)

    def one_tile(tile: Array, out: Array) -> Array:
        """Compute attention for one tile of a sequence's queries, and write it into `out`."""
        row, sequence = inputs.tiles[tile]
        own = lax.dynamic_slice_in_dim(padded, row, TILE_ROWS).astype(dtype)
        last = jnp.minimum(inputs.positions[row] + jnp.arange(TILE_ROWS), inputs.lengths[sequence] - 1)
        first = (
            0 * last
            if not window
            else last // window * window
            if chunked
            else jnp.maximum(last + 1 - window, 0)
        )

        def one_chunk(chunk: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Fold one chunk of KV blocks into the online softmax's running maximum, total and sums."""
            most, total, sums = state
            blocks = tables.at[sequence, chunk * _CHUNK_BLOCKS + jnp.arange(_CHUNK_BLOCKS)].get(mode="clip")
            vectors = (
                cache.pages[blocks]
                if cache.units is None
                else cache.pages[blocks] * cache.units[blocks][..., None]
            )
            vectors = vectors.reshape(span, kv, 2, dim).astype(dtype)
            scores = product("qhgd,thd->qhgt", own, vectors[:, :, 0])
            scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
            at = chunk * span + jnp.arange(span)
            is_seen = ((first[:, None] <= at) & (at <= last[:, None]))[:, None, None]
            highest = jnp.maximum(most, jnp.where(is_seen, scores, _NEVER).max(3))
            weights, kept = (
                jnp.where(is_seen, jnp.exp(scores - highest[..., None]), 0),
                jnp.exp(most - highest),
            )
            weighed = product("qhgt,thd->qhgd", weights.astype(dtype), vectors[:, :, 1])
            return highest, total * kept + weights.sum(3), sums * kept[..., None] + weighed

        zeros = jnp.zeros(own.shape[:3])
        # A sink is one more score, with no value.
        begun = (zeros + _NEVER, zeros) if sinks is None else (zeros + sinks.reshape(kv, -1), zeros + 1)
        _, total, sums = lax.fori_loop(
            first[0] // span, last[-1] // span + 1, one_chunk, (*begun, jnp.zeros(own.shape))
        )
        # Rows past the sequence's end are written again by the next tile.
        return lax.dynamic_update_slice_in_dim(out, sums / total[..., None], row, 0)

    attended: Array = lax.fori_loop(0, inputs.counts[1], one_tile, jnp.zeros_like(padded))
    return attended[:rows].reshape(queries.shape)
