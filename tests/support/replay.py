"""Replays recorded conversations through the real scheduler and KV cache, on a fake runner."""

import heapq
import random
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.scheduler import Scheduler
from aviary.engine.core.sequence import Sequence
from aviary.kernels.batch import BLOCK_TOKENS

# About the speeds in the recordings: 70 tokens a second for an answer, and 25,000 for a prompt.
STEP_S, TOKEN_S, PREFILL_TOKENS, MAX_SEQUENCES = 0.015, 4e-5, 8192, 64


class Replayed(NamedTuple):
    recomputed: int  # Tokens that an earlier prompt had too, and that were not found in the cache.
    order: list[list[int]]  # Each prompt's blocks, in the order of their arrival.
    waits_s: list[float]  # From each arrival to its first token.


def replay(conversations, room, *, knows_calls, scale=1, spread_s=0.0, seed=0, slowness=1.0):
    """A token here stands for `scale` recorded ones. Conversations begin at random within `spread_s`."""
    cache = KVCacheManager(room // scale // BLOCK_TOKENS)
    scheduler = Scheduler(cache, max_sequences=MAX_SEQUENCES, prefill_tokens=PREFILL_TOKENS // scale)
    chance = random.Random(seed)
    due = sorted((chance.random() * spread_s, number, 0) for number in range(len(conversations)))
    live, seen, order, waits, recomputed, now = {}, set(), [], [], 0, 0.0
    while due or live:
        now = now if live else max(now, due[0][0])
        scheduler.set_time(now)
        while due and due[0][0] <= now:
            arrived, number, index = heapq.heappop(due)
            blocks = _blocks(conversations[number][index], number, scale)
            sequence = Sequence([block for block in blocks for _ in range(BLOCK_TOKENS)] + [0])
            known = len(list(takewhile(seen.__contains__, blocks))) * BLOCK_TOKENS
            live[sequence] = number, index, len(sequence.tokens), known, arrived
            seen.update(blocks)
            order.append(blocks)
            scheduler.add(sequence)
        scheduled = scheduler.schedule()
        cache.take_changes()
        # A step that only decodes stands for `scale` steps, as its token does for so many tokens.
        passes = scale if all(stop - start == 1 for _, start, stop in scheduled) else 1
        rows = sum((stop - start) * (passes if stop - start == 1 else scale) for _, start, stop in scheduled)
        now += slowness * (STEP_S * passes + TOKEN_S * rows)
        for sequence, start, stop in scheduled:
            number, index, prompt, known, arrived = live[sequence]
            recomputed += max(min(stop, known) - start, 0) * scale
            if stop < len(sequence.tokens):
                continue
            waits += [now - arrived] * (not sequence.generating)
            sequence.tokens.append(0)
            sequence.generating, turns = True, conversations[number]
            if (len(sequence.tokens) - prompt) * scale >= turns[index].output_tokens:
                if knows_calls and turns[index].ends_in_call:
                    cache.expect_next_turn(sequence, prompt)
                scheduler.remove(sequence)
                del live[sequence]
                if index + 1 < len(turns):
                    heapq.heappush(due, (now + turns[index + 1].pause_s, number, index + 1))
    return Replayed(recomputed, order, waits)


def _blocks(turn, conversation, scale):
    """Return an id for each of the engine's blocks. A recorded block's id covers all that is before it."""
    size, ids = turn.prompt.block_tokens, turn.prompt.ids
    ends = range(BLOCK_TOKENS * scale - 1, len(ids) * size, BLOCK_TOKENS * scale)
    return [(conversation << 22) + ids[end // size] * 64 + end % size for end in ends]


def _next_uses(order):
    """For each prompt, the prompt that next has each of its blocks, or None."""
    upcoming, uses = {}, []
    for index, blocks in reversed(list(enumerate(order))):
        uses.append(list(map(upcoming.get, blocks)))
        upcoming |= dict.fromkeys(blocks, index)
    return uses[::-1]


def working_set(order, scale=1):
    """Return the least room, in tokens, with which nothing need be computed twice."""
    kept, most = set(), 0
    for blocks, uses in zip(order, _next_uses(order), strict=True):
        kept.update(blocks)
        most = max(most, len(kept))
        kept.difference_update(block for block, use in zip(blocks, uses, strict=True) if use is None)
    return most * BLOCK_TOKENS * scale


def fewest_recomputed(order, room, scale=1):
    """Return what Belady's eviction recomputes, which knows the future and runs one prompt at a time."""
    cached, missed, room = defaultdict(int), 0, room // scale // BLOCK_TOKENS  # Blocks, by their next use.
    wanted = defaultdict(int)
    for index, (blocks, uses) in enumerate(zip(order, _next_uses(order), strict=True)):
        missed += wanted.pop(index, 0) - cached.pop(index, 0)
        while (excess := sum(cached.values()) + len(blocks) - room) > 0 and cached:
            furthest = max(cached)
            cached[furthest] -= excess
            if cached[furthest] <= 0:
                del cached[furthest]
        for use in filter(None, uses):
            cached[use] += 1
            wanted[use] += 1
    return missed * BLOCK_TOKENS * scale
