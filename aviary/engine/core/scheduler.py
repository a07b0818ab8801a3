"""Decides which tokens each step computes. Pure: no tensors, clock or I/O.

There is no prefill or decode phase. Each sequence's computed tokens catch up with its known
tokens, which makes chunked prefill, prefix hits, preemption and resuming one case.
"""

from array import array
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from aviary.engine.core.blocks import BlockPool
from aviary.kernels.batch import BLOCK_TOKENS

# A priority moves a sequence's arrival by this many steps a level, so a low one waits but never starves.
STEPS_PER_PRIORITY = 1000
SCORED_TOKENS = 256  # The most prompt tokens that get logits in one step, which bounds their buffer.
# Background work fills a step only up to these parts of the prefill quota. Alone, it keeps short the step
# that a live request may have to wait for. Beside live requests, it takes rows that are nearly free.
_BACKGROUND_PART, _SHARED_BACKGROUND_PART = 8, 32

_by_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    tenant: str = ""
    cache_scope: str = ""
    priority: int = 0
    background: bool = False
    skip_cache: bool = False  # Every prompt token needs logits.
    generating: bool = False  # The last token was sampled, not given.
    computed: int = 0
    cached_tokens: int | None = None  # Found in the cache at the first admission.
    blocks: list[int] = field(default_factory=list)
    published: int = 0
    digests: list[bytes] = field(default_factory=list)
    order: tuple[int, int] = (0, 0)

    def digest(self, block: int) -> bytes:
        while (index := len(self.digests)) <= block:
            before = self.digests[-1] if index else sha256(self.cache_scope.encode()).digest()
            tokens = array("i", self.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            self.digests.append(sha256(before + tokens.tobytes()).digest())
        return self.digests[block]


class Grant(NamedTuple):
    sequence: Sequence
    start: int
    stop: int


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    def __init__(
        self, *, num_blocks: int, max_sequences: int, prefill_tokens: int, shares_prefixes: bool = True
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.running: dict[Sequence, None] = {}  # Those that hold blocks.
        self.size = 0
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._shares_prefixes = shares_prefixes
        # Live work, and then background work. Each is by tenant, the longest unserved first.
        self._queues: tuple[dict[str, list[Sequence]], ...] = ({}, {})
        self._steps = 0
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        self._enqueue(sequence, self._steps + sequence.priority * STEPS_PER_PRIORITY)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Add a sequence that continues another, in its place and on its full blocks, if it has any."""
        self._enqueue(child, parent.order[0])
        whole, begun = divmod(parent.computed, BLOCK_TOKENS)
        child.blocks = self.pool.share(parent.blocks[:whole])
        child.digests = parent.digests.copy()
        child.published = parent.published
        child.computed = whole * BLOCK_TOKENS
        if begun and self.pool.free:
            child.blocks.append(self.pool.take())
            child.computed = parent.computed
        if child.blocks:
            self.running[child] = None

    def remove(self, sequence: Sequence) -> None:
        queues = self._queues[sequence.background]
        queue = queues[sequence.tenant]
        del queue[bisect_left(queue, sequence.order, key=_by_order)]
        self.size -= 1
        if not queue:
            del queues[sequence.tenant]
        elif sequence.blocks:
            queues[sequence.tenant] = queues.pop(sequence.tenant)  # It has had a turn.
        self._release(sequence)

    def schedule(self) -> list[Grant]:
        """Grant tokens in rank order, preempting from the tail. The caller must compute every grant."""
        self._steps += 1
        ranked = self._rank()
        for outranked in self.running.keys() - set(ranked):
            self._preempt(outranked)
        budget, scorable = self._prefill_tokens, SCORED_TOKENS
        spare = max(budget // (_SHARED_BACKGROUND_PART if self._queues[0] else _BACKGROUND_PART), 1)
        grants = []
        while ranked:
            sequence = ranked.popleft()
            decoding = sequence.generating and sequence.computed == len(sequence.tokens) - 1
            most = 1 if decoding else min(budget, scorable) if sequence.skip_cache else budget
            if (most := min(most, spare) if sequence.background else most) <= 0:
                continue
            if not self._reserve(sequence, ranked):
                break  # Going on would let short prompts starve this one.
            size = min(len(sequence.tokens) - sequence.computed, most)
            budget -= 0 if decoding else size
            scorable -= size * sequence.skip_cache
            spare -= size
            grants.append(Grant(sequence, sequence.computed, sequence.computed + size))
            sequence.computed += size
            self._publish(sequence)
        return grants

    def make_room(self, sequence: Sequence, guesses: int) -> int:
        """Take free blocks for guesses after a granted sequence's tokens. Returns how many fit."""
        needed = blocks_for(len(sequence.tokens) + guesses) - len(sequence.blocks)
        sequence.blocks += [self.pool.take() for _ in range(min(needed, self.pool.free))]
        return min(guesses, len(sequence.blocks) * BLOCK_TOKENS - len(sequence.tokens))

    def _enqueue(self, sequence: Sequence, arrival: int) -> None:
        sequence.order = (arrival, next(self._arrivals))
        insort(self._queues[sequence.background].setdefault(sequence.tenant, []), sequence, key=_by_order)
        self.size += 1

    def _rank(self) -> deque[Sequence]:
        """Take every tenant's first sequence, then every tenant's second, until the batch is full."""
        ranked: deque[Sequence] = deque()
        for queues in self._queues:
            turns = deque(map(iter, islice(queues.values(), self._max_sequences)))
            while turns and len(ranked) < self._max_sequences:
                if sequence := next(turn := turns.popleft(), None):
                    ranked.append(sequence)
                    turns.append(turn)
        return ranked

    def _reserve(self, sequence: Sequence, lower: deque[Sequence]) -> bool:
        """Get blocks for all known tokens, so that a prompt once begun is not stuck halfway."""
        admitting = not sequence.blocks
        if admitting:
            self._take_prefix(sequence)
        needed = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        while needed > self.pool.free and lower:
            if (victim := lower.pop()).blocks:
                self._preempt(victim)
        if needed > self.pool.free:
            if admitting:
                self._release(sequence)
            return False
        sequence.blocks += [self.pool.take() for _ in range(needed)]
        self.running[sequence] = None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _take_prefix(self, sequence: Sequence) -> None:
        # The last token is always computed, for its logits.
        for index in range(0 if sequence.skip_cache else (len(sequence.tokens) - 1) // BLOCK_TOKENS):
            if (block := self.pool.take_cached(sequence.digest(index))) is None:
                break
            sequence.blocks.append(block)
        sequence.published = len(sequence.blocks)
        sequence.computed = sequence.published * BLOCK_TOKENS

    def _publish(self, sequence: Sequence) -> None:
        # Before the step runs, so that requests that arrive together share their prefix.
        while self._shares_prefixes and sequence.published < sequence.computed // BLOCK_TOKENS:
            self.pool.publish(sequence.blocks[sequence.published], sequence.digest(sequence.published))
            sequence.published += 1

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self.running.pop(sequence, None)
        sequence.blocks, sequence.computed, sequence.published = [], 0, 0
