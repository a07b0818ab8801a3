"""Hands out KV blocks, and finds them again by the tokens they hold."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable


class BlockPool:
    """A reference-counted pool of KV blocks, which keeps freed ones as an LRU prefix cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}  # How many sequences hold each block in use.
        self._blank: list[int] = []  # Free blocks with nothing cached in them.
        self._touched = 0  # Blocks from here on have never been used, and so take no memory yet.
        self.now = 0.0  # The clock in seconds, which the scheduler sets.
        # Cached blocks that no sequence holds, in eviction order, each with the time when it became idle.
        self._idle: OrderedDict[int, float] = OrderedDict()
        self._pins: Counter[int] = Counter()  # Cached blocks that stay out of the LRU order, even while free.
        self._by_digest: dict[Hashable, int] = {}
        self._digests: dict[int, Hashable] = {}
        self.on_eviction: Callable[[int, Hashable], None] = lambda *_: None
        # Called before an eviction while any block is pinned. It must unpin some if none is idle.
        self.before_eviction: Callable[[], None] = lambda: None

    @property
    def in_use(self) -> int:
        """The number of blocks that sequences hold."""
        return len(self._holders)

    @property
    def free(self) -> int:
        """The number of blocks that can be allocated, counting cached ones that no sequence holds."""
        return self.size - self.in_use

    @property
    def unpinned(self) -> int:
        """The number of free blocks, without those kept for conversations that wait for a tool."""
        return len(self._blank) + self.size - self._touched + len(self._idle)

    @property
    def oldest_idle_since(self) -> float | None:
        """The time when the next block to be evicted became idle, or None if no block is idle."""
        return next(iter(self._idle.values()), None)

    def take(self) -> int:
        """Allocate a block, evicting the least recently used cached one if no blank one is left.

        The caller must check that one is `free`.
        """
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:
            while self._pins:
                self.before_eviction()
                if self._idle:
                    break
            block, _ = self._idle.popitem(last=False)
            del self._by_digest[digest := self._digests.pop(block)]
            self.on_eviction(block, digest)
        self._holders[block] = 1
        return block

    def find(self, digest: Hashable) -> int | None:
        """Return the block that is cached under a hash, or None."""
        return self._by_digest.get(digest)

    def share(self, blocks: Iterable[int]) -> None:
        """Add a reference to each of these blocks, which are in use or cached."""
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def pin(self, blocks: Iterable[int]) -> list[int]:
        """Protect blocks from LRU eviction after their release, until `unpin`. Return those pinned.

        The blocks must be in use now. Those that are not in the prefix cache are skipped.
        """
        self._pins.update(cached := list(filter(self._digests.__contains__, blocks)))
        return cached

    def unpin(self, blocks: list[int], *, evicts_first: bool = False) -> None:
        """Drop a pin from each block. A free one rejoins the LRU order, at its front if `evicts_first`."""
        for block in blocks if evicts_first else reversed(blocks):
            if (count := self._pins.pop(block)) > 1:
                self._pins[block] = count - 1
            elif block not in self._holders:
                self._idle[block] = -math.inf if evicts_first else self.now
                self._idle.move_to_end(block, last=not evicts_first)

    def is_private(self, block: int) -> bool:
        """Return whether a block has one holder and is not in the prefix cache, so it may be overwritten."""
        return self._holders[block] == 1 and block not in self._digests

    def forget(self, digest: Hashable) -> None:
        """Drop the block cached under this hash, if it is idle, so that its memory is the next to be used."""
        if (block := self._by_digest.get(digest, -1)) in self._idle:
            del self._idle[block], self._by_digest[digest], self._digests[block]
            self._blank.append(block)

    def freed_by(self, releases: Iterable[int]) -> int:
        """Return how many blocks would become free if one reference were dropped for each listed id."""
        return sum(self._holders[block] == count for block, count in Counter(releases).items())

    def publish(self, block: int, digest: Hashable) -> None:
        """Add a full block to the prefix cache under its hash, unless another has that hash."""
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

    def release(self, blocks: list[int]) -> None:
        """Drop a reference to each block. One with none left stays cached if it was published."""
        for block in reversed(blocks):  # Tails are evicted first: they are useless without their heads.
            if (count := self._holders.pop(block)) > 1:
                self._holders[block] = count - 1
            elif block not in self._digests:
                self._blank.append(block)
            elif block not in self._pins:
                self._idle[block] = self.now
