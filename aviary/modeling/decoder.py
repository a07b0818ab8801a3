"""The one decoder, on one rank's shard."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from aviary.config.schema import ModelInit
from aviary.kernels.batch import Batch
from aviary.kernels.interface import BatchLimits, Heads, Kernels, Program
from aviary.modeling.cache_layout import CacheLayout, CacheSpec
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.forward import LayerCache, Recorder
from aviary.modeling.group import RankGroup
from aviary.modeling.lora.adapter import Adapter
from aviary.modeling.parameters import Parameters
from aviary.modeling.sharding import plan_shard
from aviary.modeling.spec import read_spec
from aviary.modeling.unread import refuse_unread
from aviary.weights.snapshot import Progress


class Decoder:
    """Loads its weights when made. `allocate` then sizes it, before the first `forward`."""

    _program: Program[Any]

    def __init__(
        self,
        folder: Path,
        kernels: Kernels[Any],
        init: ModelInit | None = None,
        group: RankGroup | None = None,
        progress: Progress = lambda *_: None,
        adapters: Sequence[Path] = (),
    ) -> None:
        checkpoint = Checkpoint(folder)
        self.spec = spec = read_spec(checkpoint)
        self.kernels = kernels
        self._group, init = group or RankGroup(), init or ModelInit()
        self._shard = shard = plan_shard(spec, self._group.place)
        self._heads = Heads(
            len(shard.heads), len(shard.kv_heads), spec.head_dim, init.kv_cache_dtype == "int8"
        )
        self.layout = CacheLayout.uniform(len(spec.layers))
        opened = [Adapter(adapter, spec) for adapter in adapters]
        self._parameters = Parameters(
            checkpoint.tensors, opened, spec, shard, kernels, init.weight_bits, progress
        )
        refuse_unread(checkpoint, self._parameters.unread)

    def free_passed_windows(self, context: int) -> None:
        """Lay the cache out so that windows shorter than the context have blocks of their own."""
        windows = (layer.window if layer.window < context else 0 for layer in self.spec.layers)
        self.layout = CacheLayout.of([CacheSpec(window) for window in windows])

    @property
    def block_bytes(self) -> int:
        return (max(self.layout.places(self._shard.layers)) + 1) * self.kernels.block_bytes(self._heads)

    def allocate(self, num_blocks: int, capacity: BatchLimits) -> None:
        self._program = program = self.kernels.new_program(capacity)
        places = self.layout.places(self._shard.layers)
        self._caches = [self.kernels.new_cache(num_blocks, self._heads) for _ in range(max(places) + 1)]
        groups = [self.layout.layer_groups[layer] for layer in self._shard.layers]
        caches = [LayerCache(self._caches[place], group) for place, group in zip(places, groups, strict=True)]
        recorder = Recorder(program, self.spec, self._shard, self._heads, self._group, capacity.positions)
        self._logits = recorder.record(self._parameters, caches)
        program.compile()

    def release(self) -> None:
        """Undo `allocate`."""
        del self._program, self._caches, self._logits

    def copy_blocks(self, sources: Mapping[int, int]) -> None:
        """Fill each KV block from the one that it maps to."""
        to, of = torch.tensor([[*sources], [*sources.values()]]).to(self.kernels.device)
        for cache in self._caches:
            cache[to] = cache[of]

    def forward(self, batch: Batch) -> torch.Tensor:
        """Return the output rows' logits on the first stage's device. The next call overwrites them."""
        self._program.run(batch)
        logits = self._logits[: len(batch.output_rows)]
        if cap := self.spec.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def progress(self) -> int:
        return self._program.progress()

    def timings(self) -> dict[str, float]:
        return self._program.timings()
