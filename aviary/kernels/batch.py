"""The input of one forward pass."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16  # kBlockTokens in csrc/kv_cache.h.


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    position: int  # The first token's position.
    blocks: Sequence[int]  # The sequence's KV blocks, from position 0.
    outputs: int  # How many of the last tokens need logits.
    adapter: int = -1
    state: int = 0  # The slot of the sequence's recurrent state.


class Batch(NamedTuple):
    """The flat arrays that describe one forward pass, with a row for each new token."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    # For each group of layers, where each token's key and value go: block * BLOCK_TOKENS + offset.
    slots: NDArray[np.int32]
    starts: NDArray[np.int32]  # Each sequence's first row, and then the number of rows.
    # For each group, a row for each sequence. Entries that its queries do not read are arbitrary.
    block_tables: NDArray[np.int32]
    output_rows: NDArray[np.int32]  # The rows that need logits, in ascending order.
    adapters: NDArray[np.int32]  # Each token's LoRA adapter, or -1 for none.
    # State slots for recurrent layers, [2, tokens]. Row 0 has, at a sequence's first token, the slot that it
    # resumes from. Row 1 has the slot in which to save the state after each token. -1 is none.
    states: NDArray[np.int32] | None = None
    turns: NDArray[np.int32] | None = None  # Each token's row of the RoPE table, if that is not its position.
    # For bidirectional layers, the end of what each token attends to.
    sights: NDArray[np.int32] | None = None


def blocks_for(tokens: int) -> int:
    """Return how many KV blocks hold this many tokens."""
    return -(-tokens // BLOCK_TOKENS)


def make_batch(chunks: Sequence[Chunk]) -> Batch:
    """Build a forward pass's input arrays from each sequence's new tokens, for one KV cache group."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    output_rows: list[int] = []
    adapters: list[int] = []
    starts = [0]
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for index, chunk in enumerate(chunks):
        span = range(chunk.position, chunk.position + len(chunk.tokens))
        tokens += chunk.tokens
        positions += span
        slots += [chunk.blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in span]
        output_rows += range(len(tokens) - chunk.outputs, len(tokens))
        adapters += [chunk.adapter] * len(span)
        starts.append(len(tokens))
        tables[index, : len(chunk.blocks)] = chunk.blocks
    states = np.full((2, len(tokens)), -1, np.int32)
    states[0, starts[:-1]] = [chunk.state if chunk.position else -1 for chunk in chunks]
    states[1, np.array(starts[1:]) - 1] = [chunk.state for chunk in chunks]
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array([slots], np.int32),
        starts=np.array(starts, np.int32),
        block_tables=tables[None],
        output_rows=np.array(output_rows, np.int32),
        adapters=np.array(adapters, np.int32),
        states=states,
    )


def pack_texts(texts: Sequence[Sequence[int]], *, sees_ahead: bool = False) -> Batch:
    """Build a batch of whole token sequences, end to end, with consecutive KV blocks from block 0.

    Every token gets an output. With `sees_ahead`, attention is bidirectional within each text, and
    `output_rows` is empty.
    """
    lengths = np.array([len(text) for text in texts], np.int32)
    starts, blocks = np.zeros(len(texts) + 1, np.int32), -(-lengths // BLOCK_TOKENS)
    np.cumsum(lengths, out=starts[1:])
    firsts, rows = (blocks.cumsum() - blocks).astype(np.int32), np.arange(starts[-1], dtype=np.int32)
    positions = rows - np.repeat(starts[:-1], lengths)
    return Batch(
        tokens=np.fromiter(chain.from_iterable(texts), np.int32, len(rows)),
        positions=positions,
        slots=(np.repeat(firsts, lengths) * BLOCK_TOKENS + positions)[None],
        starts=starts,
        block_tables=(firsts[:, None] + np.arange(blocks.max(), dtype=np.int32))[None],
        output_rows=rows[:0] if sees_ahead else rows,
        adapters=np.full_like(rows, -1),
        sights=np.repeat(lengths, lengths) if sees_ahead else None,
    )
