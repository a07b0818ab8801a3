"""What each layer keeps of a sequence, and how layers that keep different things share one pool of blocks.

Layers of one kind are dealt into groups of equal size. Each group has its own block table, and a block holds
16 tokens for every layer of one group, so any free block serves any group.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from aviary.kernels.batch import BLOCK_TOKENS

_MOST_GROUPS = 8  # Each is a block table to keep and to copy.


class CacheSpec(NamedTuple):
    """The keys and values of the last `window` tokens, or with 0 of all."""

    window: int = 0

    def first_block(self, position: int) -> int:
        """Return the first block that the token at this position reads."""
        return max(position + 1 - self.window, 0) // BLOCK_TOKENS if self.window else 0

    def reach(self, position: int) -> float:
        """Return how far a sequence at this position may run ahead without passing any block."""
        return max(position, self.window) if self.window else float("inf")


class CacheLayout(NamedTuple):
    groups: tuple[CacheSpec, ...]  # Those that keep most come first.
    layer_groups: tuple[int, ...]  # -1 for a layer that keeps no blocks.

    @classmethod
    def of(cls, layers: Sequence[CacheSpec | None]) -> "CacheLayout":
        counts = Counter(layer for layer in layers if layer is not None) or Counter([CacheSpec()])
        size = min(counts.values())
        while sum(-(-count // size) for count in counts.values()) > max(_MOST_GROUPS, len(counts)):
            size += 1
        groups: list[CacheSpec] = []
        layer_groups = [-1] * len(layers)
        for kind in sorted(counts, key=lambda kind: -kind.reach(0)):
            own = -(-counts[kind] // size)
            # In turns, so that each pipeline stage has about as many layers of every group.
            for turn, layer in enumerate(index for index, each in enumerate(layers) if each == kind):
                layer_groups[layer] = len(groups) + turn % own
            groups += [kind] * own
        return cls(tuple(groups), tuple(layer_groups))

    def places(self, layers: range) -> list[int]:
        """Return which part of a block each of a rank's layers has, or -1."""
        groups = self.layer_groups[layers.start : layers.stop]
        return [groups[:index].count(group) if group >= 0 else -1 for index, group in enumerate(groups)]
