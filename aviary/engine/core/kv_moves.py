"""Moves complete KV blocks and recurrent states out of the cache and into it, by their hashes.

They go to the tiers behind the cache, and from a prefill group to the group that decodes.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from aviary.engine.core.blocks import BlockPool
from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.sequence import Sequence
from aviary.engine.plan import Slot
from aviary.engine.tiers.store import TieredStore
from aviary.kernels.batch import BLOCK_TOKENS

_STATE = 255  # The group number that marks a recurrent state.
_READ_AT_ONCE = 32


class BlockName(NamedTuple):
    """Identifies a KV block or a recurrent state by its group of layers and its prefix hash."""

    group: int
    digest: bytes

    @property
    def key(self) -> bytes:
        """The group number and the prefix hash as bytes, under which the block is stored and sent."""
        return bytes([self.group]) + self.digest


Moved = list[tuple[bytes, bytes]]  # Keys, each with its content.


class KVMover:
    """Exports, imports, offloads and restores the blocks of one KV cache."""

    def __init__(
        self, cache: KVCacheManager, read: Callable[[list[Slot]], list[bytes]], store: TieredStore | None
    ) -> None:
        """Hook into the cache, so that evicted blocks go to `store` and prefixes are restored from it.

        `read` returns slots' contents, and must see all that the steps begun so far have written.
        """
        self._cache, self._read_slots, self.store = cache, read, store
        self._evicted: list[tuple[BlockName, Slot]] = []
        self.received = self.restored = 0
        if store:
            cache.pool.on_eviction = partial(self._note_eviction, False)
            cache.restore = self._restore
        if store and cache.states:
            cache.states.pool.on_eviction = partial(self._note_eviction, True)

    def export(self, sequence: Sequence, first: int) -> Moved:
        """Return the keys and contents of a sequence's full blocks from `first` on, and of any final state.

        Call this between steps.
        """
        found = list(self._full_blocks(sequence, first))
        if (state := sequence.states.get(len(sequence.tokens))) is not None:
            found.append((BlockName(_STATE, sequence.digest(sequence.published - 1)), Slot(state, True)))
        return [
            (name.key, content)
            for (name, _), content in zip(found, self._read([slot for _, slot in found]), strict=True)
        ]

    def receive(self, moved: Moved) -> None:
        """Put imported blocks in the prefix cache, as if a finished request had left them.

        One that is cached already, or that finds no free block, is skipped. The next step writes the rest.
        """
        for key, content in moved:
            pool, digest = self._pool_of(name := BlockName(key[0], key[1:]))
            if pool.find(digest) is None and pool.free:
                pool.release([self._import(name, content)])
                self.received += 1

    def save_finished(self, sequence: Sequence) -> None:
        """Offer a finished sequence's blocks to the disk tier. Call between steps, before it is released."""
        if not (self.store and self.store.disk and sequence.id):
            return
        found = list(self._full_blocks(sequence, 0))
        if states := self._cache.states:
            names = (
                BlockName(_STATE, sequence.digest(at - 1))
                for at in sequence.landmarks
                if 0 < at <= sequence.published
            )
            found += [
                (name, Slot(slot, True))
                for name in names
                if (slot := states.pool.find(name.digest)) is not None
            ]
        # Tail first, since old files are evicted first and a tail needs its head.
        self._save(found[::-1], is_evicted=False)

    def save_evicted(self) -> None:
        """Offload newly evicted blocks to host memory and disk. Call before the step that overwrites them."""
        evicted, self._evicted = self._evicted, []
        self._save(evicted, is_evicted=True)

    def _save(self, found: list[tuple[BlockName, Slot]], *, is_evicted: bool) -> None:
        """Read blocks from the device, a few at a time, and offload those that the store lacks.

        They go to disk, and to host memory too if `is_evicted`.
        """
        if not (store := self.store):
            return
        for first in range(0, len(found), _READ_AT_ONCE):
            some = [
                (name.key, slot)
                for name, slot in found[first : first + _READ_AT_ONCE]
                if store.wants(name.key, is_evicted=is_evicted)
            ]
            slots = [slot for _, slot in some]
            # An evicted slot may already be the target of an import, so read what the runner has.
            contents = self._read_slots(slots) if is_evicted and slots else self._read(slots)
            for (key, _), content in zip(some, contents, strict=True):
                store.put(key, content, is_evicted=is_evicted)

    def _read(self, slots: list[Slot]) -> list[bytes]:
        """Return the bytes of KV blocks or states, from the device or from imports not yet written to it."""
        waiting = self._cache.imports
        there = [slot for slot in slots if slot not in waiting]
        found = iter(self._read_slots(there) if there else ())
        return [waiting.get(slot) or next(found) for slot in slots]

    def _note_eviction(self, is_state: bool, block: int, digest: Hashable) -> None:
        """Queue an evicted block for offloading, or offload it now if it never reached the device."""
        name, slot = BlockName(_STATE, digest) if is_state else BlockName(*digest), Slot(block, is_state)  # type: ignore[arg-type,misc]
        if (content := self._cache.imports.pop(slot, None)) is None:
            self._evicted.append((name, slot))
        elif self.store:  # It never reached the runner.
            self.store.put(name.key, content, is_evicted=True)

    def _full_blocks(self, sequence: Sequence, first: int) -> Iterator[tuple[BlockName, Slot]]:
        """Yield the names and slots of a sequence's full blocks from `first` on that are still cached."""
        for index in range(first, sequence.published):
            for group, table in enumerate(sequence.tables):
                name = BlockName(group, sequence.digest(index))
                # A block that a window has passed stays cached for a while.
                block = table[index] if index >= sequence.passed[group] else self._cache.pool.find(name)
                if block is not None:
                    yield name, Slot(block, False)

    def _pool_of(self, name: BlockName) -> tuple[BlockPool, Hashable]:
        """Return the pool, of KV blocks or of states, that a name belongs to, and its hash there."""
        if name.group != _STATE:
            return self._cache.pool, name
        assert self._cache.states
        return self._cache.states.pool, name.digest

    def _import(self, name: BlockName, content: bytes) -> int:
        """Allocate and publish a block, which the next step fills with `content`. Return its number.

        The caller holds it, and must release it.
        """
        pool, digest = self._pool_of(name)
        pool.publish(block := pool.take(), digest)
        self._cache.imports[Slot(block, name.group == _STATE)] = content
        return block

    def _find(self, name: BlockName) -> int | None:
        """Return the number of the cached block or state with this name, or None."""
        pool, digest = self._pool_of(name)
        return pool.find(digest)

    def _restore(self, sequence: Sequence, limit: int) -> None:
        """Load a sequence's longest offloaded prefix from host memory or disk into the KV cache.

        The prefix has at most `limit` blocks. If a stored block is damaged, a shorter prefix is tried.
        """
        self.save_evicted()
        while (hit := self._longest_available(sequence, limit)) and not self._fetch(
            self._names(sequence, hit)
        ):
            limit = hit - 1

    def _longest_available(self, sequence: Sequence, limit: int) -> int:
        """Return the longest prefix in blocks, at most `limit`, found in the cache, host memory or disk."""

        def has(group: int, digest: bytes) -> bool:
            """Return whether the cache or a tier has a group's block with this hash."""
            assert self.store
            return self._find(name := BlockName(group, digest)) is not None or self.store.has(name.key)

        hit = self._cache.longest_hit(sequence, limit, has)
        while self._cache.states and hit and not has(_STATE, sequence.digest(hit - 1)):
            lower = next((at for at in range(hit - 1, 0, -1) if has(_STATE, sequence.digest(at - 1))), 0)
            hit = self._cache.longest_hit(sequence, lower, has)
        return hit

    def _names(self, sequence: Sequence, hit: int) -> list[BlockName]:
        """List the blocks, and any recurrent state, that a prefix hit of `hit` blocks needs."""
        firsts = [spec.first_block(hit * BLOCK_TOKENS) for spec in self._cache.groups]
        names = [
            BlockName(group, sequence.digest(at))
            for at in range(hit)
            for group, first in enumerate(firsts)
            if at >= first
        ]
        return [*names, BlockName(_STATE, sequence.digest(hit - 1))] if self._cache.states else names

    def _fetch(self, names: Iterable[BlockName]) -> bool:
        """Load the named blocks that the KV cache lacks from host memory or disk.

        Return False only if one cannot be read. If they do not all fit, load none and return True, since the
        prompt must wait anyway.
        """
        assert self.store
        blocks = {name: self._find(name) for name in names}
        held = [(self._pool_of(name)[0], block) for name, block in blocks.items() if block is not None]
        missing = [name for name, block in blocks.items() if block is None]
        for pool, block in held:  # Pinned, so that the imports do not evict them.
            pool.share([block])
        try:
            pools = [self._pool_of(name)[0] for name in missing]
            if any(pools.count(pool) > pool.free for pool in set(pools)):
                return True
            for name, pool in zip(missing, pools, strict=True):
                if (content := self.store.get(name.key)) is None:
                    return False
                held.append((pool, self._import(name, content)))
                self.restored += 1
            return True
        finally:
            for pool, block in reversed(held):
                pool.release([block])
