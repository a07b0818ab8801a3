"""What all encoders share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

# Prefixes of the output heads' tensors.
HEADS = ("pooler.", "cls.", "lm_head.", "classifier.", "vocab_", "score.")


class Text(NamedTuple):
    tokens: Sequence[int]
    first: int = 0  # For a pair of texts, the number of tokens in the first.


class Encoder(Protocol):
    def encode(self, texts: Sequence[Text]) -> list[torch.Tensor]:
        """Return each text's [token, hidden] states, as CPU float32. The next call may overwrite them."""

    def progress(self) -> int:
        """Return a counter that grows while the encoder computes, to tell a slow step from a hang."""
