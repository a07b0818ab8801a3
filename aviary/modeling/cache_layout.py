"""What each layer keeps of a sequence, and how layers that keep different things share one pool of blocks.

Layers of one kind are dealt into groups of equal size. Each group has its own block table, and a block holds
16 tokens for every layer of one group, so any free block serves any group. A block has parts of about one
size, and layers whose keys are much smaller than the others' share a part.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from aviary.kernels.batch import BLOCK_TOKENS, blocks_for

_MAX_GROUPS = 8  # Limited, since each group is one more block table to keep and to copy.


class CacheSpec(NamedTuple):
    """Which keys and values a layer keeps: those of the last `window` tokens, or all if it is 0."""

    window: int = 0

    def first_block(self, position: int) -> int:
        """Return the index of the first KV block that a token at `position` reads: 0 without a window."""
        return max(position + 1 - self.window, 0) // BLOCK_TOKENS if self.window else 0

    def reach(self, position: int) -> float:
        """Return how far a sequence at `position` can grow before its sliding window must move on.

        That is the greater of `position` and the window, in tokens, or infinity for full attention.
        """
        return max(position, self.window) if self.window else float("inf")

    def max_blocks(self, context: int, chunk: int) -> int:
        """Return the most KV blocks held at once by `context` tokens that are prefilled `chunk` at a time."""
        if not self.window:
            return blocks_for(context)
        return min(blocks_for(context), blocks_for(self.window + chunk) + 2)  # Both ends are partly used.


class CacheLayout(NamedTuple):
    """The assignment of layers to KV cache groups, each of which has its own block table."""

    groups: tuple[CacheSpec, ...]  # Full attention comes first, and then ever shorter windows.
    layer_groups: tuple[int, ...]  # -1 for a layer that keeps no blocks.
    sharing: tuple[int, ...]  # For each group, how many of its layers lie side by side in a part.

    @classmethod
    def of(cls, layers: Sequence[CacheSpec | None], sizes: Sequence[int] = ()) -> "CacheLayout":
        """Assign layers to KV cache groups of about equal size, each of one kind: full attention or a window.

        None is a layer with no KV blocks. Given `sizes`, each layer's KV bytes per token, several small
        layers may take the room of one large layer in a block.
        """
        counts = Counter(layer for layer in layers if layer is not None) or Counter([CacheSpec()])
        largest = dict.fromkeys(counts, 1)
        for kind, own in zip(layers, sizes, strict=False):
            if kind is not None:
                largest[kind] = max(largest[kind], own)
        sharing = {kind: max(largest.values()) // own for kind, own in largest.items()}
        parts = {kind: -(-count // sharing[kind]) for kind, count in counts.items()}
        size = min(parts.values())
        while sum(-(-count // size) for count in parts.values()) > max(_MAX_GROUPS, len(parts)):
            size += 1
        groups: list[CacheSpec] = []
        layer_groups = [-1] * len(layers)
        for kind in sorted(counts, key=lambda kind: -kind.reach(0)):
            own = -(-parts[kind] // size)
            # Round-robin, so that each pipeline stage has about as many layers of every group.
            for turn, layer in enumerate(index for index, each in enumerate(layers) if each == kind):
                layer_groups[layer] = len(groups) + turn % own
            groups += [kind] * own
        return cls(tuple(groups), tuple(layer_groups), tuple(sharing[kind] for kind in groups))

    def places(self, layers: range) -> list[int]:
        """Return the index of the KV cache tensor that each of `layers` uses, or -1 if it has no KV blocks.

        Layers of different cache groups share a tensor, and so do small layers of one group.
        """
        groups = self.layer_groups[layers.start : layers.stop]
        return [
            groups[:index].count(group) // self.sharing[group] if group >= 0 else -1
            for index, group in enumerate(groups)
        ]

    def pack(self, layers: range, sizes: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return each layer's byte offset in a row of its KV cache tensor, and each tensor's bytes per row.

        A KV block is one row of every tensor. `sizes` are the bytes that each of `layers` needs per block.
        """
        places, starts = self.places(layers), []
        filled: Counter[tuple[int, int]] = Counter()
        part_bytes = [0] * (max(places) + 1)
        for layer, place, size in zip(layers, places, sizes, strict=True):
            starts.append(start := filled[self.layer_groups[layer], place])
            if place >= 0:
                filled[self.layer_groups[layer], place] += size
                part_bytes[place] = max(part_bytes[place], start + size)
        return starts, part_bytes

    def sequence_blocks(self, context: int, chunk: int) -> int:
        """Return the most KV blocks, in all groups, held by `context` tokens prefilled `chunk` at a time."""
        return sum(group.max_blocks(context, chunk) for group in self.groups)

    def longest_context(self, blocks: int, limit: int, chunk: int) -> int:
        """Return the most tokens, up to `limit`, that fit in `blocks` KV blocks with prefills of `chunk`."""
        return bisect_right(
            range(1, limit + 1), blocks, key=lambda tokens: self.sequence_blocks(tokens, chunk)
        )
