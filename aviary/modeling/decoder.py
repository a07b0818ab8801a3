"""The one decoder: pre-norm layers with rotary attention and a gated MLP, on one rank's shard."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aviary.config.schema import ModelInit
from aviary.kernels.batch import Batch
from aviary.kernels.interface import Heads, Kernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.group import Group
from aviary.modeling.parameters import Parameters
from aviary.modeling.rope import rotation_table
from aviary.modeling.sharding import plan_shard, share
from aviary.modeling.spec import read_spec
from aviary.weights.snapshot import Progress


class Decoder:
    """Loads its weights when made. `allocate` then sizes it, before the first `forward`."""

    def __init__(
        self,
        folder: Path,
        kernels: Kernels[Any],
        init: ModelInit | None = None,
        group: Group | None = None,
        progress: Progress = lambda *_: None,
    ) -> None:
        self.spec = spec = read_spec(folder)
        self.kernels = kernels
        self._group, init = group or Group(), init or ModelInit()
        self._shard = shard = plan_shard(spec, self._group.place)
        self._heads = Heads(
            len(shard.heads), len(shard.kv_heads), spec.head_dim, init.kv_cache_dtype == "int8"
        )
        self._parameters = Parameters(Checkpoint(folder), spec, shard, kernels, init.weight_bits, progress)

    @property
    def block_bytes(self) -> int:
        return len(self._shard.layers) * self.kernels.block_bytes(self._heads)

    def allocate(self, *, num_blocks: int, max_rows: int, max_positions: int) -> None:
        self._program = program = self.kernels.new_program(max_rows)
        place, parameters, heads = self._group.place, self._parameters, self._heads
        self._hidden = hidden = program.buffer(self.spec.hidden_size)
        self._partial = program.buffer(self.spec.hidden_size) if place.width > 1 else hidden
        qkv = program.buffer((heads.query + 2 * heads.kv) * heads.dim)
        attended = program.buffer(heads.query * heads.dim)
        activated = program.buffer(len(self._shard.mlp))
        rotations = rotation_table(self.spec, max_positions)

        if place.stage == 0:
            program.embed(parameters.embedding, self._shard.vocab, hidden)
            if place.width > 1:
                self._exchange(lambda rows: rows.copy_(self._group.total(rows)), hidden)
        else:
            self._exchange(self._group.receive, hidden)
        for index, layer in zip(self._shard.layers, parameters.layers, strict=True):
            program.linear(hidden, layer.qkv, qkv, norm=layer.attention_norm)
            program.attention(qkv, self.kernels.new_cache(num_blocks, heads), rotations, heads, attended)
            if index == self.spec.layers - 1:
                program.keep_output_rows(hidden, attended)  # The other rows have left their keys and values.
            self._add_to_hidden(attended, layer.attention_out)
            program.linear(hidden, layer.gate_up, activated, norm=layer.mlp_norm)
            self._add_to_hidden(activated, layer.down)
        if place.stages > 1:
            self._exchange(self._group.send_on, hidden)
            if place.stage == 0:
                program.keep_output_rows()
                self._exchange(self._group.receive, hidden)
        self._logits = self._record_head() if place.stage == 0 else hidden[:, :0]

    def forward(self, batch: Batch) -> torch.Tensor:
        """Return the output rows' logits on the first stage. The next call overwrites them."""
        self._program.run(batch)
        return self._logits[: len(batch.output_rows)].cpu()

    def progress(self) -> int:
        return self._program.progress()

    def timings(self) -> dict[str, float]:
        return self._program.timings()

    def _exchange(self, function: Callable[[torch.Tensor], object], buffer: torch.Tensor) -> None:
        def on_live_rows(rows: int) -> None:
            if rows:
                function(buffer[:rows])

        self._program.call(on_live_rows)

    def _add_to_hidden(self, x: torch.Tensor, weight: Any) -> None:
        alone = self._group.place.width == 1
        self._program.linear(x, weight, self._partial, add=alone)
        if not alone:
            self._exchange(
                lambda rows: self._hidden[: len(rows)].add_(self._group.total(rows)), self._partial
            )

    def _record_head(self) -> torch.Tensor:
        vocab, width = self.spec.vocab_size, self._group.place.width
        own = self._program.buffer(-(-vocab // width))
        held = own[:, : len(self._shard.vocab)]
        self._program.linear(self._hidden, self._parameters.head, held, norm=self._parameters.final_norm)
        if width == 1:
            return own
        logits = self._program.buffer(vocab)

        def join(rows: torch.Tensor) -> None:
            for column, part in enumerate(self._group.gather(rows)):
                tokens = share(vocab, column, width)
                logits[: len(rows), tokens.start : tokens.stop] = part[:, : len(tokens)]

        self._exchange(join, own)
        return logits
