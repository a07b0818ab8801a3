"""Records the one decoder's forward pass, for one rank."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from aviary.kernels.interface import Activation, Attention, Heads, Norm, Program, Routing
from aviary.modeling.group import RankGroup
from aviary.modeling.parameters import Layer, Mixture, Parameters, Projection
from aviary.modeling.rope import rotation_table
from aviary.modeling.sharding import Shard, share
from aviary.modeling.spec import LayerSpec, ModelSpec


class LayerCache(NamedTuple):
    blocks: torch.Tensor  # Layers of other groups keep theirs in it too.
    group: int


class Recorder:
    def __init__(
        self,
        program: Program[Any],
        spec: ModelSpec,
        shard: Shard,
        heads: Heads,
        group: RankGroup,
        positions: int,
    ) -> None:
        self._program, self._spec, self._shard, self._heads, self._group = program, spec, shard, heads, group
        self._positions = positions
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._rotations: dict[str, torch.Tensor] = {}
        self._hidden = program.buffer(spec.hidden_size)
        self._shared = group.place.width > 1

    def record(self, parameters: Parameters, caches: Sequence[LayerCache]) -> torch.Tensor:
        """Return the buffer of logits. Only the first stage's has any width."""
        program, group, hidden, spec = self._program, self._group, self._hidden, self._spec
        if group.place.stage == 0:
            scale = spec.hidden_size**0.5 if spec.family.scales_embedding else 1
            program.embed(
                parameters.embedding, self._shard.vocab, hidden, scale=scale, positions=parameters.positions
            )
            self._total(hidden)
        else:
            self._exchange(group.receive, hidden, replayable=False)
        for index, layer, cache in zip(self._shard.layers, parameters.layers, caches, strict=True):
            self._layer(layer, spec.layers[index], cache, is_last=index == len(spec.layers) - 1)
        if group.place.stages > 1:
            self._exchange(group.send_on, hidden, replayable=False)
            if group.place.stage == 0:
                program.keep_output_rows()
                self._exchange(group.receive, hidden, replayable=False)
        return self._head(parameters) if group.place.stage == 0 else hidden[:, :0]

    def _layer(self, layer: Layer, shape: LayerSpec, cache: LayerCache, *, is_last: bool) -> None:
        program, spec, heads, hidden, mlp = self._program, self._spec, self._heads, self._hidden, layer.mlp
        qkv = self._buffer("qkv", layer.qkv.outputs)
        attended = self._buffer("attended", heads.query * heads.dim)
        if (rope := repr(shape.rope)) not in self._rotations:
            self._rotations[rope] = rotation_table(shape.rope, heads.dim, self._positions)
        style = Attention(
            self._rotations[rope],
            spec.attention_scale,
            shape.window,
            spec.attention_softcap,
            layer.head_norms,
            cache.group,
        )
        after_attention, after_mlp = layer.result_norms or (None, None)

        self._project(hidden, layer.qkv, qkv, norm=layer.attention_norm)
        program.attention(qkv, cache.blocks, heads, style, attended)
        if is_last:
            program.keep_output_rows(hidden, attended)  # The other rows have left their keys and values.
        if not spec.parallel:
            self._add_projection(attended, layer.attention_out, after_attention)
        if isinstance(mlp, Mixture):
            return self._add_experts(mlp, layer.mlp_norm)
        activated = self._buffer("activated", len(self._shard.mlp(shape.mlp_size)))
        self._project(hidden, mlp.up, activated, norm=layer.mlp_norm, activation=spec.activation)
        if spec.parallel:
            self._add_projection(attended, layer.attention_out, after_attention)
        return self._add_projection(activated, mlp.down, after_mlp)

    def _project(
        self,
        x: torch.Tensor,
        projection: Projection,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        program, extra = self._program, None
        if projection.adapters:
            extra = self._buffer("adapted", projection.outputs)
            program.mixture(x, projection.adapters, extra, norm=norm)
        if (order := projection.order) is not None:
            program.reorder(x, order, x := self._buffer("reordered", len(order)))
            if norm:
                norm = Norm(
                    norm.scales[order], norm.epsilon, None if norm.shifts is None else norm.shifts[order]
                )
        program.linear(x, projection.weight, out, norm=norm, extra=extra, activation=activation, add=add)

    def _add_projection(self, x: torch.Tensor, projection: Projection, norm: Norm | None) -> None:
        if not (self._shared or norm):
            return self._project(x, projection, self._hidden, add=True)
        self._project(x, projection, result := self._buffer("result", self._spec.hidden_size))
        self._total(result)
        return self._program.add(result, self._hidden, norm=norm)

    def _add_experts(self, mixture: Mixture, norm: Norm) -> None:
        program, spec, hidden = self._program, self._spec, self._hidden
        scores = self._buffer("scores", len(mixture.experts))
        result = self._buffer("result", spec.hidden_size)
        program.linear(hidden, mixture.router, scores, norm=norm)
        routing = Routing(scores, spec.experts_per_token, spec.normalize_routing)
        program.mixture(
            hidden, mixture.experts, result, norm=norm, activation=spec.activation, routing=routing
        )
        self._total(result)
        program.add(result, hidden)

    def _head(self, parameters: Parameters) -> torch.Tensor:
        group, vocab, width = self._group, self._spec.vocab_size, self._group.place.width
        own = self._program.buffer(-(-vocab // width), logits=True)
        held = own[:, : len(self._shard.vocab)]
        self._program.linear(self._hidden, parameters.head, held, norm=parameters.final_norm)
        if not self._shared:
            return own
        logits = self._program.buffer(vocab, logits=True)

        def join(rows: torch.Tensor) -> None:
            for column, part in enumerate(group.gather(rows)):
                tokens = share(vocab, column, width)
                logits[: len(rows), tokens.start : tokens.stop] = part[:, : len(tokens)]

        self._exchange(join, own)
        return logits

    def _buffer(self, use: str, width: int) -> torch.Tensor:
        if (use, width) not in self._buffers:
            self._buffers[use, width] = self._program.buffer(width)
        return self._buffers[use, width]

    def _total(self, buffer: torch.Tensor) -> None:
        if self._shared:
            self._exchange(self._group.total, buffer)

    def _exchange(
        self, function: Callable[[torch.Tensor], None], buffer: torch.Tensor, *, replayable: bool = True
    ) -> None:
        def on_live_rows(rows: int) -> None:
            if rows:
                function(buffer[:rows])

        self._program.call(on_live_rows, replayable=replayable)
