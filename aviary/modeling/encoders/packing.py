"""What all encoders share."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch

from aviary.kernels.batch import BLOCK_TOKENS, Batch

HEADS = ("pooler.", "cls.", "lm_head.", "classifier.", "vocab_", "score.")  # They come after the states.


class Text(NamedTuple):
    tokens: Sequence[int]
    first: int = 0  # If it is a pair, the tokens of the first.


class Encoder(Protocol):
    def encode(self, texts: Sequence[Text]) -> list[torch.Tensor]:
        """Return each text's states, in float32 on the CPU. The next call may overwrite them."""

    def progress(self) -> int: ...


def pack_texts(texts: Sequence[Sequence[int]], *, sees_ahead: bool = False) -> Batch:
    """Lay whole texts end to end, each with blocks that follow the last one's.

    An encoder that `sees_ahead` lets each token attend to its whole text, and computes no logits.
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
