"""Hands out KV blocks, and finds them again by the tokens they hold."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}  # How many sequences hold each block in use.
        self._blank: list[int] = []
        self._touched = 0  # Blocks from here on have never been used, and so take no memory yet.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and held by nobody, oldest first.
        self._by_digest: dict[Hashable, int] = {}
        self._digests: dict[int, Hashable] = {}
        self.on_eviction: Callable[[int, Hashable], None] = lambda *_: None

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.in_use

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_digest[digest := self._digests.pop(block)]
            self.on_eviction(block, digest)
        self._holders[block] = 1
        return block

    def find(self, digest: Hashable) -> int | None:
        return self._by_digest.get(digest)

    def share(self, blocks: Iterable[int]) -> None:
        """Hold blocks that are in use or cached."""
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def is_private(self, block: int) -> bool:
        return self._holders[block] == 1 and block not in self._digests

    def evict_first(self, digest: Hashable) -> None:
        if (block := self._by_digest.get(digest, -1)) in self._idle:
            self._idle.move_to_end(block, last=False)

    def freed_by(self, releases: Iterable[int]) -> int:
        return sum(self._holders[block] == count for block, count in Counter(releases).items())

    def publish(self, block: int, digest: Hashable) -> None:
        """Offer a full block to others."""
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # Tails are evicted first: they are useless without their heads.
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._digests:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
