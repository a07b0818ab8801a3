"""Turns a decoder's operations into JAX functions.

A buffer is a torch tensor with no memory, which only names some columns. While a pass is traced, its values
are looked up by that name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax.numpy as jnp
import torch
from jax import Array

from aviary.errors import SetupError
from aviary.kernels.interface import Activation, Attention, Heads, Norm, Program, Routing
from aviary.kernels.xla import attention, rows
from aviary.kernels.xla.devices import Devices
from aviary.kernels.xla.inputs import Inputs
from aviary.kernels.xla.rows import Weights


@dataclass(eq=False, slots=True)
class Matrix:
    """A weight that stays in host memory until its first use shows how to shard it."""

    host: Weights | None  # [gate or up, output, input]
    placed: Weights | None = None


def whole_of(view: torch.Tensor) -> torch.Tensor:
    """Return the buffer that a view of some columns belongs to."""
    return view if view._base is None else view._base


@dataclass(slots=True)
class Pass:
    """The values of the buffers, while one forward pass is traced."""

    constants: list[Any]
    caches: list[attention.Cache]
    inputs: Inputs
    values: dict[torch.Tensor, Array] = field(default_factory=dict)

    def __getitem__(self, view: torch.Tensor) -> Array:
        """Return the traced values of a buffer, or of a view of its columns."""
        return self._whole(view)[:, view.storage_offset() : int(view.storage_offset()) + view.shape[1]]

    def __setitem__(self, view: torch.Tensor, values: Array) -> None:
        """Set the traced values of a buffer, or of a view of its columns."""
        start, whole = int(view.storage_offset()), whole_of(view)
        is_whole = view.shape[1] == whole.shape[1]
        self.values[whole] = (
            values if is_whole else self._whole(view).at[:, start : start + view.shape[1]].set(values)
        )

    def _whole(self, view: torch.Tensor) -> Array:
        """Return the traced values of the buffer that `view` belongs to, or zeros if it is unwritten."""
        whole = whole_of(view)
        return (
            self.values[whole]
            if whole in self.values
            else jnp.zeros((len(self.inputs.adapters), whole.shape[1]))
        )


Operation = Callable[[Pass], None]
Constant = Callable[[Pass], Any]


class Recording(Program[Matrix]):
    def __init__(self, devices: Devices, dtype: Any) -> None:
        self.devices, self._dtype = devices, dtype
        self.constants: list[Any] = []  # They are arguments, or each compiled size would hold a copy.
        self.caches: list[attention.Cache] = []
        self.for_all: list[Operation] = []
        self.for_outputs: list[Operation] = []
        self.kept: list[torch.Tensor] = []  # The buffers that pass from the one list to the other.
        self.cache_groups = 1
        self._operations = self.for_all
        self._known: dict[object, int] = {}
        self._sharded: set[torch.Tensor] = set()  # Buffers of which each device makes some columns.

    def _constant(self, key: object, place: Callable[[], Any]) -> Constant:
        """Register the device array `place()` as an argument of the jitted forward pass, once for each `key`.

        Return a function that fetches it while the pass is traced.
        """
        if key not in self._known:
            self._known[key] = len(self.constants)
            self.constants.append(place())
        index = self._known[key]
        return lambda step: step.constants[index]

    def _tensor(self, tensor: torch.Tensor | None) -> Constant:
        """Register a tensor as a replicated float32 constant, and return a function that reads it."""
        return self._constant(tensor, lambda: None if tensor is None else self.devices.place(tensor.float()))

    def _place(self, host: Weights, data_axis: int, output_axis: int | None) -> Weights:
        """Copy weights to the mesh: the data sharded on `data_axis`, scales and bias on `output_axis`."""
        axes = (data_axis, output_axis, output_axis)
        return Weights(
            *(
                None if part is None else self.devices.place(part, axis)
                for part, axis in zip(host, axes, strict=True)
            )
        )

    def _matrix(self, matrix: Matrix, *, by_inputs: bool = False) -> Constant:
        """Move a weight to the mesh as a constant, and return a function that reads it in a pass.

        It is sharded by outputs, or `by_inputs` for a row-parallel layer. Its host copy is dropped.
        """
        if matrix.host:
            matrix.placed, matrix.host = self._place(matrix.host, *((2, None) if by_inputs else (1, 1))), None
        return self._constant(matrix, lambda: matrix.placed)

    def _branches(self, matrices: Sequence[Matrix], *, by_inputs: bool) -> Constant:
        """Stack experts' or adapters' matrices into one sharded array. Return its getter for tracing."""
        if hosts := [each.host for each in matrices if each.host]:
            data, *others = (
                None if parts[0] is None else torch.stack(parts, 1) for parts in zip(*hosts, strict=True)
            )
            assert data is not None
            placed = self._place(
                Weights(data.mT.contiguous(), *others), *((2, None) if by_inputs else (3, 2))
            )
            for each in matrices:
                each.host, each.placed = None, placed
        return self._matrix(matrices[0])

    def _norm(self, norm: Norm | None, size: int = 0) -> Callable[[Pass, Array], Array]:
        """Return a function that applies `norm`, if there is one, during a pass."""
        if norm is None:
            return lambda _, x: x
        scales, shifts = self._tensor(norm.scales), self._tensor(norm.shifts)
        return lambda step, x: rows.normalize(x, scales(step), norm.epsilon, shifts(step), size)

    def _store(self, out: torch.Tensor, function: Callable[[Pass], Array]) -> None:
        """Record an operation that sets `out` to the result of `function`."""
        self._operations.append(lambda step: step.__setitem__(out, function(step)))

    def buffer(self, width: int, *, logits: bool = False, precise: bool = False) -> torch.Tensor:
        """Return a placeholder tensor that names a buffer. The first with `logits` is the pass's result."""
        buffer = torch.empty((1, width), device="meta")
        if logits and not hasattr(self, "logits"):
            self.logits = buffer
        return buffer

    def embed(
        self,
        table: Matrix,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        """Record the embedding lookup, plus any learned positions."""
        matrix, places = self._matrix(table), self._tensor(positions)

        def look_up(step: Pass) -> Array:
            """Return the scaled embeddings of the batch's tokens."""
            (data, scales, _), at = matrix(step), step.inputs.tokens
            found: Array = data[0, at].astype(jnp.float32) * (
                scale if scales is None else scale * scales[0, at, None]
            )
            return found if positions is None else found + places(step)[step.inputs.positions]

        self._store(out, look_up)

    def linear(
        self,
        x: torch.Tensor,
        weight: Matrix,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        extra: torch.Tensor | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        """Record `out = activation(norm(x) @ weight.T + extra)`. With `add`, add to `out` instead."""
        matrix, normed = self._matrix(weight, by_inputs=whole_of(x) in self._sharded), self._norm(norm)
        if activation:
            self._sharded.add(whole_of(out))

        def product(step: Pass) -> Array:
            """Return the linear layer's new value of `out`."""
            parts = rows.multiply(normed(step, step[x]), matrix(step), self._dtype)
            if extra is not None:
                parts = [
                    part + more
                    for part, more in zip(parts, jnp.split(step[extra], len(parts), 1), strict=True)
                ]
            return rows.activate(parts, activation) + (step[out] if add else 0)

        self._store(out, product)

    def mixture(
        self,
        x: torch.Tensor,
        branches: Sequence[tuple[Matrix, Matrix]],
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        routing: Routing | None = None,
    ) -> None:
        """Record a layer that runs each row through its MoE experts or its LoRA adapter."""
        first, second = (self._branches([pair[at] for pair in branches], by_inputs=bool(at)) for at in (0, 1))
        biases, gains = (
            self._tensor(each) for each in ((routing.biases, routing.gains) if routing else (None, None))
        )
        normed, weighs_inputs = self._norm(norm), bool(routing and routing.weighs_inputs)

        def mixed(step: Pass) -> Array:
            """Run each row through its experts or its LoRA adapter, and return the weighted sum."""
            routes = step.inputs.adapters[:, None], jnp.ones((len(step.inputs.adapters), 1))
            if routing:
                routes = rows.route(routing, step[routing.scores], biases(step), gains(step))
            matrices = first(step), second(step)
            return rows.mix(
                normed(step, step[x]), matrices, routes, activation, self._dtype, weighs_inputs=weighs_inputs
            )

        self._store(out, mixed)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        """Record RoPE, the KV cache write and paged attention. A cache is allocated at its first use."""
        if (key := (whole_of(cache), heads.kv, heads.dim)) not in self._known:
            self._known[key] = len(self.caches)
            self.caches.append(attention.new_cache(len(cache), heads, self._dtype, self.devices))
        index, self.cache_groups = self._known[key], max(self.cache_groups, style.cache_group + 1)
        rotations, gains, sinks = map(self._tensor, (style.rotations, style.gains, style.sinks))
        for_queries, for_keys = map(self._norm, style.norms or (None, None))
        self._sharded.add(whole_of(out))

        def attended(step: Pass) -> Array:
            """Write the batch's keys and values to the cache, and return the attention output."""
            inputs, vectors = step.inputs, step[qkv].reshape(-1, heads.query + 2 * heads.kv, heads.dim)
            queries, keys, values = jnp.split(vectors, [heads.query, heads.query + heads.kv], axis=1)
            angles = rotations(step)[inputs.positions]
            queries = rows.rotate(for_queries(step, queries), angles)
            if style.gains is not None:
                queries *= gains(step)[inputs.positions, None, None]
            if not style.borrows:
                keys = rows.rotate(for_keys(step, keys), angles)
                step.caches[index] = attention.write(
                    step.caches[index], keys, values, inputs.slots[style.cache_group]
                )
            result = attention.attend(
                queries, step.caches[index], sinks(step), inputs, style, self._dtype, self.devices
            )
            return result.reshape(len(result), -1)

        self._store(out, attended)

    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None, factor: float = 1) -> None:
        """Record `out = (out + norm(x)) * factor`."""
        normed = self._norm(norm)
        self._store(out, lambda step: (step[out] + normed(step, step[x])) * factor)

    def normalize(self, x: torch.Tensor, norm: Norm, size: int) -> None:
        """Record an in-place norm over each run of `size` columns."""
        normed = self._norm(norm, size)
        self._store(x, lambda step: normed(step, step[x]))

    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation | None) -> None:
        """Record `x *= activation(gates)`."""
        self._store(x, lambda step: step[x] * rows.activate([step[gates]], activation))

    def look_up(self, table: torch.Tensor, out: torch.Tensor) -> None:
        """Record copying to each token's row of `out` the row of `table` for that token's LoRA adapter."""
        own = self._tensor(table)
        self._store(out, lambda step: own(step)[step.inputs.adapters + 1])

    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        """Record a gather of `columns` from `x` into `out`. A negative column gives zeros."""
        if torch.equal(columns, torch.arange(x.shape[1])):
            return self._store(out, lambda step: step[x])
        return self._store(out, lambda step: jnp.where(columns.numpy() < 0, 0, step[x][:, columns.numpy()]))

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """End the decoder layers. Later operations see only the rows of `buffers` that need logits."""
        self.kept, self._operations = [whole_of(each) for each in buffers], self.for_outputs

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Raise SetupError for an operation that JAX lacks. `aviary check` refuses such models sooner."""
        raise SetupError(
            "The JAX runner has no latent attention and no recurrent layers. Remove engine_config.runner."
        )

    linear_by_head = select = latent_attention = recur = rotate = call = _refuse
