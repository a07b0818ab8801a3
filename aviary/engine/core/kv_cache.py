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
        """Create a pool of `num_blocks`, shared by the `groups` of layers, each with its own block table.

        `shares_prefixes` turns prefix caching on. `state_slots` is the number of recurrent states, if any.
        """
        self.pool, self.groups = BlockPool(num_blocks), groups
        self.awaited = AwaitedTurns(self.pool)
        self.states = StateCache(state_slots) if state_slots else None
        self._shares_prefixes = shares_prefixes
        self._ids = count(1)
        # Memoized block hashes, for twice the tokens that the pool holds. Like them, a key covers the scope.
        self._known_digests: LRUCache[bytes, list[bytes]] = LRUCache(2 * num_blocks // STRETCH_BLOCKS + 1)
        self._changes = CacheChanges()
        # Loads a prefix, up to a number of blocks, from the tiers behind this cache, if there are any.
        self.restore: Callable[[Sequence, int], None] = lambda *_: None

    @property
    def imports(self) -> dict[Slot, bytes]:
        """The KV blocks and states, received or restored, that the next step must write to the device."""
        return self._changes.imports

    @property
    def tokens_in_use(self) -> int:
        """The number of token slots that sequences hold, averaged over the groups of layers."""
        return self.pool.in_use * BLOCK_TOKENS // len(self.groups)

    def take_changes(self) -> CacheChanges:
        """Return and clear the block table changes that the next plan must carry to the runners."""
        changes, self._changes = self._changes, CacheChanges()
        return changes

    def expect_next_turn(self, sequence: Sequence, prompt_tokens: int) -> None:
        """Pin the blocks of a sequence that ended in a tool call, so that its next turn finds them cached.

        Call this before the sequence is released.
        """
        self.awaited.add(sequence, list(self._held_blocks(sequence)), prompt_tokens)

    def note_arrival(self, sequence: Sequence) -> None:
        """If a new sequence continues a turn that ended in a tool call, reserve its pinned blocks."""
        if self.awaited:
            sequence.recall_digests(self._known_digests)
            self.awaited.claim(sequence)

    def find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """Return a sequence's prefix cache hit in blocks, as (reusable length, length that has KV blocks).

        They differ only in a model with recurrent layers, which can resume only where a state was cached too.
        """
        sequence.recall_digests(self._known_digests)
        hit = shared = self.longest_hit(sequence, self._max_cached_blocks(sequence), self._is_cached)
        while self.states and (lower := self.states.cached_up_to(sequence, hit)) < hit:
            hit = self.longest_hit(sequence, lower, self._is_cached)
        return hit, shared

    def take_prefix(self, sequence: Sequence) -> None:
        """Start a sequence on its longest cached prefix: share those blocks, and mark them as computed.

        Blocks that were offloaded to host memory or disk are loaded back first.
        """
        sequence.recall_digests(self._known_digests)
        self.restore(sequence, self._max_cached_blocks(sequence))
        hit, shared = self.find_prefix(sequence)
        if self.states:
            self.states.take_prefix(sequence, hit, shared)
        sequence.passed = [spec.first_block(hit * BLOCK_TOKENS) for spec in self.groups]
        sequence.tables = [
            [0] * first + [self.pool.find((group, sequence.digest(at))) or 0 for at in range(first, hit)]
            for group, first in enumerate(sequence.passed)
        ]
        self.pool.share(self._held_blocks(sequence))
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

        A sliding-window group needs only its window and one prefill `chunk`. The whole prompt is reserved at
        once, so that it cannot get stuck halfway.
        """
        length, tables = sequence.length, sequence.tables or [[]] * len(self.groups)
        return [
            max(blocks_for(int(min(length, spec.reach(sequence.computed) + chunk))) - len(table), 0)
            for spec, table in zip(self.groups, tables, strict=True)
        ]

    def allocate(self, sequence: Sequence, wanted: list[int]) -> None:
        """Append `wanted` new blocks to each group's block table, and give a new sequence its id.

        The caller must check that enough are free. The change reaches the runners through `take_changes`.
        """
        is_new, sequence.id = not sequence.id, sequence.id or next(self._ids)
        for group, (table, blocks) in enumerate(zip(sequence.tables, wanted, strict=True)):
            first = sequence.passed[group] if is_new else len(table)
            table += [self.pool.take() for _ in range(blocks)]
            if first < len(table):
                self._changes.tables.append((sequence.id, group, first, table[first:]))
        sequence.capacity = min(map(len, sequence.tables)) * BLOCK_TOKENS

    def allocate_for_drafts(self, sequence: Sequence, drafts: int) -> int:
        """Allocate blocks for `drafts` more tokens if enough are free. Return how many of the tokens fit."""
        if (length := len(sequence.tokens) + drafts) > sequence.capacity:
            wanted = [max(blocks_for(length) - len(table), 0) for table in sequence.tables]
            if sum(wanted) <= self.pool.free:
                self.allocate(sequence, wanted)
        return min(drafts, sequence.capacity - len(sequence.tokens))

    def commit_accepted(self, sequence: Sequence) -> None:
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
        held = sum(sum(map(len, sequence.tables)) - sum(sequence.passed) for sequence in sequences)
        blocks = (block for sequence in sequences for block in self._held_blocks(sequence))
        return held >= at_least and self.pool.freed_by(blocks) >= at_least

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Share a parent beam's full blocks with its child, and copy its partial block if there is room.

        A child that cannot continue from them is left with none, and is recomputed.
        """
        if not parent.id:
            return
        full_blocks, partial_tokens = divmod(parent.computed, BLOCK_TOKENS)
        copies = bool(partial_tokens) and self.pool.free >= len(self.groups)
        # Without the copy, it goes back to tokens whose window the parent may have passed.
        child.computed = parent.computed if copies else full_blocks * BLOCK_TOKENS
        firsts = zip(self.groups, parent.passed, strict=True)
        has_state = not self.states or child.computed == parent.computed
        needs_freed_blocks = any(spec.first_block(child.computed) < passed for spec, passed in firsts)
        if not child.computed or not has_state or needs_freed_blocks:
            child.computed = 0
            return
        child.tables, child.passed = [table[:full_blocks] for table in parent.tables], parent.passed.copy()
        child.published = parent.published
        self.pool.share(self._held_blocks(child))
        if self.states:
            self.states.fork(parent, child)
        self.allocate(child, [copies] * len(self.groups))
        self._changes.forks.append((parent.id, child.id))
        for child_table, parent_table in zip(child.tables, parent.tables, strict=True) if copies else ():
            self._changes.copies[child_table[full_blocks]] = parent_table[full_blocks]
            self.imports.pop(Slot(child_table[full_blocks], False), None)

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and states, and reset it to uncomputed. Its full blocks stay cached."""
        self.pool.release(list(self._held_blocks(sequence)))
        if self.states:
            self.states.release(sequence)
        if sequence.id:
            self._changes.released.append(sequence.id)
        sequence.tables, sequence.passed = [], []
        sequence.id = sequence.capacity = sequence.computed = sequence.published = 0

    @staticmethod
    def _held_blocks(sequence: Sequence) -> Iterator[int]:
        """Yield the blocks to which a sequence holds a reference, in all groups."""
        for table, passed in zip(sequence.tables, sequence.passed, strict=True):
            yield from table[passed:]

    @staticmethod
    def _max_cached_blocks(sequence: Sequence) -> int:
        """Return the most blocks that may come from the cache. The last token must be computed for logits."""
        return 0 if sequence.skip_cache else (len(sequence.tokens) - 1) // BLOCK_TOKENS

    def _is_cached(self, group: int, digest: bytes) -> bool:
        """Return whether a group's block with this hash is in the prefix cache."""
        return self.pool.find((group, digest)) is not None

    def longest_hit(self, sequence: Sequence, hit: int, has: Callable[[int, bytes], bool]) -> int:
        """Return the longest cached prefix in blocks, at most `hit`, that every group of layers can reuse.

        `has(group, digest)` tells whether a group's block with that hash is available.
        """
        while True:
            before = hit
            for group, spec in enumerate(self.groups):
                hit = self._cached_up_to(sequence, spec, hit, partial(has, group))
            if hit == before or len(self.groups) == 1:
                return hit

    @staticmethod
    def _cached_up_to(sequence: Sequence, spec: CacheSpec, limit: int, has: Callable[[bytes], bool]) -> int:
        """Return the longest cached prefix in blocks, at most `limit`, that one group of layers can reuse.

        `has` tells whether a block hash is cached. A sliding-window group needs only the blocks in its
        window.
        """

        def is_missing(index: int) -> bool:
            """Return whether the group lacks the sequence's block at this index."""
            return not has(sequence.digest(index))

        if not spec.window:
            return next(filter(is_missing, range(limit)), limit)
        for index in reversed(range(limit)):
            if index < spec.first_block(limit * BLOCK_TOKENS):
                break
            limit = index if is_missing(index) else limit
        return limit
