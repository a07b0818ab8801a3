"""Runs step plans on a model that has the paged cache. The engine calls rank 0; the others `follow`."""

from typing import TYPE_CHECKING

import torch

from aviary.engine.plan import Sampled, SamplingPlan, Slot, StepPlan
from aviary.engine.runners.adapters import FillSlot, NativeAdapters
from aviary.engine.runners.block_tables import BlockTables
from aviary.engine.runners.sampler import Sampler
from aviary.kernels.batch import Batch
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup
from aviary.modeling.vision.rows import ImageRows

if TYPE_CHECKING:
    from aviary.modeling.pretrained.paged import PagedModel


class DecoderRunner:
    """A `Runner` for one rank of a model with the paged KV cache."""

    shares_prefixes = True

    def __init__(self, decoder: "Decoder | PagedModel", group: RankGroup) -> None:
        """Set up one rank's block tables and sampler, for a model whose KV cache is allocated.

        Every rank of `group` must call this, since they exchange the sizes of their KV blocks.
        """
        self.kernels, self.weight_bytes = decoder.name, decoder.weight_bytes
        self.cache_groups = decoder.layout.groups
        self.is_asynchronous = decoder.kernels.device != "cpu"
        self._decoder, self._group = decoder, group
        self._tables, self._sampler = BlockTables(len(self.cache_groups)), Sampler(decoder.kernels)
        self._logits = torch.empty(0)
        # A slot's content is all ranks' parts concatenated. Find where this rank's part begins.
        sizes = group.broadcast(group.collect((decoder.block_bytes, decoder.state_bytes)))
        self._offsets = [sum(own[kind] for own in sizes[: group.place.rank]) for kind in (False, True)]
        has_slots = isinstance(decoder, Decoder) and decoder.lora_slots
        self.adapters = NativeAdapters(self._store, group) if has_slots else None

    def start(self, plan: StepPlan) -> None:
        """Broadcast a plan to the other ranks, and begin its forward pass.

        An asynchronous runner first waits for the last step's tokens, which replace the plan's placeholders.
        """
        batch = self._prepare(plan)  # Built first, while the last step may still be running.
        if self.is_asynchronous:
            self._sampler.fill_in(plan.tokens)
        self._group.broadcast(plan)
        self._forward(plan, batch)

    def follow(self) -> None:
        """On a rank other than 0, run the steps, LoRA loads and KV reads that rank 0 broadcasts, for ever."""
        while True:
            order = self._group.broadcast()
            if isinstance(order, StepPlan):
                self._forward(order, self._prepare(order))
            elif isinstance(order, FillSlot) and self.adapters:
                self.adapters.install(order)
            else:
                self._read(order)

    def read_slots(self, slots: list[Slot]) -> list[bytes]:
        """Have all ranks read these KV blocks or states, and return each one's bytes."""
        return self._read(self._group.broadcast(slots))

    def sample(self, plan: SamplingPlan) -> None:
        """Begin sampling from the last pass's logits."""
        self._sampler.launch(self._logits, plan)

    def finish(self) -> Sampled:
        """Wait for the last `sample`, and return its results."""
        return self._sampler.settle()

    def progress(self) -> int:
        """Return a counter that grows while the model computes, to tell a slow step from a hang."""
        return self._decoder.progress()

    def timings(self) -> dict[str, float]:
        """Return the last pass's seconds by kind of operation."""
        return self._decoder.timings()

    def _prepare(self, plan: StepPlan) -> Batch:
        """Update the block tables from a plan, and return its batch for the kernels."""
        self._tables.update(plan.changes)
        return self._tables.make_batch(plan)

    def _forward(self, plan: StepPlan, batch: Batch) -> None:
        """Apply a plan's block copies and imports, run its batch, and keep the logits."""
        if plan.changes.copies:
            self._decoder.copy_blocks(plan.changes.copies)
        for (number, is_state), content in plan.changes.imports.items():
            self._store.write_slot(number, is_state, memoryview(content)[self._offsets[is_state] :])
        self._logits = self._run(batch, plan.images)

    def _run(self, batch: Batch, images: ImageRows | None) -> torch.Tensor:
        """Run the model on a batch, and return its logits."""
        return self._decoder.forward(batch, images)

    @property
    def _store(self) -> Decoder:
        """The native decoder, whose cache slots can be read and written."""
        assert isinstance(self._decoder, Decoder)  # Settings that move blocks are refused for the others.
        return self._decoder

    def _read(self, slots: list[Slot]) -> list[bytes]:
        """Read this rank's shard of KV blocks or states. On rank 0, return them joined over all ranks."""
        parts = self._group.collect([self._store.read_slot(*slot) for slot in slots])
        return list(map(b"".join, zip(*parts, strict=True)))
