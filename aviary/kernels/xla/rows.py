"""Row-wise operations in JAX. Rows are float32 between operations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from aviary.kernels.interface import Activation, Routing, Swiglu

_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda rows: rows,
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu2": lambda rows: jnp.square(jax.nn.relu(rows)),
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
}


class Weights(NamedTuple):
    """A linear layer's arrays.

    `data` is [gate or up, output, input], or for experts [gate or up, expert, input, output].
    """

    data: Any
    scales: Any  # Each output's scale for int8, and otherwise None. The bias may be None too.
    bias: Any


def precision_of(dtype: Any) -> lax.Precision | None:
    """Return the matmul precision for a dtype. By default a TPU multiplies float32 in bfloat16."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def activate(parts: list[Array], activation: Activation | None) -> Array:
    """Apply an activation to one part, or to a gate and an up part, which are then multiplied."""
    gate, up = parts[0], parts[-1]
    if isinstance(activation, Swiglu):
        gate, up = jnp.minimum(gate, activation.limit), jnp.clip(up, -activation.limit, activation.limit)
        return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + 1)
    return _ACTIVATIONS[activation](gate) * (up if len(parts) == 2 else 1)


def normalize(rows: Array, scales: Array, epsilon: float, shifts: Array | None, size: int = 0) -> Array:
    """Apply an RMS norm, or with `shifts` a layer norm, to each run of `size` values (0 is all)."""
    runs = rows.reshape(*rows.shape[:-1], -1, size or rows.shape[-1])
    runs = runs if shifts is None else runs - runs.mean(-1, keepdims=True)
    normed = (runs * lax.rsqrt(jnp.square(runs).mean(-1, keepdims=True) + epsilon)).reshape(
        rows.shape
    ) * scales
    return normed if shifts is None else normed + shifts


def rotate(heads: Array, angles: Array) -> Array:
    """Apply RoPE to [row, head, dimension] vectors. `angles` has each row's cosines, then sines."""
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    low, high, rest = jnp.split(heads, [half, 2 * half], axis=2)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=2)


def multiply(x: Array, weights: Weights, dtype: Any) -> list[Array]:
    """Apply a linear layer in `dtype`. Return [result], or for a gated layer [gate, up], in float32."""
    sums = jnp.einsum(
        "ri,poi->pro",
        x.astype(dtype),
        weights.data.astype(dtype),
        precision=precision_of(dtype),
        preferred_element_type=jnp.float32,
    )
    sums = sums if weights.scales is None else sums * weights.scales[:, None]
    return list(sums if weights.bias is None else sums + weights.bias[:, None])


def route(routing: Routing, scores: Array, biases: Array | None, gains: Array | None) -> tuple[Array, Array]:
    """Return each row's experts, and their weights."""
    weights = jax.nn.sigmoid(scores) if routing.sigmoid else jax.nn.softmax(scores)
    merits = scores if biases is None else weights + biases
    if routing.kept_groups < routing.groups:
        groups = merits.reshape(len(merits), routing.groups, -1)
        _, best = lax.top_k(lax.top_k(groups, min(groups.shape[2], 2))[0].sum(2), routing.kept_groups)
        is_kept = (best[:, :, None] == jnp.arange(routing.groups)).any(1)
        merits = jnp.where(is_kept[:, :, None], groups, -jnp.inf).reshape(merits.shape)
    _, choices = lax.top_k(merits, routing.chosen)
    weights = jnp.take_along_axis(weights, choices, 1)
    weights = weights / (weights.sum(1, keepdims=True) + 1e-20) if routing.normalize else weights
    return choices, weights if gains is None else weights * gains[choices]


def mix(
    x: Array,
    matrices: tuple[Weights, Weights],
    routes: tuple[Array, Array],
    activation: Activation | None,
    dtype: Any,
    *,
    weighs_inputs: bool,
) -> Array:
    """Send each row through its experts or adapter, and sum the weighted results.

    Rows are sorted by branch for grouped products. A negative choice is no branch.
    """
    (choices, weights), branches = routes, matrices[0].data.shape[1]
    chosen = jnp.where(choices < 0, branches, choices).reshape(-1)
    order = jnp.argsort(chosen)
    owners, sizes = chosen[order], jnp.bincount(chosen, length=branches + 1)[:branches]
    gains = weights.reshape(-1, 1)[order]

    def product(rows: Array, matrix: Weights) -> list[Array]:
        """Run a grouped matmul on rows sorted by expert or adapter. Return [result], or [gate, up]."""
        parts = []
        for part, data in enumerate(matrix.data):
            sums = lax.ragged_dot(
                rows.astype(dtype), data.astype(dtype), sizes, precision_of(dtype), jnp.float32
            )
            sums = sums if matrix.scales is None else sums * matrix.scales[part, owners]
            parts.append(sums if matrix.bias is None else sums + matrix.bias[part, owners])
        return parts

    inputs = x[order // choices.shape[1]] * (gains if weighs_inputs else 1)
    [results] = product(activate(product(inputs, matrices[0]), activation), matrices[1])
    results = jnp.where(owners[:, None] < branches, results * (1 if weighs_inputs else gains), 0)
    return results[jnp.argsort(order)].reshape(*choices.shape, -1).sum(1)
