"""Runs step plans on a model that has the paged cache. Rank 0 is asked, and the other ranks only `follow`."""

from typing import TYPE_CHECKING

import torch

from aviary.engine.plan import Sampled, SamplingPlan, StepPlan
from aviary.engine.runners.block_tables import BlockTables
from aviary.engine.runners.sampler import Sampler
from aviary.kernels.batch import Batch
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup

if TYPE_CHECKING:
    from aviary.modeling.pretrained.paged import PagedModel


class DecoderRunner:
    shares_prefixes = True

    def __init__(self, decoder: "Decoder | PagedModel", group: RankGroup) -> None:
        self.kernels, self.weight_bytes = decoder.name, decoder.weight_bytes
        self.cache_groups = decoder.layout.groups
        self.is_asynchronous = decoder.kernels.device != "cpu"
        self._decoder, self._group = decoder, group
        self._tables, self._sampler = BlockTables(len(self.cache_groups)), Sampler(decoder.kernels)
        self._logits = torch.empty(0)

    def start(self, plan: StepPlan) -> None:
        batch = self._prepare(plan)  # While the last step may still be running.
        if self.is_asynchronous:
            self._sampler.fill_in(plan.tokens)
        self._group.broadcast(plan)
        self._forward(plan, batch)

    def follow(self) -> None:
        while True:
            plan = self._group.broadcast()
            self._forward(plan, self._prepare(plan))

    def sample(self, plan: SamplingPlan) -> None:
        self._sampler.launch(self._logits, plan)

    def finish(self) -> Sampled:
        return self._sampler.settle()

    def progress(self) -> int:
        return self._decoder.progress()

    def timings(self) -> dict[str, float]:
        return self._decoder.timings()

    def _prepare(self, plan: StepPlan) -> Batch:
        self._tables.update(plan.changes)
        return self._tables.make_batch(plan)

    def _forward(self, plan: StepPlan, batch: Batch) -> None:
        if plan.changes.copies:
            self._decoder.copy_blocks(plan.changes.copies)
        self._logits = self._decoder.forward(batch, plan.images)
