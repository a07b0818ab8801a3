"""Loads one rank's share of a checkpoint into the kernels' layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from aviary.errors import SetupError
from aviary.kernels.interface import Kernels, Norm
from aviary.kernels.quantize import Grouped
from aviary.modeling.lora.adapter import Adapter
from aviary.modeling.sharding import Shard
from aviary.modeling.spec import LayerSpec, ModelSpec
from aviary.modeling.tensors import OutputRows, TensorStore
from aviary.weights.snapshot import Progress


class Projection(NamedTuple):
    weight: Any
    outputs: int  # Before gating.
    order: torch.Tensor | None  # The order in which it needs its inputs, if not their own.
    adapters: list[tuple[Any, Any]]  # Two matrices for each adapter, unless none touches it.


class Mlp(NamedTuple):
    up: Projection
    down: Projection


class Mixture(NamedTuple):
    router: Any
    experts: list[tuple[Any, Any]]


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Projection
    head_norms: tuple[Norm, Norm] | None
    attention_out: Projection
    mlp_norm: Norm
    mlp: Mlp | Mixture
    result_norms: tuple[Norm, Norm] | None


def _rows(span: range, width: int = 1) -> torch.Tensor:
    return torch.arange(span.start * width, span.stop * width)


def _side_by_side(
    names: Sequence[str], sizes: Sequence[int], rows: Sequence[torch.Tensor]
) -> list[OutputRows]:
    """Describe projections of one input, which a checkpoint keeps apart or in one matrix."""
    if len(names) == len(sizes):
        return list(map(OutputRows, names, sizes, rows))
    return [
        OutputRows(names[0], sum(sizes), torch.cat([own + sum(sizes[:at]) for at, own in enumerate(rows)]))
    ]


class Parameters:
    def __init__(
        self,
        tensors: TensorStore,
        adapters: Sequence[Adapter],
        spec: ModelSpec,
        shard: Shard,
        kernels: Kernels[Any],
        bits: int,
        progress: Progress,
    ) -> None:
        self._tensors, self._adapters, self._spec, self._shard = tensors, adapters, spec, shard
        self._kernels, self._bits, family = kernels, bits, spec.family
        roots = (root for root in family.roots if f"{root}{family.embedding}.weight" in tensors)
        root = next(roots, family.roots[0])
        self.positions = None
        if shard.vocab:
            self.embedding = self.head = self._table(root + family.embedding)
            self.final_norm = self._norm(root + family.final_norm, spec.hidden_size)
            head = next((head for head in family.heads if f"{head}.weight" in tensors), None)
            if not spec.tied_head or (head and self._differ(head, root + family.embedding)):
                self.head = self._table(head or family.heads[0])
            if family.positions:
                shape = (spec.max_positions, spec.hidden_size)
                positions = tensors.read(f"{root}{family.positions}.weight", shape)
                self.positions = positions.clone() if shard.vocab.start == 0 else None
        self.layers: list[Layer] = []
        for index in shard.layers:
            self.layers.append(self._layer(root + family.layer.format(index), spec.layers[index]))
            progress(len(self.layers), len(shard.layers))
        layers = [root + family.layer.format(index) for index in range(len(spec.layers))]
        own, every = tuple(layers[shard.layers.start : shard.layers.stop]), tuple(layers)
        # Of this stage's share: its layers, and in the first stage all that is in no layer.
        self.unread = [
            name
            for name in tensors.shapes.keys() - tensors.used
            if name.startswith(own) or (shard.vocab and not name.startswith(every))
        ]

    def _differ(self, *names: str) -> bool:
        """A config may say that the head is tied, though training has made it its own."""
        shape = (self._spec.vocab_size, self._spec.hidden_size)
        first, second = (self._tensors.read(f"{name}.weight", shape)[::61].float() for name in names)
        return not torch.equal(first, second)

    def _table(self, name: str) -> Any:
        shape = (self._spec.vocab_size, self._spec.hidden_size)
        table = self._tensors.read(f"{name}.weight", shape, self._shard.vocab)
        # Four bits in these two cost more accuracy than in all the layers.
        return self._kernels.pack(table, bits=max(self._bits, 8))

    def _layer(self, prefix: str, layer: LayerSpec) -> Layer:
        spec, family, heads = self._spec, self._spec.family, self._shard.heads

        def pair(names: tuple[str, str] | None, size: int) -> tuple[Norm, Norm] | None:
            return names and (self._norm(prefix + names[0], size), self._norm(prefix + names[1], size))

        attended = range(heads.start * spec.head_dim, heads.stop * spec.head_dim)
        return Layer(
            attention_norm=self._norm(prefix + family.attention_norm, spec.hidden_size),
            qkv=self._by_outputs(self._qkv_parts([prefix + name for name in family.qkv])),
            head_norms=pair(family.head_norms, spec.head_dim),
            attention_out=self._by_inputs(
                prefix + family.attention_out, spec.heads * spec.head_dim, attended
            ),
            mlp_norm=self._norm(prefix + family.mlp_norm, spec.hidden_size),
            mlp=self._mixture(prefix, layer)
            if layer.experts
            else self._mlp(prefix, family.up, family.down, layer),
            result_norms=pair(family.result_norms, spec.hidden_size),
        )

    def _qkv_parts(self, names: Sequence[str]) -> list[OutputRows]:
        spec, shard, dim = self._spec, self._shard, self._spec.head_dim
        if spec.family.qkv_order == "by_head":
            rows = _rows(shard.heads, 3 * dim).view(-1, 3, dim).transpose(0, 1).flatten()
            return [OutputRows(names[0], 3 * spec.heads * dim, rows)]
        sizes = [count * dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
        return _side_by_side(
            names, sizes, [_rows(s, dim) for s in (shard.heads, shard.kv_heads, shard.kv_heads)]
        )

    def _mlp(self, prefix: str, up: Sequence[str], down: str, layer: LayerSpec) -> Mlp:
        size, gated = layer.mlp_size, self._spec.family.gated
        held, count = self._shard.mlp(size), 1 + gated
        parts = _side_by_side([prefix + name for name in up], [size] * count, [_rows(held)] * count)
        return Mlp(self._by_outputs(parts, gated=gated), self._by_inputs(prefix + down, size, held))

    def _mixture(self, prefix: str, layer: LayerSpec) -> Mixture:
        names, experts = self._spec.family.experts, []
        assert names
        for number in range(layer.experts):
            up, down = self._mlp(
                prefix, [n.format(number) for n in names.gate_up], names.down.format(number), layer
            )
            if up.order is not None or down.order is not None:
                raise SetupError(
                    f"{self._tensors.folder}: experts quantized with desc_act cannot be run. "
                    "Use a checkpoint made without it."
                )
            experts.append((up.weight, down.weight))
        hidden = self._spec.hidden_size
        part = OutputRows(prefix + names.router, layer.experts, torch.arange(layer.experts))
        router, order = self._matrix([part], hidden, range(hidden))
        if isinstance(router, Grouped):
            router = router.restore()[:, slice(None) if order is None else order.argsort()]
        return Mixture(self._kernels.pack(router), experts)  # Small, and a wrong turn is costly.

    def _norm(self, name: str, size: int) -> Norm:
        read, spec = self._tensors.read, self._spec
        shifts = read(f"{name}.bias", (size,)).clone() if f"{name}.bias" in self._tensors else None
        return Norm(
            read(f"{name}.weight", (size,)).float() + spec.family.norm_offset, spec.norm_epsilon, shifts
        )

    def _by_outputs(self, parts: Sequence[OutputRows], *, gated: bool = False) -> Projection:
        """Fuse our share of some projections of the hidden state."""
        return self._projection(parts, self._spec.hidden_size, range(self._spec.hidden_size), gated=gated)

    def _by_inputs(self, name: str, inputs: int, held: range) -> Projection:
        """Load a projection back to the hidden state. The ranks' results are summed."""
        hidden = self._spec.hidden_size
        return self._projection([OutputRows(name, hidden, torch.arange(hidden))], inputs, held, gated=False)

    def _projection(
        self, parts: Sequence[OutputRows], inputs: int, held: range, *, gated: bool
    ) -> Projection:
        bias = None
        if f"{parts[0].module}.bias" in self._tensors:
            bias = torch.cat([self._tensors.read(f"{p.module}.bias", (p.outputs,))[p.rows] for p in parts])
            bias = None if held.start else bias  # One rank adds it.
        matrix, order = self._matrix(parts, inputs, held)
        pack = self._kernels.pack
        pairs = [adapter.read(parts, inputs, held) for adapter in self._adapters]
        rank = max((len(first) for first, _ in pairs), default=0)
        rank += -rank % 16
        adapters = [
            (pack(pad(first, (0, 0, 0, rank - len(first)))), pack(pad(second, (0, rank - len(first)))))
            for first, second in (pairs if rank else ())
        ]
        return Projection(pack(matrix, bias, gated=gated, bits=self._bits), matrix.shape[0], order, adapters)

    def _matrix(
        self, parts: Sequence[OutputRows], inputs: int, held: range
    ) -> tuple[torch.Tensor | Grouped, torch.Tensor | None]:
        tensors, how = self._tensors, self._spec.weight_format
        if how and how.holds(tensors, parts[0].module):
            return how.read(tensors, parts, inputs, held, self._kernels.device)
        pieces = []
        for part in parts:
            name, span = f"{part.module}.weight", part.span
            if self._spec.family.transposed:
                piece = tensors.read(name, (inputs, part.outputs), held, span).T
            else:
                piece = tensors.read(name, (part.outputs, inputs), span, held)
            pieces.append(part.pick(piece, span.start).to(self._kernels.device))
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0], None
