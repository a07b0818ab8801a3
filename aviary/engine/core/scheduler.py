"""Decides which tokens each step computes. Pure: no tensors, clock or I/O.

There is no prefill or decode phase. Each sequence's computed tokens catch up with its known
tokens, which makes chunked prefill, prefix hits, preemption and resuming one case.
"""

from collections import deque
from operator import attrgetter

from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.queue import FairQueue
from aviary.engine.core.sequence import Sequence
from aviary.kernels.batch import BLOCK_TOKENS

SCORED_TOKENS = 256  # The most prompt tokens that get logits in one step, which bounds their buffer.
# Background work gets the prefill quota divided by these. Alone it gets more, but a live request that arrives
# still waits only for a short step. Beside live requests it gets only rows that cost nearly nothing.
BACKGROUND_PART, _SHARED_BACKGROUND_PART = 8, 32
# A new prompt that needs over 1/_LARGE_PART of the cache waits, up to MAX_HELD_S, rather than evict
# conversations that are about to come back. Otherwise they would all evict each other in turn.
_LARGE_PART, MAX_HELD_S = 32, 120.0

ScheduledTokens = tuple[Sequence, int, int]  # A sequence, and the start and stop positions to compute.


class Scheduler:
    """A continuous-batching scheduler, with chunked prefill, preemption and fairness between tenants."""

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        max_sequences: int,
        prefill_tokens: int,
        shared_prefill_tokens: int = 0,
        holds_back: bool = True,
    ) -> None:
        """Create an empty scheduler. `prefill_tokens` is the prefill budget of one step.

        `shared_prefill_tokens`, if set, is the budget for a step in which live requests also decode.
        `holds_back` delays large new prompts that would evict conversations which wait for a tool's result.
        """
        self.cache, self._holds_back = cache, holds_back
        self.running: set[Sequence] = set()  # The sequences that hold blocks.
        self.preemptions = 0
        self._prefill_tokens, self._shared_prefill_tokens = prefill_tokens, shared_prefill_tokens
        self._queue: FairQueue[Sequence] = FairQueue(max_sequences)
        self._blocked: set[Sequence] = set()  # The sequences that the last step had no blocks for.
        self._held_since: dict[Sequence, float] = {}

    @property
    def size(self) -> int:
        """The number of sequences, running or waiting."""
        return len(self._queue)

    def set_time(self, now: float) -> None:
        """Set the time, in seconds, by which the KV cache ages idle blocks and waits for tool results."""
        self.cache.pool.now = now

    def add(self, sequence: Sequence, index: int = 0) -> None:
        """Queue a sequence. `index` is its place among the jobs of its request."""
        self._queue.add(sequence, sequence.tenant, sequence.priority, sequence.background, index)
        self.cache.note_arrival(sequence)

    def fork(self, parent: Sequence, child: Sequence, beside: Sequence) -> None:
        """Add a child beam that continues `parent` on its blocks, in the queue position of `beside`."""
        self._queue.add_beside(child, beside)
        self.cache.fork(parent, child)
        if child.id:
            self.running.add(child)

    def remove(self, sequence: Sequence) -> None:
        """Drop a finished or aborted sequence from the queue, and free its blocks."""
        self._queue.remove(sequence, had_turn=bool(sequence.id))
        self._held_since.pop(sequence, None)
        self.cache.awaited.settle(sequence, has_started=False)
        self._release(sequence)

    def schedule(self) -> list[ScheduledTokens]:
        """Choose the next step's tokens, allocate their blocks, and return each sequence with its range.

        They count as computed from now on, so the caller must compute all of them. Sequences are served in
        rank order, and the lowest ranked are preempted when blocks run short.
        """
        if self.cache.states:
            self.cache.states.settle()
        ranked = deque(self._queue.next_batch())
        for outranked in sorted(self.running.difference(ranked), key=attrgetter("id")):
            self._preempt(outranked)
        if self._holds_back and self.cache.awaited and not self.running.issuperset(ranked):
            ranked = self._without_held(ranked)
        prompts = {each: None for each in ranked if not each.is_decoding}
        budget = self._prefill_tokens
        # Sequences that decode in this step wait for its prefill, which is kept short if one is watched.
        if prompts and any(each not in prompts and each.is_watched for each in ranked):
            budget = self._shared_prefill_tokens or budget
        shares = self._share_prefill(list(prompts), budget)
        promised, scorable = sum(shares.values()), SCORED_TOKENS
        part = _SHARED_BACKGROUND_PART if self._queue.has_live_work else BACKGROUND_PART
        background_budget = max(self._prefill_tokens // part, 1)
        blocked_before, self._blocked = self._blocked, set()
        scheduled = []
        while ranked:
            sequence = ranked.popleft()
            if sequence.background and background_budget <= 0:
                continue
            if sequence not in prompts:
                if sequence.computed >= sequence.capacity and not self._reserve(sequence, ranked, 1):
                    continue
                size = 1
            else:
                promised -= shares.get(sequence, 0)
                limit = min(budget - promised, background_budget if sequence.background else budget)
                limit = min(limit, scorable) if sequence.skip_cache else limit
                if limit <= 0 and sequence not in blocked_before:
                    continue
                if not self._reserve(
                    sequence, ranked, self._prefill_tokens + max(map(len, sequence.whole_runs), default=0)
                ):
                    continue
                if (size := min(sequence.length - sequence.computed, limit)) <= 0:
                    continue
                end = sequence.computed + size  # One sequence in a step may pass the quota, to end an image.
                size += next((run.stop - end for run in sequence.whole_runs if run.start < end < run.stop), 0)
                budget -= size
                scorable -= size * sequence.skip_cache
            background_budget -= size
            start = sequence.computed
            sequence.computed = stop = start + size
            scheduled.append((sequence, start, stop))
            if stop // BLOCK_TOKENS > sequence.published:
                self.cache.publish(sequence)
        return scheduled

    def _without_held(self, ranked: deque[Sequence]) -> deque[Sequence]:
        """Return `ranked` without the large new prompts that should wait, to spare pinned KV blocks.

        Those blocks belong to conversations whose tool result is due soon. A prompt waits `MAX_HELD_S` at
        most, and a tenant with nothing else to run keeps its first.
        """
        pool, spare = self.cache.pool, self.cache.awaited.spare_blocks()
        held: set[Sequence] = set()
        for sequence in ranked:
            blocks = self._cold_blocks(sequence)
            would_evict = blocks > max(spare, pool.size // _LARGE_PART)
            if would_evict and pool.now - self._held_since.setdefault(sequence, pool.now) < MAX_HELD_S:
                held.add(sequence)
            else:
                spare -= blocks
        busy = {(sequence.tenant, sequence.background) for sequence in ranked if sequence not in held}
        admitted: deque[Sequence] = deque()
        for sequence in ranked:
            if sequence not in held or (sequence.tenant, sequence.background) not in busy:
                admitted.append(sequence)
                busy.add((sequence.tenant, sequence.background))
        return admitted

    def _cold_blocks(self, sequence: Sequence) -> int:
        """Return how many KV blocks a new prompt needs, or 0 if it has run before or is half cached."""
        if sequence.cached_tokens is not None or self.cache.has_prefix(sequence, len(sequence.tokens) // 2):
            return 0
        return sum(self.cache.blocks_wanted(sequence, self._prefill_tokens))

    def _share_prefill(self, prompts: list[Sequence], quota: int) -> dict[Sequence, int]:
        """Divide a step's `quota` of prefill tokens among prompts, and return the tokens reserved for each.

        Short prompts get up to half. Each tenant's first long prompt gets an equal part of the rest: a part
        for its second would compute their common prefix twice. What is not reserved goes out in queue order.
        """
        shares: dict[Sequence, int] = {}
        longs: dict[str, tuple[int, Sequence]] = {}
        left, for_short = quota, quota // 2
        for sequence in prompts if len(prompts) > 1 else ():
            remaining = sequence.length - sequence.computed
            if sequence.background or sequence in self._blocked or not remaining:
                continue
            if not sequence.id and 0 < for_short < remaining:
                is_nearly_cached = self.cache.has_prefix(sequence, remaining - for_short)
                remaining = for_short if is_nearly_cached else remaining
            if remaining <= for_short:
                shares[sequence] = remaining
                left, for_short = left - remaining, for_short - remaining
            else:
                longs.setdefault(sequence.tenant, (remaining, sequence))
        shortest_first = sorted(longs.values(), key=lambda each: each[0])
        for done, (remaining, sequence) in enumerate(shortest_first):
            shares[sequence] = min(remaining, -(-left // (len(longs) - done)))
            left -= shares[sequence]
        return shares

    def _reserve(self, sequence: Sequence, lower: deque[Sequence], chunk: int) -> bool:
        """Allocate a sequence's KV blocks, and return whether it got them and so is now running.

        A new sequence starts from its cached prefix. Lower-ranked ones are preempted from the end of `lower`,
        but only if that frees enough. `chunk` is the most tokens that it computes in one step.
        """
        cache, admitting = self.cache, not sequence.id
        if admitting and self._blocked and sum(cache.blocks_wanted(sequence, chunk)) > cache.pool.free:
            # It may overtake a blocked sequence only by using free blocks, which that one can preempt.
            return False
        if admitting:
            cache.take_prefix(sequence)
        else:
            cache.free_outside_window(sequence)
        needed = sum(wanted := cache.blocks_wanted(sequence, chunk))
        if needed > cache.pool.free and not cache.freed_by(lower, needed - cache.pool.free):
            self._blocked.add(sequence)
            if admitting:
                cache.release(sequence)
            return False
        while needed > cache.pool.free:
            if (victim := lower.pop()).id:
                self._preempt(victim)
        cache.awaited.settle(sequence, has_started=True)
        cache.allocate(sequence, wanted)
        self.running.add(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Free a running sequence's blocks. It stays queued, and is recomputed later."""
        self.preemptions += 1
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Free a sequence's blocks, and take it out of the running set."""
        self.cache.release(sequence)
        self.running.discard(sequence)
