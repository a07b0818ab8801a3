"""A forward pass as a list of torch functions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from aviary.kernels.batch import BLOCK_TOKENS, Batch
from aviary.kernels.blocks import Blocks
from aviary.kernels.interface import (
    Activation,
    Attention,
    Heads,
    Latents,
    Norm,
    Program,
    Recurrence,
    Routing,
    Weight,
)
from aviary.kernels.memory import lazy_zeros
from aviary.kernels.quantize import Quantized
from aviary.kernels.reference.mixing import Pages, attend, recur
from aviary.kernels.rows import (
    activate,
    multiply_heads,
    norm_to_device,
    normalize,
    on,
    recurrence_on,
    rotate,
    route,
)

_UNSEEN = 1 << 30  # An age that no window reaches.


class Dense(NamedTuple):
    stored: Weight | Quantized
    inputs: int
    bias: torch.Tensor | None
    gated: bool

    def weight(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """Return the given rows of the weight matrix, dequantized."""
        if isinstance(self.stored, torch.Tensor):
            return self.stored[rows]
        if isinstance(self.stored, Blocks):
            return self.stored.rows(rows).restore()
        parts = (part[rows] for part in self.stored if part is not None)
        return type(self.stored)(*parts).restore()[:, : self.inputs]

    def apply(
        self, rows: torch.Tensor, activation: Activation | None = None, extra: torch.Tensor | float = 0
    ) -> torch.Tensor:
        """Return `activation(rows @ weight.T + bias + extra)` in float32."""
        matrix = self.weight()
        rows = functional.linear(rows.to(matrix.dtype), matrix, self.bias).float() + extra
        return activate(rows, activation, gated=self.gated)


class ReferenceProgram(Program[Dense]):
    def __init__(self, max_rows: int, dtype: torch.dtype, device: str) -> None:
        self._max_rows, self._dtype, self._device = max_rows, dtype, device
        self._unselected: list[torch.Tensor] = []  # For each sequence, [row, token].
        self._operations: list[Callable[[Batch], None]] = []
        self._rows = 0
        self._adapters = torch.empty(0)
        self._progress = 0

    def _tensor(self, array: NDArray[np.int32]) -> torch.Tensor:
        """Copy one of a batch's arrays to the device."""
        return torch.from_numpy(array).to(self._device)

    def buffer(self, width: int, *, logits: bool = False, precise: bool = False) -> torch.Tensor:
        """Allocate a float32 activation buffer with a row for each token of the largest batch."""
        shape = (self._max_rows, width)
        return (
            lazy_zeros(shape, torch.float32)
            if self._device == "cpu"
            else torch.zeros(shape, device=self._device)
        )

    def embed(
        self,
        table: Dense,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        """Record the embedding lookup in the vocabulary shard `tokens`, plus any learned positions."""
        places = None if positions is None else positions.to(self._device)

        def operation(batch: Batch) -> None:
            """Look up the embeddings of the batch's tokens."""
            indexes = self._tensor(batch.tokens) - tokens.start
            held = indexes.clamp(0, len(tokens) - 1)
            out[: self._rows] = table.weight(held).float() * scale * (held == indexes)[:, None]
            if places is not None:
                out[: self._rows] += places[self._tensor(batch.positions)]

        self._operations.append(operation)

    def linear(
        self,
        x: torch.Tensor,
        weight: Dense,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        extra: torch.Tensor | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        """Record `out = activation(norm(x) @ weight.T + extra)`. With `add`, add to `out` instead."""
        norm = norm_to_device(self._device, norm)

        def operation(_: Batch) -> None:
            """Run the linear layer, with its norm and activation, on the batch's rows."""
            live = slice(self._rows)
            rows = weight.apply(normalize(x[live], norm), activation, 0 if extra is None else extra[live])
            out[live] = out[live] + rows if add else rows

        self._operations.append(operation)

    def mixture(
        self,
        x: torch.Tensor,
        branches: Sequence[tuple[Dense, Dense]],
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        routing: Routing | None = None,
    ) -> None:
        """Record a layer that runs each row through its MoE experts or its LoRA adapter."""
        norm = norm_to_device(self._device, norm)
        if routing:
            routing = routing._replace(
                biases=on(self._device, routing.biases), gains=on(self._device, routing.gains)
            )

        def operation(_: Batch) -> None:
            """Run each row through its experts or its LoRA adapter, and write the weighted sum to `out`."""
            choices, weights = self._adapters[:, None], torch.ones_like(self._adapters[:, None])
            if routing:
                choices, weights = route(routing, self._rows)
                choices -= routing.first
            inputs, early = normalize(x[: self._rows], norm), routing and routing.weighs_inputs
            out[: self._rows] = 0
            for branch in set(choices.flatten().tolist()).intersection(range(len(branches))):
                (first, second), (rows, ranks) = branches[branch], torch.where(choices == branch)
                gains = weights[rows, ranks, None]
                results = second.apply(first.apply(inputs[rows] * (gains if early else 1), activation))
                out[rows] += results if early else results * gains

        self._operations.append(operation)

    def _store(self, out: torch.Tensor, function: Callable[[slice, Batch], torch.Tensor]) -> None:
        """Record an operation that sets the rows in use of `out` to `function(their slice, batch)`."""

        def operation(batch: Batch) -> None:
            """Write `function`'s result to the rows of `out` that this batch uses."""
            out[: self._rows] = function(slice(self._rows), batch)

        self._operations.append(operation)

    def linear_by_head(self, x: torch.Tensor, weights: Dense, out: torch.Tensor) -> None:
        """Record the product of each head of `x` with its own matrix."""
        self._store(out, lambda live, _: multiply_heads(x[live], weights.weight()))

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        """Record RoPE, the KV cache write and paged attention for one layer."""
        rotations, gains = style.rotations.to(self._device), on(self._device, style.gains)
        for_queries, for_keys = (norm_to_device(self._device, norm) for norm in style.norms or (None, None))
        style = style._replace(sinks=on(self._device, style.sinks))
        cache = (cache if heads.int8_cache else cache.view(self._dtype)).unflatten(
            1, (BLOCK_TOKENS, 2, heads.kv, -1)
        )

        def operation(batch: Batch) -> None:
            """Cache the batch's keys and values, and attend one sequence at a time."""
            positions, pages = self._tensor(batch.positions), Pages(cache, batch, style.cache_group)
            vectors, angles = (
                qkv[: self._rows].unflatten(1, (-1, heads.dim)),
                rotations[positions if batch.turns is None else self._tensor(batch.turns)],
            )
            queries, keys, values = vectors.split([heads.query, heads.kv, heads.kv], dim=1)
            queries = rotate(normalize(queries, for_queries), angles)
            if gains is not None:
                queries *= gains[positions, None, None]
            if not style.borrows:
                pages.write(torch.stack([rotate(normalize(keys, for_keys), angles), values], dim=1))
            least = torch.zeros_like(positions)
            if style.sees_ahead and batch.sights is not None:
                least = positions + 1 - self._tensor(batch.sights)
            for rows, entries, ages in pages.sequences(style.window):
                ages = ages.masked_fill(ages < least[rows, None], _UNSEEN)
                out[rows] = attend(queries[rows], positions[rows], entries, ages, style)

        self._operations.append(operation)

    def _write_latents(self, cache: torch.Tensor, entries: torch.Tensor, batch: Batch, group: int) -> Pages:
        """Write the batch's MLA latents or indexer keys to the paged cache. Return the batch's view of it."""
        pages = Pages(cache.view(self._dtype).unflatten(1, (BLOCK_TOKENS, -1)), batch, group)
        pages.write(entries[: self._rows])
        return pages

    def select(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        count: int,
        cache_group: int,
    ) -> None:
        """Record sparse attention's indexer: cache `keys`, and choose each row's `count` best tokens."""

        def operation(batch: Batch) -> None:
            """Cache the indexer's keys, and mask all but each row's top `count` tokens from attention."""
            self._unselected = []
            for rows, entries, ages in self._write_latents(cache, keys, batch, cache_group).sequences():
                scores = (queries[rows].unflatten(1, (weights.shape[1], -1)) @ entries.T).relu()
                totals = (weights[rows, None] @ scores)[:, 0].masked_fill(ages < 0, -torch.inf)
                best = totals.topk(min(count, len(entries))).indices
                self._unselected.append(torch.ones_like(ages, dtype=torch.bool).scatter_(1, best, 0))

        self._operations.append(operation)

    def latent_attention(
        self,
        queries: torch.Tensor,
        rotated: torch.Tensor,
        entries: torch.Tensor,
        cache: torch.Tensor,
        style: Latents,
        out: torch.Tensor,
    ) -> None:
        """Record multi-head latent attention: cache `entries`, and attend to the cache."""

        def operation(batch: Batch) -> None:
            """Cache the batch's latents, and attend one sequence at a time."""
            pages, rank = (
                self._write_latents(cache, entries, batch, style.cache_group),
                out.shape[1] // style.heads,
            )
            for index, (rows, seen, ages) in enumerate(pages.sequences()):
                whole = torch.cat(
                    [part[rows].unflatten(1, (style.heads, -1)) for part in (queries, rotated)], 2
                )
                hidden = (ages < 0) | (style.sparse and self._unselected[index])
                scores = (whole @ seen.T * style.scale).masked_fill(hidden[:, None], -torch.inf)
                out[rows] = (scores.softmax(2) @ seen[:, :rank]).flatten(1)

        self._operations.append(operation)

    def recur(
        self, x: torch.Tensor, rates: torch.Tensor, states: torch.Tensor, how: Recurrence, out: torch.Tensor
    ) -> None:
        """Record a recurrent layer, which advances each sequence from its slot in `states`."""
        how, states = recurrence_on(self._device, how), states.view(torch.float32)

        def operation(batch: Batch) -> None:
            """Run the recurrent layer over one batch."""
            assert batch.states is not None
            sources, targets = batch.states.tolist()
            for rows in map(slice, batch.starts, batch.starts[1:]):
                out[rows] = recur(x[rows], rates[rows], states, how, sources[rows.start], targets[rows])

        self._operations.append(operation)

    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None, factor: float = 1) -> None:
        """Record `out = (out + norm(x)) * factor`."""
        norm = norm_to_device(self._device, norm)
        self._store(out, lambda live, _: (out[live] + normalize(x[live], norm)) * factor)

    def normalize(self, x: torch.Tensor, norm: Norm, size: int) -> None:
        """Record an in-place norm over each run of `size` columns."""
        own = norm_to_device(self._device, norm)
        self._store(x, lambda live, _: normalize(x[live], own, size))

    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation | None) -> None:
        """Record `x *= activation(gates)`."""
        self._store(x, lambda live, _: x[live] * activate(gates[live], activation))

    def look_up(self, table: torch.Tensor, out: torch.Tensor) -> None:
        """Record copying to each token's row of `out` the row of `table` for that token's LoRA adapter."""
        table = table.to(self._device)
        self._store(out, lambda *_: table[self._adapters + 1])

    def rotate(self, x: torch.Tensor, rotations: torch.Tensor, dim: int) -> None:
        """Record in-place RoPE on heads of `dim` columns."""
        heads, table = x.unflatten(1, (-1, dim)), rotations.to(self._device)
        self._store(heads, lambda live, batch: rotate(heads[live], table[self._tensor(batch.positions)]))

    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        """Record a gather of `columns` from `x` into `out`. A negative column gives zeros."""
        columns = columns.to(self._device)

        def operation(_: Batch) -> None:
            """Copy `columns` of `x` to `out` for the batch's rows, with zeros for a negative column."""
            out[: self._rows] = x[: self._rows, columns] * (columns >= 0)

        self._operations.append(operation)

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """Record moving the rows that need logits to the top. Later operations see only those."""

        def operation(batch: Batch) -> None:
            """Move the rows that need logits to the top of each buffer, and drop the others."""
            self._rows = len(batch.output_rows)
            self._adapters = self._tensor(batch.adapters[batch.output_rows])
            for buffer in buffers:
                buffer[: self._rows] = buffer[self._tensor(batch.output_rows)]

        self._operations.append(operation)

    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        """Record a callback that takes the row count, such as an all-reduce."""
        self._operations.append(lambda _: function(self._rows))

    def run(self, batch: Batch) -> None:
        self._rows, self._adapters = len(batch.tokens), self._tensor(batch.adapters)
        for operation in self._operations:
            operation(batch)
            self._progress += 1

    def progress(self) -> int:
        """Count the operations run so far."""
        return self._progress
