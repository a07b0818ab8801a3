"""The cache of recurrent layers' states. Unlike KV blocks, a state is valid at one position only.

So states are checkpointed at some block boundaries, where later prompts can find them. A state that others
may read is never written again: its sequence goes on in another slot.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from aviary.engine.core.blocks import BlockPool
from aviary.engine.core.sequence import Sequence
from aviary.kernels.batch import BLOCK_TOKENS

_REWRITTEN_TOKENS = 8  # A chat's next turn may differ in the last few of this prompt's tokens.


class StateCache:
    """Allocates slots for recurrent states, and keeps checkpoints of them for prefix caching."""

    def __init__(self, slots: int) -> None:
        """Create a pool of state slots.

        `slots` must allow two for each running sequence, and one for each draft token.
        """
        self.pool = BlockPool(slots)
        self._unsettled: dict[Sequence, None] = {}  # An ordered set, so that evictions are deterministic.

    def cached_up_to(self, sequence: Sequence, limit: int) -> int:
        """Return the longest prefix in blocks, at most `limit`, that ends at a cached recurrent state."""
        return next((hit for hit in range(limit, 0, -1) if self._find(sequence, hit) is not None), 0)

    def take_prefix(self, sequence: Sequence, hit: int, shared: int) -> None:
        """Start a sequence from the recurrent state cached after `hit` blocks, and plan its checkpoints.

        One or two are near the prompt's end, for the next turn. Another is after `shared` blocks, the prefix
        that it has in common with earlier prompts.
        """
        end = len(sequence.tokens)
        sequence.landmarks = {shared, (end - _REWRITTEN_TOKENS) // BLOCK_TOKENS, end // BLOCK_TOKENS}
        if hit and (slot := self._find(sequence, hit)) is not None:
            self.pool.share([slot])
            sequence.states[hit * BLOCK_TOKENS] = slot
            sequence.landmarks.add(hit)

    def place(self, runs: Iterable[tuple[Sequence, int, int]]) -> NDArray[np.int32]:
        """Allocate a step's recurrent state slots, and return them as an array of shape (2, tokens).

        Row 0 has the slot that each token reads its state from, and row 1 the slot that it writes, or -1 for
        none. `runs` has each sequence, its first position and its number of tokens.
        """
        sources: list[int] = []
        targets: list[int] = []
        optional_saves = []
        for sequence, start, count in runs:
            source, own = sequence.states.get(start, -1), sequence.states
            reusable = [own.pop(start)] if source >= 0 and self.pool.is_private(source) else []
            for position in range(sequence.computed, start + count + 1):  # Draft tokens follow.
                own[position] = reusable.pop() if reusable else self.pool.take()
            row = len(targets) - start - 1
            sources += [source] + [-1] * (count - 1)
            targets += [-1] * (sequence.computed - start - 1)
            targets += [own[position] for position in range(sequence.computed, start + count + 1)]
            boundaries = (
                BLOCK_TOKENS * blocks for blocks in {*sequence.landmarks, sequence.computed // BLOCK_TOKENS}
            )
            optional_saves += [
                (sequence, at, row + at) for at in boundaries if start < at < sequence.computed
            ]
            self._unsettled[sequence] = None
        for sequence, position, row in optional_saves[: self.pool.free]:
            targets[row] = sequence.states[position] = self.pool.take()
        return np.array([sources, targets], np.int32)

    def settle(self) -> None:
        """Cache the last step's states at block boundaries, and free those that are no longer needed.

        Call this between steps, once it is known which draft tokens were accepted.
        """
        for sequence in self._unsettled:
            self._settle(sequence)
        self._unsettled.clear()

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Share the parent's latest recurrent state with a new child sequence."""
        child.states = {parent.computed: parent.states[parent.computed]}
        self.pool.share(child.states.values())

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's state slots, after caching those at block boundaries."""
        self._settle(sequence)
        self._unsettled.pop(sequence, None)
        self.pool.release(list(sequence.states.values()))
        sequence.states, sequence.last_checkpoint = {}, 0

    def _settle(self, sequence: Sequence) -> None:
        """Cache a sequence's new states at block boundaries, and free all its slots but the latest."""
        for position, slot in sorted(sequence.states.items()):
            blocks, offset = divmod(position, BLOCK_TOKENS)
            is_new_boundary = not offset and blocks > sequence.last_checkpoint
            is_accepted = position <= min(sequence.computed, len(sequence.tokens))
            if is_new_boundary and is_accepted:
                self.pool.publish(slot, sequence.digest(blocks - 1))
                # Drop the previous checkpoint, or a long answer would take a new slot at every block.
                if sequence.last_checkpoint and sequence.last_checkpoint not in sequence.landmarks:
                    self.pool.forget(sequence.digest(sequence.last_checkpoint - 1))
                sequence.last_checkpoint = blocks
            if position != sequence.computed:
                self.pool.release([sequence.states.pop(position)])

    def _find(self, sequence: Sequence, blocks: int) -> int | None:
        """Return the slot of the cached state after a sequence's first `blocks` blocks, or None."""
        return self.pool.find(sequence.digest(blocks - 1))
