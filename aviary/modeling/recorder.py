"""What the parts of the decoder share while they record a rank's forward pass."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from aviary.kernels.interface import Activation, Norm, Program
from aviary.modeling.group import RankGroup
from aviary.modeling.reader import Projection
from aviary.modeling.rope import rotation_table
from aviary.modeling.shapes import ModelSpec


class LayerCache(NamedTuple):
    """KV blocks, or for a recurrent layer its states."""

    rows: torch.Tensor  # Layers of other cache groups keep their blocks in this tensor too.
    group: int


class Recorder:
    """Records a forward pass into a program, with scratch buffers and tables that all layers share."""

    def __init__(
        self,
        program: Program[Any],
        spec: ModelSpec,
        group: RankGroup,
        positions: int,
        hidden: torch.Tensor | None = None,
    ) -> None:
        """Prepare to build a forward pass by appending operations to `program`, which runs them later.

        The hidden state's buffer is allocated unless `hidden` is given. `positions` is the RoPE tables'
        length.
        """
        self.program, self.spec, self.group = program, spec, group
        self.hidden = program.buffer(spec.hidden_size) if hidden is None else hidden
        self.keeps_all_rows = False  # Whether rows that need no logits still go through the whole last layer.
        self.is_shared = group.place.width > 1
        # Given a layer's window, whether an image's tokens attend to each other both ways.
        self.sees_ahead: Callable[[int], bool] = lambda _: False
        self._positions = positions
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._tables: dict[str, torch.Tensor] = {}

    def buffer(self, use: str, width: int, *, precise: bool = False) -> torch.Tensor:
        """Return the activation buffer named `use`, of `width` columns, which all layers reuse.

        It is allocated on first use, in float32 if `precise`.
        """
        if (use, width) not in self._buffers:
            self._buffers[use, width] = self.program.buffer(width, precise=precise)
        return self._buffers[use, width]

    def rotations(self, rope: Mapping[str, Any], dim: int) -> torch.Tensor:
        """Return the RoPE table for these settings, computed once."""
        if (key := repr((rope, dim))) not in self._tables:
            self._tables[key] = rotation_table(rope, dim, self._positions)
        return self._tables[key]

    def use_rotations(self, rope: Mapping[str, Any], dim: int, table: torch.Tensor) -> None:
        """Make layers with these RoPE settings and head size use `table` as their cos/sin table."""
        self._tables[repr((rope, dim))] = table

    def temperatures(self, growth: float, period: int, offset: int) -> torch.Tensor:
        """Return Llama 4's query scale by position: 1 + growth * log1p((position + offset) // period)."""
        if (key := repr((growth, period, offset))) not in self._tables:
            self._tables[key] = 1 + growth * ((torch.arange(self._positions) + offset) // period).log1p()
        return self._tables[key]

    def projected(
        self,
        use: str,
        x: torch.Tensor,
        projection: Projection,
        norm: Norm | None = None,
        *,
        precise: bool = False,
    ) -> torch.Tensor:
        """Add a linear layer on `x`, after any `norm`, to the forward pass, and return its output buffer.

        `use` names that scratch buffer, which is float32 if `precise`.
        """
        self.project(x, projection, out := self.buffer(use, projection.outputs, precise=precise), norm=norm)
        return out

    def picked(self, use: str, x: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Add a gather of `columns` of `x` to the forward pass. Return its scratch buffer, named `use`."""
        self.program.reorder(x, columns, out := self.buffer(use, len(columns)))
        return out

    def by_adapter(self, table: torch.Tensor) -> torch.Tensor:
        """Add a gather of each token's LoRA adapter's row of `table` to the forward pass. Return the buffer.

        Row 0 is for tokens with no adapter.
        """
        self.program.look_up(table, out := self.buffer("by adapter", table.shape[1]))
        return out

    def project(
        self,
        x: torch.Tensor,
        projection: Projection,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        """Add `out = activation(projection(norm(x)))` to the forward pass, with any LoRA or DoRA update.

        With `add`, the result is added to `out`.
        """
        program, extra = self.program, None
        if projection.adapters:
            extra = self.buffer("adapted", projection.outputs)
            program.mixture(x, projection.adapters, extra, norm=norm)
        if (order := projection.order) is not None:
            x = self.picked("reordered", x, order)
            if norm:
                norm = Norm(
                    norm.scales[order], norm.epsilon, None if norm.shifts is None else norm.shifts[order]
                )
        if projection.magnitudes is None:
            return program.linear(
                x, projection.weight, out, norm=norm, extra=extra, activation=activation, add=add
            )
        sums, (gains, shifts), width = (
            self.buffer("sums", projection.outputs),
            projection.magnitudes,
            out.shape[1],
        )
        program.linear(x, projection.weight, sums, norm=norm, extra=extra)
        program.gate(sums, self.by_adapter(gains), None)
        program.add(self.by_adapter(shifts), sums)
        if add:
            return program.add(sums, out)
        if activation and projection.outputs == width:
            program.look_up(torch.ones_like(gains), out)
        else:
            program.reorder(sums, torch.arange(projection.outputs - width, projection.outputs), out)
        return (
            program.gate(out, self.picked("gates", sums, torch.arange(width)), activation)
            if activation
            else None
        )

    def add_projection(
        self, x: torch.Tensor, projection: Projection, norm: Norm | None, factor: float = 1
    ) -> None:
        """Record a row-parallel projection of `x`, and add its sum over ranks to the hidden state.

        `norm` applies to that sum before it is added, and `factor` scales the new hidden state.
        """
        if not (self.is_shared or norm or factor != 1):
            return self.project(x, projection, self.hidden, add=True)
        self.total(result := self.projected("result", x, projection))
        return self.program.add(result, self.hidden, norm=norm, factor=factor)

    def total(self, buffer: torch.Tensor) -> None:
        """Record an all-reduce of `buffer` over the tensor-parallel ranks, if there are several."""
        if self.is_shared:
            self.exchange(self.group.total, buffer)

    def exchange(self, function: Callable[[torch.Tensor], None], buffer: torch.Tensor) -> None:
        """Add a call of the collective `function`, on the batch's rows of `buffer`, to the forward pass."""

        def on_live_rows(rows: int) -> None:
            """Call the collective on the rows that this batch fills, if there are any."""
            if rows:
                function(buffer[:rows])

        self.program.call(on_live_rows)
