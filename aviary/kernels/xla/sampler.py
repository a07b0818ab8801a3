"""Edits logits and draws from them on the device, in shapes that do not depend on the requests."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from aviary.kernels.interface import Draw

_ENTRIES, _ROWS = 2048, 8  # Longer lists go in pieces.
_NO_ROW = np.iinfo(np.int32).max


def _pieces(size: int, rows: NDArray[Any], *others: NDArray[Any]) -> Iterator[list[NDArray[Any]]]:
    """Yield parallel arrays in padded pieces of `size`, so that only one shape is compiled."""
    missing = -len(rows) % size
    padded = [np.pad(rows.astype(np.int32), (0, missing), constant_values=_NO_ROW)]
    padded += [np.pad(each, [(0, missing)] + [(0, 0)] * (each.ndim - 1)) for each in others]
    for start in range(0, len(rows), size):
        yield [each[start : start + size] for each in padded]


@jax.jit
def _add(logits: Array, rows: Array, tokens: Array, amounts: Array) -> Array:
    """Add `amounts` to the logits at (`rows`, `tokens`)."""
    return logits.at[rows, tokens].add(amounts, mode="drop")


@jax.jit
def _penalize(logits: Array, rows: Array, tokens: Array, factors: Array) -> Array:
    """Apply the repetition penalties `factors` to the logits at (`rows`, `tokens`)."""
    before = logits.at[rows, tokens].get(mode="clip")
    return logits.at[rows, tokens].set(jnp.where(before > 0, before / factors, before * factors), mode="drop")


@jax.jit
def _allow(logits: Array, rows: Array, masks: Array) -> Array:
    """Set the logits of `rows` to -inf where the packed bits of `masks` are clear."""
    allowed = jnp.unpackbits(masks, axis=1, count=logits.shape[1], bitorder="little")
    return logits.at[rows].min(jnp.where(allowed, jnp.inf, -jnp.inf), mode="drop")


@jax.jit
def _take(logits: Array, rows: Array) -> Array:
    """Gather `rows` of the logits."""
    return logits.at[rows].get(mode="clip")


def change(
    logits: Array, rows: NDArray[Any], tokens: NDArray[Any], amounts: NDArray[Any], *, divides: bool
) -> Array:
    """Return the logits with `amounts` added at (`rows`, `tokens`).

    With `divides`, the amounts are applied as repetition penalties instead.
    """
    for piece in _pieces(_ENTRIES, rows, tokens.astype(np.int32), amounts.astype(np.float32)):
        logits = (_penalize if divides else _add)(logits, *piece)
    return logits


def allow(logits: Array, rows: NDArray[Any], masks: NDArray[np.uint8]) -> Array:
    """Return the logits with `rows` set to -inf, except at the tokens whose bits are set in `masks`."""
    for piece in _pieces(_ROWS, rows, masks):
        logits = _allow(logits, *piece)
    return logits


def fetch_rows(logits: Array, rows: Sequence[int]) -> NDArray[np.float32]:
    """Copy `rows` of the logits to the host."""
    return np.concatenate([_take(logits, *piece) for piece in _pieces(_ROWS, np.array(rows))])[: len(rows)]


def _keep_best(weights: Array, merits: Array, shares: Array, wanted: Array, is_on: Array) -> Array:
    """Apply a top-k, top-p or typical-p filter to the rows of token `weights` where `is_on` holds.

    It keeps the fewest tokens, by descending `merits`, whose `shares` add up to `wanted`, and their ties. The
    others become 0. Sorting is slow on a TPU, so the cutoff is found a bit at a time.
    """

    def filtered() -> Array:
        """Search for each row's top-k, top-p or typical-p cutoff, and zero the token weights below it."""
        bits = lax.bitcast_convert_type(merits, jnp.uint32)
        ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))

        def settle_bit(done: Array, least: Array) -> Array:
            """Do one step of the binary search for the sampling cutoff `least`, of which `done` bits are set.

            The next bit is set if the tokens at or above that cutoff still add up to `wanted`.
            """
            tried = least | jnp.uint32(1 << 31) >> done.astype(jnp.uint32)
            reached = jnp.where(ranks >= tried, shares, 0).sum(1, keepdims=True)
            return jnp.where(reached >= jnp.maximum(wanted, 1e-30), tried, least)

        least = lax.fori_loop(0, 32, settle_bit, jnp.zeros((len(weights), 1), jnp.uint32))
        return jnp.where(is_on & (ranks < least), 0, weights)

    kept: Array = lax.cond(is_on.any(), filtered, lambda: weights)
    return kept


@jax.jit
def _draw(logits: Array, rows: Array, settings: Array, keys: Array) -> Array:
    """Sample a token for each of `rows`, with its own sampling `settings` and random key."""
    logits = logits[rows]
    temperature, top_k, top_p, min_p, typical_p = settings[:, :, None]
    most = logits.max(1, keepdims=True)

    def at_random() -> Array:
        """Filter by top-k, top-p, min-p and typical-p, and draw with the Gumbel-max trick."""
        weights = jnp.exp((logits - most) / jnp.maximum(temperature, 1e-30))
        weights = _keep_best(weights, weights, jnp.ones_like(weights), top_k, top_k > 0)
        weights = _keep_best(weights, weights, weights, top_p * weights.sum(1, keepdims=True), top_p < 1)
        weights = jnp.where(weights >= min_p, weights, 0)
        total = weights.sum(1, keepdims=True)
        expected = jax.scipy.special.xlogy(weights / total, weights).sum(1, keepdims=True)
        weights = _keep_best(
            weights, -jnp.abs(jnp.log(weights) - expected), weights, typical_p * total, typical_p < 1
        )
        noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.wrap_key_data(key), weights.shape[1:]))(
            keys
        )
        is_greedy = (temperature == 0) | ~jnp.isfinite(most)
        return jnp.where(is_greedy, logits, jnp.log(weights) + noise).argmax(1)

    tokens: Array = lax.cond((temperature > 0).any(), at_random, lambda: logits.argmax(1))
    return tokens


def draw(logits: Array, draws: Sequence[Draw]) -> Array:
    """Sample a token id on the device for each of `draws`, which give a logits row and its sampling settings.

    The result is padded to one id for each row of `logits`.
    """
    padded = [*draws, *[Draw(0, 0, 0, 1, 0, 1, 0)] * (len(logits) - len(draws))]
    rows, *settings, keys = zip(*padded, strict=True)
    tokens: Array = _draw(
        logits,
        np.array(rows, np.int32),
        np.array(settings, np.float32),
        np.array(keys, np.uint64).view(np.uint32).reshape(-1, 2),
    )
    return tokens


def warm_up(logits: Array) -> None:
    """Compile every sampling function for logits of this shape."""
    one = np.zeros(1, np.int32)
    for divides in (False, True):
        change(logits, one, one, one, divides=divides)
    allow(logits, one, np.zeros((1, -(-logits.shape[1] // 8)), np.uint8))
    fetch_rows(logits, [0])
    draw(logits, [])
