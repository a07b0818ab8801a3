"""Loads one rank's share of a checkpoint into the kernels' layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aviary.kernels.interface import Kernels, Norm
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.sharding import Shard
from aviary.modeling.spec import ModelSpec
from aviary.weights.snapshot import Progress


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Any
    attention_out: Any
    mlp_norm: Norm
    gate_up: Any
    down: Any


class Parameters:
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        shard: Shard,
        kernels: Kernels[Any],
        bits: int,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._spec, self._shard, self._kernels = checkpoint, spec, shard, kernels
        names = spec.architecture
        self._bits = max(bits, 8)  # Four bits in these two cost more accuracy than in all the layers.
        if shard.vocab:
            self.embedding = self.head = self._by_outputs([(names.embedding, spec.vocab_size, shard.vocab)])
            self.final_norm = self._norm(names.final_norm)
            if not spec.tied_head:
                self.head = self._by_outputs([(names.head, spec.vocab_size, shard.vocab)])
        self._bits = bits
        self.layers: list[Layer] = []
        for index in shard.layers:
            self.layers.append(self._layer(names.layer.format(index)))
            progress(len(self.layers), len(shard.layers))

    def _layer(self, prefix: str) -> Layer:
        spec, shard, names = self._spec, self._shard, self._spec.architecture
        queries, kv = (
            (count * spec.head_dim, range(held.start * spec.head_dim, held.stop * spec.head_dim))
            for count, held in ((spec.heads, shard.heads), (spec.kv_heads, shard.kv_heads))
        )
        mlp = (spec.mlp_size, shard.mlp)
        return Layer(
            attention_norm=self._norm(prefix + names.attention_norm),
            qkv=self._by_outputs(
                [(prefix + n, *part) for n, part in zip(names.qkv, (queries, kv, kv), strict=True)]
            ),
            attention_out=self._by_inputs(prefix + names.attention_out, *queries),
            mlp_norm=self._norm(prefix + names.mlp_norm),
            gate_up=self._by_outputs([(prefix + name, *mlp) for name in names.gate_up], gated=True),
            down=self._by_inputs(prefix + names.down, *mlp),
        )

    def _norm(self, name: str) -> Norm:
        scales = self._checkpoint.read(f"{name}.weight", (self._spec.hidden_size,))
        return Norm(scales.clone(), self._spec.norm_epsilon)

    def _by_outputs(self, parts: Sequence[tuple[str, int, range]], *, gated: bool = False) -> Any:
        """Fuse projections of the hidden state, each given as its name, its outputs and our share of them."""
        read, hidden = self._checkpoint.read, self._spec.hidden_size
        weights = [read(f"{name}.weight", (outputs, hidden), held) for name, outputs, held in parts]
        bias = None
        if f"{parts[0][0]}.bias" in self._checkpoint:
            bias = torch.cat([read(f"{name}.bias", (outputs,), held) for name, outputs, held in parts])
        return self._kernels.pack(
            torch.cat(weights) if len(parts) > 1 else weights[0], bias, gated=gated, bits=self._bits
        )

    def _by_inputs(self, name: str, inputs: int, held: range) -> Any:
        """Load a projection back to the hidden state. The ranks' results are summed, so one has the bias."""
        read, hidden = self._checkpoint.read, self._spec.hidden_size
        has_bias = held.start == 0 and f"{name}.bias" in self._checkpoint
        bias = read(f"{name}.bias", (hidden,)) if has_bias else None
        return self._kernels.pack(
            read(f"{name}.weight", (hidden, inputs), range(hidden), held), bias, bits=self._bits
        )
