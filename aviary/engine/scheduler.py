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

from aviary.engine.blocks import BlockPool
from aviary.kernels.batch import BLOCK_TOKENS

# A priority moves a sequence's arrival by this many steps a level, so a low one waits but never starves.
STEPS_PER_PRIORITY = 1000

_by_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    tenant: str = ""
    cache_scope: str = ""
    priority: int = 0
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
    def __init__(self, *, num_blocks: int, max_sequences: int, prefill_tokens: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.running: dict[Sequence, None] = {}  # Those that hold blocks.
        self.size = 0
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._queues: dict[str, list[Sequence]] = {}  # By tenant, the longest unserved first.
        self._steps = 0
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        sequence.order = (self._steps + sequence.priority * STEPS_PER_PRIORITY, next(self._arrivals))
        insort(self._queues.setdefault(sequence.tenant, []), sequence, key=_by_order)
        self.size += 1

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.tenant]
        del queue[bisect_left(queue, sequence.order, key=_by_order)]
        self.size -= 1
        if not queue:
            del self._queues[sequence.tenant]
        elif sequence.blocks:
            self._queues[sequence.tenant] = self._queues.pop(sequence.tenant)  # It has had a turn.
        self._release(sequence)

    def schedule(self) -> list[Grant]:
        """Grant tokens in rank order, preempting from the tail. The caller must compute every grant."""
        self._steps += 1
        ranked = self._rank()
        for outranked in self.running.keys() - set(ranked):
            self._preempt(outranked)
        budget = self._prefill_tokens
        grants = []
        while ranked:
            sequence = ranked.popleft()
            decoding = sequence.generating and sequence.computed == len(sequence.tokens) - 1
            if not decoding and budget == 0:
                continue
            if not self._reserve(sequence, ranked):
                break  # Going on would let short prompts starve this one.
            size = 1 if decoding else min(len(sequence.tokens) - sequence.computed, budget)
            budget -= 0 if decoding else size
            grants.append(Grant(sequence, sequence.computed, sequence.computed + size))
            sequence.computed += size
            self._publish(sequence)
        return grants

    def make_room(self, sequence: Sequence, guesses: int) -> int:
        """Take free blocks for guesses after a granted sequence's tokens. Returns how many fit."""
        needed = blocks_for(len(sequence.tokens) + guesses) - len(sequence.blocks)
        sequence.blocks += [self.pool.take() for _ in range(min(needed, self.pool.free))]
        return min(guesses, len(sequence.blocks) * BLOCK_TOKENS - len(sequence.tokens))

    def _rank(self) -> deque[Sequence]:
        """Take every tenant's first sequence, then every tenant's second, until the batch is full."""
        ranked: deque[Sequence] = deque()
        turns = deque(map(iter, islice(self._queues.values(), self._max_sequences)))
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
        while sequence.published < sequence.computed // BLOCK_TOKENS:
            self.pool.publish(sequence.blocks[sequence.published], sequence.digest(sequence.published))
            sequence.published += 1

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self.running.pop(sequence, None)
        sequence.blocks, sequence.computed, sequence.published = [], 0, 0
