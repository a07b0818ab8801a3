"""Keeps the blocks of conversations that wait for a tool's result, since those come back within seconds.

Blocks are evicted by their distance: how many seconds away their next use is expected to be.
"""

import math
from dataclasses import dataclass

from aviary.engine.core.blocks import BlockPool
from aviary.engine.core.sequence import Sequence
from aviary.kernels.batch import BLOCK_TOKENS

# The usual distances after a tool call, and after anything else. They come from sessions of a coding agent.
TOOL_PAUSE_S, ANSWER_PAUSE_S = 15.0, 200.0
DUE_WITHIN_S = 60.0  # A turn that is expected within this time counts as about to come back.
MAX_AWAITED = 256
_LANDMARK = 0.75  # A prompt that has this much of an awaited one is its next turn. The rest may be rewritten.
_MEMORY = 0.6  # The weight of a conversation's earlier pauses, against its last.
_SHED_BLOCKS = 16  # How many of a turn's blocks are unpinned at a time.


@dataclass(eq=False, slots=True)
class _Turn:
    """A finished turn that ended in a tool call, with its pinned blocks."""

    blocks: list[int]
    scope: str
    landmark: int  # The index of the block whose `digest` identifies the next turn.
    digest: bytes
    ended: float
    usual_pause_s: float  # The conversation's average pause after a tool call.

    def distance(self, now: float) -> float:
        """Estimate the seconds until this turn's conversation sends its next request, with a tool's result.

        The estimate falls until the result is due, and then rises, since a long pause tends to go on.
        """
        half_away, expected = (now - self.ended) / 2, math.sqrt(self.usual_pause_s * TOOL_PAUSE_S)
        return max(expected - half_away, half_away)


class AwaitedTurns:
    """The turns that wait for a tool's result.

    Their blocks are pinned: still free, but outside the pool's LRU order.
    """

    def __init__(self, pool: BlockPool) -> None:
        """Start tracking chat turns that wait for a tool's result, and hook into the pool's evictions."""
        self._pool, pool.before_eviction = pool, self._shed_if_furthest
        self._away: dict[_Turn, None] = {}  # Turns whose tool result has not come yet, oldest first.
        self._returned: dict[Sequence, _Turn] = {}  # Turns by the queued sequence that continues them.
        self._furthest: tuple[float, _Turn] | None = None  # The memo of `_find_furthest`, with its time.

    def __bool__(self) -> bool:
        """Return whether any conversation has KV blocks pinned for its next turn."""
        return bool(self._away or self._returned)

    def add(self, sequence: Sequence, blocks: list[int], prompt_tokens: int) -> None:
        """Pin the cached blocks of a turn that has ended in a tool call. Call before they are released.

        A very short prompt is skipped, and past `MAX_AWAITED` turns the oldest is unpinned.
        """
        landmark = int(prompt_tokens * _LANDMARK) // BLOCK_TOKENS - 1
        if landmark < 0 or not (pinned := self._pool.pin(blocks)):
            return
        known_by = sequence.cache_scope, landmark, sequence.digest(landmark)
        self._away[_Turn(pinned, *known_by, self._pool.now, sequence.usual_pause_s or TOOL_PAUSE_S)] = None
        if len(self._away) > MAX_AWAITED:
            del self._away[oldest := next(iter(self._away))]
            self._pool.unpin(oldest.blocks)

    def claim(self, sequence: Sequence) -> None:
        """If a new sequence continues a turn that ended in a tool call, reserve that turn's blocks for it.

        They stay pinned until `settle`. This also sets the sequence's `usual_pause_s`, the conversation's
        average wait for a tool.
        """
        blocks = len(sequence.tokens) // BLOCK_TOKENS
        own = (turn for turn in self._away if turn.scope == sequence.cache_scope and turn.landmark < blocks)
        continued = [turn for turn in own if sequence.digest(turn.landmark) == turn.digest]
        if turn := max(continued, key=lambda turn: turn.landmark, default=None):
            del self._away[turn]
            self._returned[sequence] = turn
            pause_s = self._pool.now - turn.ended + 1
            sequence.usual_pause_s = turn.usual_pause_s**_MEMORY * pause_s ** (1 - _MEMORY)

    def settle(self, sequence: Sequence, *, has_started: bool) -> None:
        """Unpin the KV blocks that were kept for a sequence from its conversation's previous turn, if any.

        If the sequence `has_started`, the blocks that it did not reuse are outdated, and so are evicted
        first.
        """
        if turn := self._returned.pop(sequence, None):
            self._pool.unpin(turn.blocks, evicts_first=has_started)

    def spare_blocks(self) -> int:
        """Count the free KV blocks, leaving out those pinned for conversations that will be back soon."""
        now = self._pool.now
        return self._pool.unpinned + sum(
            len(turn.blocks) for turn in self._away if turn.distance(now) > DUE_WITHIN_S
        )

    def _shed_if_furthest(self) -> None:
        """Before an eviction, unpin the last few blocks of the conversation that is expected back latest.

        Do nothing if the pool's least recently used block is likely to be needed later still.
        """
        pool, turn = self._pool, self._find_furthest()
        if (idle_since := pool.oldest_idle_since) is not None:
            idle_distance = max(ANSWER_PAUSE_S, (pool.now - idle_since) / 2)
            if not turn or turn.distance(pool.now) < idle_distance:
                return
        turn = turn or next(returned for returned in reversed(self._returned.values()) if returned.blocks)
        pool.unpin(turn.blocks[-_SHED_BLOCKS:], evicts_first=True)
        del turn.blocks[-_SHED_BLOCKS:]
        if not turn.blocks:
            self._away.pop(turn, None)

    def _find_furthest(self) -> _Turn | None:
        """Return the turn whose tool result is expected latest, or None if no turn waits for one."""
        now, known = self._pool.now, self._furthest
        if known and known[0] == now and known[1] in self._away:
            return known[1]
        turn = max(self._away, key=lambda turn: turn.distance(now), default=None)
        self._furthest = (now, turn) if turn else None
        return turn
