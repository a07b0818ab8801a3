"""A native family's decoder, without its head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aviary.config.schema import ModelInit
from aviary.kernels.batch import Chunk, blocks_for, make_batch, pack_texts
from aviary.kernels.interface import BatchLimits, Kernels
from aviary.modeling.decoder import Decoder
from aviary.modeling.encoders.packing import HEADS, Text


class DecoderEncoder:
    """An `Encoder` that returns a native decoder's final hidden states."""

    def __init__(self, folder: Path, kernels: Kernels[Any], init: ModelInit, capacity: BatchLimits) -> None:
        """Load a decoder without its output head, and allocate KV blocks for one batch or one long text."""
        self._decoder, self._rows = Decoder(folder, kernels, init, heads=HEADS), capacity.rows
        blocks = blocks_for(max(capacity.rows, capacity.positions)) + capacity.outputs
        self._decoder.allocate(blocks, capacity._replace(outputs=capacity.rows))
        self.progress = self._decoder.progress

    def encode(self, texts: Sequence[Text]) -> list[torch.Tensor]:
        """Return each text's hidden states. A text that is longer than a batch must be passed alone."""
        forward, tokens = self._decoder.forward, texts[0].tokens
        if len(tokens) <= self._rows:
            states = forward(pack_texts([text.tokens for text in texts])).float().cpu()
            return list(states.split([len(text.tokens) for text in texts]))
        blocks, pieces = range(blocks_for(len(tokens))), []
        for at in range(0, len(tokens), self._rows):
            own = tokens[at : at + self._rows]
            pieces.append(
                forward(make_batch([Chunk(own, at, blocks, len(own))])).to("cpu", torch.float32, copy=True)
            )
        return [torch.cat(pieces)]
