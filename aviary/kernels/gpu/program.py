"""The forward pass on a GPU. Rows are padded to a captured graph's size, and the host never syncs."""

from collections.abc import Callable, Sequence

import torch

from aviary.kernels.batch import Batch
from aviary.kernels.gpu import rowwise
from aviary.kernels.gpu.attention import attend, shape_work
from aviary.kernels.gpu.graphs import Segment
from aviary.kernels.gpu.latent import attend_latents, select, shape_latent_work
from aviary.kernels.gpu.matrix import Matrix
from aviary.kernels.gpu.mixture import mix, route
from aviary.kernels.gpu.products import Branches, multiply
from aviary.kernels.gpu.recurrent import recur
from aviary.kernels.gpu.staging import Shape, Staging
from aviary.kernels.interface import (
    Activation,
    Attention,
    BatchLimits,
    Heads,
    Latents,
    Norm,
    Program,
    Recurrence,
    Routing,
)
from aviary.kernels.rows import activate, multiply_heads, norm_to_device, normalize, on, recurrence_on, rotate


class TritonProgram(Program[Matrix]):
    _batch: Staging  # Made by `compile`.

    def __init__(self, capacity: BatchLimits, dtype: torch.dtype, device: str, processors: int) -> None:
        """Begin an empty recording for batches up to `capacity`. `processors` is the SM count."""
        self._capacity, self._dtype, self._device, self._processors = capacity, dtype, device, processors
        self._for_all, self._for_outputs = Segment(capacity.rows), Segment(capacity.outputs)
        self._segment = self._for_all
        self._shapes: set[Shape] = set()
        self._cache_groups, self._has_states = 1, False
        self._chosen: torch.Tensor | None = None  # The tokens that the last `select` chose for each row.
        self._tables: dict[torch.Tensor, torch.Tensor] = {}
        self._replayable = True
        self._runs = 0

    def _table(self, table: torch.Tensor) -> torch.Tensor:
        """Return the GPU copy of a per-position table, such as RoPE's. Layers share one copy."""
        if table not in self._tables:
            self._tables[table] = table.to(self._device)
        return self._tables[table]

    def buffer(self, width: int, *, logits: bool = False, precise: bool = False) -> torch.Tensor:
        """Allocate an activation buffer on the GPU, in float32 if `logits` or `precise`."""
        rows = self._capacity.outputs if logits else self._capacity.rows
        return torch.zeros(
            (rows, width), dtype=torch.float32 if logits or precise else self._dtype, device=self._device
        )

    def embed(
        self,
        table: Matrix,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        """Record the embedding lookup in the vocabulary shard `tokens`, plus any learned positions."""
        places = None if positions is None else positions.to(self._device, torch.float32)

        def operation(rows: int) -> None:
            """Look up the embeddings of the batch's first `rows` tokens."""
            batch = (self._batch["tokens"], self._batch["positions"])
            rowwise.embed(table, tokens, scale, places, batch, out[:rows])

        self._segment.operations.append(operation)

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
        norm = norm_to_device(self._device, norm)

        def operation(rows: int) -> None:
            """Run the linear layer, with its norm and activation, on the first `rows` rows."""
            inputs = rowwise.normalize(x[:rows], norm)
            multiply(
                inputs, weight, out[:rows], self._processors, extra=extra, activation=activation, add=add
            )

        self._segment.operations.append(operation)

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
        norm = norm_to_device(self._device, norm)
        if routing:
            routing = routing._replace(
                biases=on(self._device, routing.biases), gains=on(self._device, routing.gains)
            )
        first, second = map(Branches.of, zip(*branches, strict=True))
        count, adapters = (
            ("row_count", "adapters")
            if self._segment is self._for_all
            else ("output_count", "output_adapters")
        )

        def operation(rows: int, _keeps_alive: object = branches) -> None:
            """Run the first `rows` rows through their experts or LoRA adapters, into `out`."""
            routes = (
                route(routing, rows, self._batch[count])
                if routing
                else (self._batch[adapters][:rows, None], None)
            )
            mix(
                rowwise.normalize(x[:rows], norm),
                (first, second),
                routes,
                activation,
                out[:rows],
                self._processors,
                weighs_inputs=bool(routing and routing.weighs_inputs),
            )

        self._segment.operations.append(operation)

    def linear_by_head(self, x: torch.Tensor, weights: Matrix, out: torch.Tensor) -> None:
        """Record the product of each head of `x` with its own matrix."""
        self._segment.operations.append(lambda rows: out[:rows].copy_(multiply_heads(x[:rows], weights.data)))

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        """Record RoPE, the KV cache write and paged attention for one layer."""
        self._shapes.add(shape := shape_work(heads, self._dtype.itemsize, self._processors))
        self._cache_groups = max(self._cache_groups, style.cache_group + 1)
        norms = style.norms and tuple(norm_to_device(self._device, norm) for norm in style.norms)
        style = style._replace(
            rotations=self._table(style.rotations),
            norms=norms,  # type: ignore[arg-type]
            sinks=on(self._device, style.sinks),
            gains=None if style.gains is None else self._table(style.gains),
        )
        cache = cache if heads.int8_cache else cache.view(self._dtype)
        self._segment.operations.append(
            lambda rows: attend(qkv[:rows], cache, heads, style, self._batch, shape, out)
        )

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
        if self._chosen is None:
            self._chosen = torch.zeros((self._capacity.rows, count), dtype=torch.int32, device=self._device)
        cache, where = cache.view(self._dtype), (cache_group, self._capacity.positions, self._chosen)
        self._segment.operations.append(
            lambda rows: select(queries, keys[:rows], weights, cache, self._batch, *where)
        )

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
        self._shapes.add(shape := shape_latent_work(style, self._processors))
        self._cache_groups = max(self._cache_groups, style.cache_group + 1)
        cache, chosen = cache.view(self._dtype), self._chosen if style.sparse else None
        self._segment.operations.append(
            lambda rows: attend_latents(
                queries, rotated, entries[:rows], cache, style, self._batch, shape, chosen, out
            )
        )

    def recur(
        self, x: torch.Tensor, rates: torch.Tensor, states: torch.Tensor, how: Recurrence, out: torch.Tensor
    ) -> None:
        """Record a recurrent layer, which advances each sequence from its slot in `states`."""
        self._has_states, how, states = True, recurrence_on(self._device, how), states.view(torch.float32)
        self._segment.operations.append(lambda rows: recur(x[:rows], rates, states, how, self._batch, out))

    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None, factor: float = 1) -> None:
        """Record `out = (out + norm(x)) * factor`."""
        norm = norm_to_device(self._device, norm)
        self._segment.operations.append(lambda rows: rowwise.normalize(x[:rows], norm, out[:rows]))
        if factor != 1:
            self._segment.operations.append(lambda rows: out[:rows].mul_(factor))

    def normalize(self, x: torch.Tensor, norm: Norm, size: int) -> None:
        """Record an in-place norm over each run of `size` columns."""
        own = norm_to_device(self._device, norm)
        self._segment.operations.append(lambda rows: x[:rows].copy_(normalize(x[:rows], own, size)))

    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation | None) -> None:
        """Record `x *= activation(gates)`."""
        self._segment.operations.append(lambda rows: x[:rows].mul_(activate(gates[:rows], activation)))

    def look_up(self, table: torch.Tensor, out: torch.Tensor) -> None:
        """Record copying to each token's row of `out` the row of `table` for that token's LoRA adapter."""
        table = table.to(self._device)
        adapters = "adapters" if self._segment is self._for_all else "output_adapters"
        self._segment.operations.append(
            lambda rows: out[:rows].copy_(table.index_select(0, self._batch[adapters][:rows] + 1))
        )

    def rotate(self, x: torch.Tensor, rotations: torch.Tensor, dim: int) -> None:
        """Record in-place RoPE on heads of `dim` columns."""
        heads, table = x.unflatten(1, (-1, dim)), self._table(rotations)

        def operation(rows: int) -> None:
            """Apply RoPE to the first `rows` rows."""
            heads[:rows] = rotate(heads[:rows], table.index_select(0, self._batch["positions"][:rows]))

        self._segment.operations.append(operation)

    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        """Record a gather of `columns` from `x` into `out`. A negative column gives zeros."""
        kept, columns = (columns >= 0).to(self._device), columns.clamp(min=0).to(self._device)
        self._segment.operations.append(
            lambda rows: torch.mul(x[:rows].index_select(1, columns), kept, out=out[:rows])
        )

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """Record moving the rows that need logits to the top. Later operations see only those."""

        def operation(rows: int) -> None:
            """Move the rows that need logits to the top of each buffer."""
            for buffer in buffers:
                buffer[:rows] = buffer.index_select(0, self._batch["output_rows"][:rows])

        self._segment = self._for_outputs
        self._segment.operations.append(operation)

    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        """Record a callback that takes the row count. One that is not `replayable` turns CUDA graphs off."""
        self._replayable &= replayable
        self._segment.operations.append(function)

    def compile(self) -> None:
        """Allocate the batch's input tensors, and capture the CUDA graphs or else warm up the kernels."""
        self._batch = Staging(
            self._capacity,
            sorted(self._shapes),
            self._cache_groups,
            self._device,
            selects=self._chosen is not None,
            states=self._has_states,
        )
        if self._device != "cpu" and self._replayable:
            Segment.capture([self._for_all, self._for_outputs])
        elif self._device != "cpu":
            self._for_all.warm_up()
            self._for_outputs.warm_up()

    def run(self, batch: Batch) -> None:
        """Upload the batch's inputs, and launch the forward pass without waiting for it."""
        self._batch.load(batch)
        self._for_all.run(len(batch.tokens))
        self._for_outputs.run(len(batch.output_rows))
        self._runs += 1

    def progress(self) -> int:
        """Count the forward passes launched so far."""
        return self._runs
