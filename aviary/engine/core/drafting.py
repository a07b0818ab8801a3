"""Decides how many draft tokens each step checks.

A draft token is accepted only if it is the very token that the sampler draws at its position, so speculation
changes the speed and never the text.
"""

import heapq
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from operator import mul
from typing import NamedTuple, Protocol

from aviary.engine.core.generation import Generation
from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.scheduler import BACKGROUND_PART, SCORED_TOKENS, ScheduledTokens
from aviary.engine.core.sequence import Sequence
from aviary.engine.core.step_cost import StepCost, StepSize

# The rows and recurrent states that are set aside for drafts. They also take rows that prompts leave unused.
RESERVED_DRAFTS = 8


class Proposer(Protocol):
    """A source of draft tokens for speculative decoding."""

    draft_cost: float  # What making one draft token costs, in tokens that could have been generated.
    max_drafts: int  # The limit for one step, over all sequences.
    max_sequences: float  # With more sequences in the engine, neither `propose` nor `observe` is called.

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """Receive notice of a target model pass that has begun, so as to read its hidden states.

        `runs` has each job in the batch, with its first position and its number of tokens.
        """

    def odds(self, generation: Generation) -> Iterator[float]:
        """Yield the chance that each next draft token is accepted, if those before it are."""

    def propose(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Return draft tokens for each generation, at most as many as `wanted` gives."""

    def release(self, generation: Generation) -> None:
        """Note that a job has left the engine."""

    def progress(self) -> int:
        """Return a counter that grows while the proposer computes, to tell a slow step from a hang."""


class Offer(NamedTuple):
    """The draft tokens that one sequence could have, as acceptance probabilities."""

    odds: Iterator[float]  # The chance that the first is accepted, that the first two are, and so on.
    seconds: float  # The time that each draft token adds to the step.


def allocate_draft_tokens(
    offers: list[Offer], seconds: float, max_drafts: int, draft_cost: float
) -> list[int]:
    """Share up to `max_drafts` draft tokens among sequences, and return the count for each.

    Each offer has one sequence's acceptance odds and its time per draft. Drafts are added greedily while
    expected tokens per second rise. `seconds` is the step's time without drafts, and `draft_cost` the price
    of proposing one, in tokens.
    """
    counts, tokens = [0] * len(offers), float(len(offers))

    def next_draft(index: int) -> tuple[float, int]:
        """Return the heap entry for sequence `index`'s next draft: minus its gain per second, and `index`."""
        offer = offers[index]
        return -(next(offer.odds, 0) - draft_cost) / offer.seconds, index

    heapq.heapify(best := list(map(next_draft, range(len(offers)))))
    for _ in range(max_drafts if offers else 0):
        rate, index = -best[0][0], best[0][1]
        if rate <= tokens / seconds:
            break
        counts[index] += 1
        tokens, seconds = tokens + rate * offers[index].seconds, seconds + offers[index].seconds
        heapq.heapreplace(best, next_draft(index))
    return counts


class Drafter:
    """Chooses which sequences get draft tokens in a step, and how many, and asks the proposer for them."""

    def __init__(self, proposer: Proposer, cache: KVCacheManager, prefill_tokens: int) -> None:
        """Set up speculative decoding with a proposer, and a model of how long steps take.

        `prefill_tokens` is a step's prefill budget. Drafts may use what prompts leave of it.
        """
        self.proposer, self.cost = proposer, StepCost()
        self._cache, self._prefill_tokens = cache, prefill_tokens

    def draft(
        self, scheduled: list[ScheduledTokens], generations: Mapping[Sequence, Generation]
    ) -> dict[Generation, list[int]]:
        """Return drafts for the step's decoding sequences, and take the blocks that those need."""
        has_live_work = not all(sequence.background for sequence, _, _ in scheduled)
        decoding = [
            generations[sequence]
            for sequence, start, _ in scheduled
            if sequence.generating
            and start == len(sequence.tokens) - 1
            and not (sequence.background and has_live_work)
        ]
        if not decoding:
            return {}
        other_rows = sum(stop - start for _, start, stop in scheduled) - len(decoding)
        quota = self._prefill_tokens if has_live_work else self._prefill_tokens // BACKGROUND_PART
        spare_rows = RESERVED_DRAFTS + min(quota, SCORED_TOKENS) - other_rows
        max_drafts = min(
            self.proposer.max_drafts, RESERVED_DRAFTS if self._cache.states else spare_rows, spare_rows
        )
        # Prompts are left out: they need their rows however many steps the others take.
        seconds = self.cost.seconds(
            StepSize.of((generation.sequence.computed, 1, 1) for generation in decoding)
        )
        counts = allocate_draft_tokens(
            list(map(self._offer, decoding)), seconds, max_drafts, self.proposer.draft_cost
        )
        wanted = {}
        for generation, count in zip(decoding, counts, strict=True):
            if count and (count := self._cache.allocate_for_drafts(generation.sequence, count)):
                wanted[generation] = count
            else:
                generation.acceptance.recover()
        return self.proposer.propose(wanted)

    def _offer(self, generation: Generation) -> Offer:
        """Return a generation's cumulative odds of 1, 2, ... accepted drafts, and the seconds for each."""
        tokens_left = generation.job.sampling.max_tokens - generation.generated
        odds = accumulate(islice(self.proposer.odds(generation), max(tokens_left - 1, 0)), mul)
        return Offer(odds, self.cost.draft_seconds(generation.sequence.computed))
