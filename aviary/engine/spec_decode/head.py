"""Drafts with a trained head, which reads the model's own states."""

import operator
from dataclasses import dataclass, field
from itertools import takewhile

import torch

from aviary.engine.core.drafting import RESERVED_DRAFTS
from aviary.engine.core.generation import Generation
from aviary.engine.limits import Limits
from aviary.engine.spec_decode.drawing import GPU_CONTEXT, SLOTS, DraftSampler, ModelProposer
from aviary.kernels.batch import Chunk, blocks_for, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.modeling.decoder import Decoder
from aviary.modeling.draft_heads import DraftHead


@dataclass(eq=False, slots=True)
class _Slot:
    """The head's KV blocks for one sequence.

    They start at the first position with tapped hidden states, since a cached prefix yields none.
    """

    blocks: range
    owner: Generation | None = None
    first: int = 0
    fed: int = 0  # The head has read the states from `first` up to here.
    pending: list[torch.Tensor] = field(default_factory=list)  # For each tap, the states not yet fed.

    @property
    def end(self) -> int:
        """The position after the last target hidden state that the draft head has read or has queued."""
        return self.fed + (len(self.pending[0]) if self.pending else 0)

    def shared_with(self, generation: Generation) -> int:
        """Return the length of the prefix that `generation` can reuse from this draft head KV cache.

        It is at most 0 if there is none. The head reads each hidden state with the token after it, so both
        must be in the common prefix.
        """
        if not self.owner or self.owner.sequence.cache_scope != generation.sequence.cache_scope:
            return 0
        same = map(operator.eq, self.owner.sequence.tokens, generation.sequence.tokens)
        return min(sum(takewhile(bool, same)) - 1, self.end)


class HeadProposer(ModelProposer):
    """Proposes draft tokens with an EAGLE-3 or multi-token prediction head."""

    draft_cost = 0.1

    def __init__(self, model: Decoder, head: DraftHead, limits: Limits) -> None:
        """Allocate the draft head's KV cache, and make the target `model` keep the hidden states it reads.

        Call this before the model is allocated.
        """
        self._model, self._head, self._chunk_tokens = model, head, limits.prefill_tokens
        model.taps, self._sampler = head.taps, DraftSampler(head.kernels, model.spec.vocab_size, head.tokens)
        self._context = min(limits.context, GPU_CONTEXT) + RESERVED_DRAFTS
        width = blocks_for(self._context)
        self._slots = [_Slot(range(index * width, (index + 1) * width)) for index in range(SLOTS)]
        head.allocate(SLOTS * width, BatchLimits(SLOTS * self._chunk_tokens, SLOTS, self._context))

    def progress(self) -> int:
        """Return a counter that grows while the head computes."""
        return self._head.progress()

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """Queue the target model's hidden states from this pass, as input for the EAGLE-3 or MTP head.

        `runs` has each job, its first position and its token count. Only `SLOTS` jobs are followed. The head
        is run on any full chunks that have built up, as in a long prompt.
        """
        running, row = [generation for generation, _, _ in runs], 0
        for generation, start, count in runs:
            if slot := self._slot_for(generation, start, running):
                # Drops the states of rejected drafts.
                valid = [states[: start - slot.fed] for states in slot.pending]
                fresh = [states[row : row + count] for states in self._model.tapped]
                slot.pending = [
                    torch.cat(parts)
                    for parts in zip(valid or [each[:0] for each in fresh], fresh, strict=True)
                ]
                # One state is left for `propose`, which needs a row to get logits from.
                while min(slot.end, len(generation.sequence.tokens) - 1) - slot.fed >= self._chunk_tokens + 1:
                    self._head.forward(make_batch([self._feed(slot, 0, self._chunk_tokens, outputs=0)]))
            row += count

    def propose(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Run the EAGLE-3 or MTP head, and return `wanted` draft tokens for each job whose states it has."""
        head, slots, chunks, row = self._head, {}, [], 0
        for slot in self._slots:
            if slot.owner in wanted and slot.fed < (known := len(slot.owner.sequence.tokens) - 1) <= slot.end:
                while known - slot.fed > self._chunk_tokens:
                    head.forward(make_batch([self._feed(slot, 0, self._chunk_tokens, outputs=0)]))
                slots[slot.owner] = slot
        for generation, slot in slots.items():
            chunks.append(self._feed(slot, row, len(generation.sequence.tokens) - 1 - slot.fed, outputs=1))
            row += len(chunks[-1].tokens)
        drafts: dict[Generation, list[int]] = {generation: [] for generation in slots}
        drawing = list(slots)
        while drawing:
            self._sampler.extend(drafts, drawing, head.forward(make_batch(chunks)))
            rows = [row for row, each in enumerate(drawing) if len(drafts[each]) < wanted[each]]
            drawing, head.own[: len(rows)] = [drawing[row] for row in rows], head.result[rows]
            for given in head.given:
                given[: len(rows)] = 0
            chunks = [
                Chunk(
                    drafts[each][-1:],
                    slots[each].fed - slots[each].first + len(drafts[each]) - 1,
                    slots[each].blocks,
                    1,
                )
                for each in drawing
            ]
        return drafts

    def _feed(self, slot: _Slot, row: int, count: int, *, outputs: int) -> Chunk:
        """Copy a sequence's next `count` queued hidden states to the draft head's input, from `row` on.

        Return the batch chunk that runs them, with logits for its last `outputs` tokens. If the slot's KV
        cache is full, it starts afresh from these.
        """
        assert slot.owner
        if slot.fed - slot.first + count + RESERVED_DRAFTS > self._context:
            slot.first = slot.fed
        for given, states in zip(self._head.given, slot.pending, strict=True):
            given[row : row + count] = states[:count]
        self._head.own[row : row + count] = 0
        start, slot.fed, slot.pending = (
            slot.fed,
            slot.fed + count,
            [states[count:] for states in slot.pending],
        )
        return Chunk(
            slot.owner.sequence.tokens[start + 1 : slot.fed + 1], start - slot.first, slot.blocks, outputs
        )

    def _slot_for(self, generation: Generation, start: int, running: list[Generation]) -> _Slot | None:
        """Return a job's draft KV cache slot, rewound to position `start`, or None if `running` hold all.

        A job without one takes over the free slot that shares most of its prefix.
        """
        if not (
            slot := next((candidate for candidate in self._slots if candidate.owner is generation), None)
        ):
            if not (free := [candidate for candidate in self._slots if candidate.owner not in running]):
                return None
            slot = max(free, key=lambda candidate: candidate.shared_with(generation))
            if slot.shared_with(generation) < start:
                slot.first, slot.fed, slot.pending = start, start, []
            slot.owner = generation
        if not slot.first <= start <= slot.end:
            slot.first, slot.fed, slot.pending = start, start, []
        elif start < slot.fed:
            slot.fed, slot.pending = start, []
        return slot
