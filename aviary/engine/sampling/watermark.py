"""transformers' watermark, with its default settings, so that its detector finds it."""

import numpy as np
import torch
from numpy.typing import NDArray


class Watermark:
    def __init__(self, vocab_size: int) -> None:
        from transformers import WatermarkLogitsProcessor  # Slow to import, and seldom wanted.

        # The favoured tokens depend on the device's random numbers. A CPU's are the same everywhere.
        self._processor, self._vocab_size = WatermarkLogitsProcessor(vocab_size, "cpu"), vocab_size

    def favoured(self, previous: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return the watermark's green-list token ids after the `previous` token, and their logit boosts."""
        boosts = self._processor(torch.tensor([[previous]]), torch.zeros(1, self._vocab_size))[0].numpy()
        return (tokens := np.flatnonzero(boosts)), boosts[tokens]
