"""What all encoders share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

HEADS = ("pooler.", "cls.", "lm_head.", "classifier.", "vocab_", "score.")  # They come after the states.


class Text(NamedTuple):
    tokens: Sequence[int]
    first: int = 0  # If it is a pair, the tokens of the first.


class Encoder(Protocol):
    def encode(self, texts: Sequence[Text]) -> list[torch.Tensor]:
        """Return each text's states, in float32 on the CPU. The next call may overwrite them."""

    def progress(self) -> int: ...
