"""A forward pass on a GPU. Rows are padded to a size that has a graph, and the host waits for nothing."""

from collections.abc import Callable, Sequence

import torch

from aviary.kernels.batch import Batch
from aviary.kernels.gpu import rowwise
from aviary.kernels.gpu.attention import attend, shape_work
from aviary.kernels.gpu.graphs import Segment
from aviary.kernels.gpu.matrix import Matrix
from aviary.kernels.gpu.mixture import mix, route
from aviary.kernels.gpu.products import Branches, multiply
from aviary.kernels.gpu.staging import Shape, Staging
from aviary.kernels.interface import Activation, Attention, BatchLimits, Heads, Norm, Program, Routing


class TritonProgram(Program[Matrix]):
    _batch: Staging  # Made by `compile`.

    def __init__(self, capacity: BatchLimits, dtype: torch.dtype, device: str, processors: int) -> None:
        self._capacity, self._dtype, self._device, self._processors = capacity, dtype, device, processors
        self._for_all, self._for_outputs = Segment(capacity.rows), Segment(capacity.outputs)
        self._segment = self._for_all
        self._shape, self._cache_groups = Shape(), 1
        self._rotations: dict[torch.Tensor, torch.Tensor] = {}
        self._replayable = True
        self._runs = 0

    def buffer(self, width: int, *, logits: bool = False) -> torch.Tensor:
        rows, dtype = (
            (self._capacity.outputs, torch.float32) if logits else (self._capacity.rows, self._dtype)
        )
        return torch.zeros((rows, width), dtype=dtype, device=self._device)

    def embed(
        self,
        table: Matrix,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        places = None if positions is None else positions.to(self._device, torch.float32)

        def operation(rows: int) -> None:
            batch = (self._batch["tokens"], self._batch["positions"])
            rowwise.embed((table.data, table.scales), tokens, scale, places, batch, out[:rows])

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
        norm = rowwise.norm_on(self._device, norm)

        def operation(rows: int) -> None:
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
        norm = rowwise.norm_on(self._device, norm)
        first, second = map(Branches.of, zip(*branches, strict=True))
        count, adapters = (
            ("row_count", "adapters")
            if self._segment is self._for_all
            else ("output_count", "output_adapters")
        )

        def operation(rows: int, _keeps_alive: object = branches) -> None:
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
            )

        self._segment.operations.append(operation)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        self._shape = shape_work(heads, self._dtype.itemsize, self._processors)
        self._cache_groups = max(self._cache_groups, style.cache_group + 1)
        if style.rotations not in self._rotations:
            self._rotations[style.rotations] = style.rotations.to(self._device)
        norms = style.norms and tuple(rowwise.norm_on(self._device, norm) for norm in style.norms)
        style = style._replace(rotations=self._rotations[style.rotations], norms=norms)  # type: ignore[arg-type]
        self._segment.operations.append(
            lambda rows: attend(qkv[:rows], cache, heads, style, self._batch, out)
        )

    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None) -> None:
        norm = rowwise.norm_on(self._device, norm)
        self._segment.operations.append(lambda rows: rowwise.normalize(x[:rows], norm, out[:rows]))

    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        kept, columns = (columns >= 0).to(self._device), columns.clamp(min=0).to(self._device)
        self._segment.operations.append(
            lambda rows: torch.mul(x[:rows].index_select(1, columns), kept, out=out[:rows])
        )

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        def operation(rows: int) -> None:
            for buffer in buffers:
                buffer[:rows] = buffer.index_select(0, self._batch["output_rows"][:rows])

        self._segment = self._for_outputs
        self._segment.operations.append(operation)

    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        self._replayable &= replayable
        self._segment.operations.append(function)

    def compile(self) -> None:
        self._batch = Staging(self._capacity, self._shape, self._cache_groups, self._device)
        if self._device != "cpu" and self._replayable:
            Segment.capture([self._for_all, self._for_outputs])
        elif self._device != "cpu":
            self._for_all.warm_up()
            self._for_outputs.warm_up()

    def run(self, batch: Batch) -> None:
        self._batch.load(batch)
        self._for_all.run(len(batch.tokens))
        self._for_outputs.run(len(batch.output_rows))
        self._runs += 1

    def progress(self) -> int:
        return self._runs
