"""The KV cache manager: allocation, prefix lookup and eviction, for every kind of layer."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import count

from cachetools import LRUCache

from aviary.engine.core.awaited import AwaitedTurns
from aviary.engine.core.blocks import BlockPool
from aviary.engine.core.sequence import STRETCH_BLOCKS, Sequence
from aviary.engine.core.states import StateCache
from aviary.engine.plan import CacheChanges, Slot
from aviary.kernels.batch import BLOCK_TOKENS, blocks_for
from aviary.modeling.cache_layout import CacheSpec


class KVCacheManager:
    """Allocates sequences' KV blocks and recurrent states, and looks up cached prefixes."""

    def __init__(
        self,
        num_blocks: int,
        groups: tuple[CacheSpec, ...] = (CacheSpec(),),
        *,
        shares_prefixes: bool = True,
        state_slots: int = 0,
    ) -> None:
        self.pool, self.groups = BlockPool(num_blocks), groups
        self.awaited = AwaitedTurns(self.pool)
        self.states = StateCache(state_slots) if state_slots else None
        self._shares_prefixes = shares_prefixes
        self._ids = count(1)
        # The digests of twice the tokens that the pool holds. Their keys cover the scope, as they do.
        self._known_digests: LRUCache[bytes, list[bytes]] = LRUCache(2 * num_blocks // STRETCH_BLOCKS + 1)
        self._changes = CacheChanges()
        # Loads a prefix, up to a number of blocks, from the tiers behind this cache, if there are any.
        self.restore: Callable[[Sequence, int], None] = lambda *_: None

    @property
    def imports(self) -> dict[Slot, bytes]:
        """The contents that the next step must write into slots."""
        return self._changes.imports

    @property
    def tokens_in_use(self) -> int:
        """The cache's use in tokens, where a token counts in full if every layer keeps it."""
        return self.pool.in_use * BLOCK_TOKENS // len(self.groups)

    def take_changes(self) -> CacheChanges:
        """Return and clear the block table changes that the next plan must carry to the runners."""
        changes, self._changes = self._changes, CacheChanges()
        return changes

    def expect_next_turn(self, sequence: Sequence, prompt_tokens: int) -> None:
        """Protect a sequence's blocks from eviction for a while. Call this before it is released."""
        self.awaited.add(sequence, list(self._held(sequence)), prompt_tokens)

    def note_arrival(self, sequence: Sequence) -> None:
        if self.awaited:
            sequence.recall_digests(self._known_digests)
            self.awaited.claim(sequence)

    def find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """Return the length in blocks of the usable cached prefix, and of the cached KV blocks alone.

        The first is shorter when no recurrent state was kept at the end of the second.
        """
        sequence.recall_digests(self._known_digests)
        hit = shared = self.longest_hit(sequence, self._most_cached(sequence), self._has)
        while self.states and (lower := self.states.cached_up_to(sequence, hit)) < hit:
            hit = self.longest_hit(sequence, lower, self._has)
        return hit, shared

    def take_prefix(self, sequence: Sequence) -> None:
        """Start a sequence on the longest prefix that every group has."""
        sequence.recall_digests(self._known_digests)
        self.restore(sequence, self._most_cached(sequence))
        hit, shared = self.find_prefix(sequence)
        if self.states:
            self.states.take_prefix(sequence, hit, shared)
        sequence.passed = [spec.first_block(hit * BLOCK_TOKENS) for spec in self.groups]
        sequence.tables = [
            [0] * first + [self.pool.find((group, sequence.digest(at))) or 0 for at in range(first, hit)]
            for group, first in enumerate(sequence.passed)
        ]
        self.pool.share(self._held(sequence))
        sequence.published, sequence.computed = hit, hit * BLOCK_TOKENS

    def has_prefix(self, sequence: Sequence, tokens: int) -> bool:
        """Guess whether a sequence's first `tokens` tokens are cached, by looking at their last block."""
        last = blocks_for(tokens) - 1
        if sequence.skip_cache or not 0 <= last < len(sequence.tokens) // BLOCK_TOKENS:
            return False
        sequence.recall_digests(self._known_digests)
        return self.pool.find((0, sequence.digest(last))) is not None

    def blocks_wanted(self, sequence: Sequence, chunk: int) -> list[int]:
        """Return how many more blocks each group needs for all of a sequence's known tokens.

        A sliding window needs only itself and a `chunk`. Reserving all of it keeps a prompt from sticking
        halfway.
        """
        length, tables = sequence.length, sequence.tables or [[]] * len(self.groups)
        return [
            max(blocks_for(int(min(length, spec.reach(sequence.computed) + chunk))) - len(table), 0)
            for spec, table in zip(self.groups, tables, strict=True)
        ]

    def allocate(self, sequence: Sequence, wanted: list[int]) -> None:
        """Append `wanted` new blocks to each group's block table, and give a new sequence its id."""
        is_new, sequence.id = not sequence.id, sequence.id or next(self._ids)
        for group, (table, blocks) in enumerate(zip(sequence.tables, wanted, strict=True)):
            first = sequence.passed[group] if is_new else len(table)
            table += [self.pool.take() for _ in range(blocks)]
            if first < len(table):
                self._changes.tables.append((sequence.id, group, first, table[first:]))
        sequence.room = min(map(len, sequence.tables)) * BLOCK_TOKENS

    def make_room(self, sequence: Sequence, drafts: int) -> int:
        """Allocate free blocks for `drafts` more tokens of a sequence. Return how many of them fit."""
        if (length := len(sequence.tokens) + drafts) > sequence.room:
            wanted = [max(blocks_for(length) - len(table), 0) for table in sequence.tables]
            if sum(wanted) <= self.pool.free:
                self.allocate(sequence, wanted)
        return min(drafts, sequence.room - len(sequence.tokens))

    def keep_accepted(self, sequence: Sequence) -> None:
        """Add blocks filled by accepted drafts to the prefix cache, and free those outside a window."""
        self.publish(sequence)
        self.free_outside_window(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Add to the prefix cache the blocks that will be full once the step being planned has run.

        A layer writes the whole batch before it reads, so requests that come together share their prefix.
        """
        full = min(sequence.computed, len(sequence.tokens)) // BLOCK_TOKENS
        for index in range(sequence.published, full) if self._shares_prefixes else ():
            for group, table in enumerate(sequence.tables):
                self.pool.publish(table[index], (group, sequence.digest(index)))
        sequence.published = full

    def free_outside_window(self, sequence: Sequence) -> None:
        """Release the blocks that have left a sequence's sliding windows. They stay cached."""
        for group, spec in enumerate(self.groups):
            first = min(spec.first_block(sequence.computed), sequence.published)
            if first > sequence.passed[group]:
                self.pool.release(sequence.tables[group][sequence.passed[group] : first])
                sequence.passed[group] = first

    def freed_by(self, sequences: Collection[Sequence], at_least: int) -> bool:
        """Return whether releasing all these sequences would free `at_least` blocks."""
        held = sum(sum(map(len, each.tables)) - sum(each.passed) for each in sequences)
        blocks = (block for each in sequences for block in self._held(each))
        return held >= at_least and self.pool.freed_by(blocks) >= at_least

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Share a parent beam's full blocks with its child, and copy its partial block if there is room.

        A child that cannot continue from them is left with none, and is recomputed.
        """
        if not parent.id:
            return
        whole, begun = divmod(parent.computed, BLOCK_TOKENS)
        copies = bool(begun) and self.pool.free >= len(self.groups)
        # Without the copy, it goes back to tokens whose window the parent may have passed.
        child.computed = parent.computed if copies else whole * BLOCK_TOKENS
        firsts = zip(self.groups, parent.passed, strict=True)
        has_state = not self.states or child.computed == parent.computed
        needs_freed_blocks = any(spec.first_block(child.computed) < passed for spec, passed in firsts)
        if not child.computed or not has_state or needs_freed_blocks:
            child.computed = 0
            return
        child.tables, child.passed = [table[:whole] for table in parent.tables], parent.passed.copy()
        child.published = parent.published
        self.pool.share(self._held(child))
        if self.states:
            self.states.fork(parent, child)
        self.allocate(child, [copies] * len(self.groups))
        self._changes.forks.append((parent.id, child.id))
        for own, theirs in zip(child.tables, parent.tables, strict=True) if copies else ():
            self._changes.copies[own[whole]] = theirs[whole]
            self.imports.pop(Slot(own[whole], False), None)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(list(self._held(sequence)))
        if self.states:
            self.states.release(sequence)
        if sequence.id:
            self._changes.released.append(sequence.id)
        sequence.tables, sequence.passed = [], []
        sequence.id = sequence.room = sequence.computed = sequence.published = 0

    @staticmethod
    def _held(sequence: Sequence) -> Iterator[int]:
        for table, passed in zip(sequence.tables, sequence.passed, strict=True):
            yield from table[passed:]

    @staticmethod
    def _most_cached(sequence: Sequence) -> int:
        """Return the most blocks that may come from the cache. The last token must be computed for logits."""
        return 0 if sequence.skip_cache else (len(sequence.tokens) - 1) // BLOCK_TOKENS

    def _has(self, group: int, digest: bytes) -> bool:
        return self.pool.find((group, digest)) is not None

    def longest_hit(self, sequence: Sequence, hit: int, has: Callable[[int, bytes], bool]) -> int:
        """Return the length in blocks, up to `hit`, of the longest prefix that every group has.

        `has` tells whether a group has the block with a given hash.
        """
        while True:
            before = hit
            for group, spec in enumerate(self.groups):
                hit = self._cached_up_to(sequence, spec, hit, partial(has, group))
            if hit == before or len(self.groups) == 1:
                return hit

    @staticmethod
    def _cached_up_to(sequence: Sequence, spec: CacheSpec, most: int, has: Callable[[bytes], bool]) -> int:
        """Return the longest prefix, up to `most` blocks, for which one group has all that it reads."""

        def is_missing(index: int) -> bool:
            return not has(sequence.digest(index))

        if not spec.window:
            return next(filter(is_missing, range(most)), most)
        for index in reversed(range(most)):
            if index < spec.first_block(most * BLOCK_TOKENS):
                break
            most = index if is_missing(index) else most
        return most
