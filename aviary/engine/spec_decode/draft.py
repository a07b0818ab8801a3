"""Drafts with a small model that shares the large one's tokenizer."""

import operator
from dataclasses import dataclass, field
from itertools import takewhile

from aviary.engine.core.generation import Generation
from aviary.engine.limits import Limits
from aviary.engine.spec_decode.drawing import GPU_CONTEXT, SLOTS, DraftSampler, ModelProposer
from aviary.kernels.batch import Chunk, blocks_for, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.modeling.decoder import Decoder


@dataclass(eq=False, slots=True)
class _Slot:
    """KV blocks for one sequence. They are filled only when drafts are wanted, so load costs nothing."""

    blocks: range
    scope: str = ""
    tokens: list[int] = field(default_factory=list)

    def shared_with(self, generation: Generation) -> int:
        """Return how many leading tokens of a generation this slot has in its KV cache."""
        if self.scope != generation.job.cache_scope:
            return 0
        reusable = generation.sequence.tokens[:-1]  # The last is needed for its logits.
        return sum(takewhile(bool, map(operator.eq, self.tokens, reusable)))


class DraftModelProposer(ModelProposer):
    """Proposes draft tokens by running a small model, for a few sequences at a time."""

    draft_cost = 0.15

    def __init__(self, decoder: Decoder, limits: Limits, vocab_size: int) -> None:
        """Allocate the draft model's KV cache. `vocab_size` is the target model's."""
        self._decoder, self._chunk_tokens = decoder, limits.prefill_tokens
        self._context = min(limits.context, decoder.spec.max_positions)
        if decoder.kernels.device != "cpu":
            self._context = min(self._context, GPU_CONTEXT)  # Longer texts get no drafts.
        self._sampler = DraftSampler(decoder.kernels, vocab_size)
        width = blocks_for(self._context)
        self._slots = [_Slot(range(index * width, (index + 1) * width)) for index in range(SLOTS)]
        decoder.allocate(SLOTS * width, BatchLimits(SLOTS * self._chunk_tokens, SLOTS, self._context))

    def progress(self) -> int:
        """Return a counter that grows while the draft model computes."""
        return self._decoder.progress()

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """Do nothing: a draft model needs only the tokens."""

    def propose(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Run the draft model, and return up to `wanted` draft tokens for each generation.

        Only the first `SLOTS` generations that fit the draft model's context get any.
        """
        fitting = [
            each for each, count in wanted.items() if len(each.sequence.tokens) + count <= self._context
        ]
        slots = self._assign(fitting[:SLOTS])
        drafts: dict[Generation, list[int]] = {generation: [] for generation in slots}
        while slots:
            chunks = {
                each: self._advance(slot, each.sequence.tokens + drafts[each]) for each, slot in slots.items()
            }
            logits = self._decoder.forward(make_batch(list(chunks.values())))
            # A slot still prefilling a long prompt goes on at the next step, so it delays no other.
            drawing = [generation for generation, chunk in chunks.items() if chunk.outputs]
            if not drawing:
                break
            self._sampler.extend(drafts, drawing, logits)
            slots = {each: slots[each] for each in drawing if len(drafts[each]) < wanted[each]}
        return drafts

    def _assign(self, generations: list[Generation]) -> dict[Generation, _Slot]:
        """Map each generation to the draft KV cache slot with its longest prefix, cut to that prefix."""
        matches = [(slot.shared_with(each), each, slot) for each in generations for slot in self._slots]
        assigned: dict[Generation, _Slot] = {}
        for shared, generation, slot in sorted(matches, key=lambda match: -match[0]):
            if generation not in assigned and slot not in assigned.values():
                assigned[generation], slot.scope = slot, generation.job.cache_scope
                del slot.tokens[shared:]
        return assigned

    def _advance(self, slot: _Slot, known: list[int]) -> Chunk:
        """Return the draft model's next input chunk: tokens of `known` that the slot's KV cache lacks.

        They are recorded as cached. The chunk asks for logits only if it reaches the end of `known`.
        """
        start = len(slot.tokens)
        slot.tokens += known[start : start + self._chunk_tokens]
        blocks = slot.blocks[: blocks_for(len(slot.tokens))]
        return Chunk(slot.tokens[start:], start, blocks, outputs=int(len(slot.tokens) == len(known)))
