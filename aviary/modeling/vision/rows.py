"""How a step's images reach the decoder: in buffers that are filled before its program runs."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aviary.kernels.batch import Batch
from aviary.kernels.interface import BatchLimits
from aviary.modeling.recorder import Recorder
from aviary.modeling.rope import rotation_table
from aviary.modeling.shapes import AttentionSpec
from aviary.modeling.vision.families import Vision


class ImageRows(NamedTuple):
    """A step's image features and positions, present if any of its sequences has an image so far."""

    rows: NDArray[np.int64]  # The step's rows whose token is part of an image.
    features: NDArray[np.float32]  # [row, depth, hidden]
    places: NDArray[np.int32]  # For every token of the step, its position in time, its row and its column.
    sights: NDArray[np.int32]  # For every token, where its image ends, or else the next position.


class ImageInputs:
    """The buffers through which a recorded decoder gets image features and M-RoPE positions."""

    def __init__(self, recorder: Recorder, vision: Vision, capacity: BatchLimits, device: str) -> None:
        """Allocate the decoder's image feature buffers, and set up M-RoPE and bidirectional attention."""
        program, spec, family = recorder.program, recorder.spec, vision.family
        self._recorder, self._device, self._positions = recorder, device, capacity.positions
        self._features = [
            program.buffer(spec.hidden_size) for _ in range(min(vision.depth, len(spec.layers)))
        ]
        self._is_text, self._filled = program.buffer(1).fill_(1), 0
        self._padding = vision.config.get("text_config", {}).get("pad_token_id") or 0
        if vision.whole_tokens:
            recorder.sees_ahead = lambda window: family.sees_ahead == "all" or window > 0
        self._table = None
        if family.axes:
            shape = next(mixer for mixer, *_ in spec.layers if isinstance(mixer, AttentionSpec))
            table = rotation_table(shape.rope, shape.head_dim, capacity.positions)
            self._axes = (
                _axes(family.axes, shape.rope.get("mrope_section"), table.shape[1] // 2).repeat(2).to(device)
            )
            # An image token's rotation mixes three rows of the table, and is written to spare rows at its
            # end.
            self._table = torch.cat([table, table.new_zeros(capacity.rows, table.shape[1])]).to(device)
            recorder.use_rotations(shape.rope, shape.head_dim, self._table)

    def record_embeddings(self) -> None:
        """Record the replacement of image tokens' embeddings by their features."""
        self._recorder.program.gate(self._recorder.hidden, self._is_text, None)
        self._recorder.program.add(self._features[0], self._recorder.hidden)

    def record_after(self, layer: int) -> None:
        """Record the addition of DeepStack features after a layer, if it has any."""
        if layer + 1 < len(self._features):
            self._recorder.program.add(self._features[layer + 1], self._recorder.hidden)

    def load(self, batch: Batch, images: ImageRows | None) -> Batch:
        """Copy this step's image features into the decoder's input buffers, and return the batch to run.

        In it, image tokens have the padding id, and each token has its M-RoPE position and attention limit.
        Without `images`, the buffers are only cleared.
        """
        if self._filled:
            self._is_text[: self._filled] = 1
            for buffer in self._features:
                buffer[: self._filled] = 0
            self._filled = 0
        if not images:
            return batch
        tokens, turns = batch.tokens.copy(), None if self._table is None else images.places[0].copy()
        if len(images.rows):
            rows, self._filled = torch.tensor(images.rows, device=self._device), len(tokens)
            tokens[images.rows], self._is_text[rows] = self._padding, 0
            for buffer, features in zip(
                self._features, torch.tensor(images.features).unbind(1), strict=False
            ):
                buffer[rows] = features.to(buffer)
            if self._table is not None and turns is not None:
                places = torch.tensor(images.places[:, images.rows], dtype=torch.int64, device=self._device)
                self._table[self._positions + rows] = self._table.gather(0, places[self._axes].T)
                turns[images.rows] = self._positions + images.rows
        return batch._replace(tokens=tokens, turns=turns, sights=images.sights)


def _axes(kind: str, sections: list[int] | None, frequencies: int) -> torch.Tensor:
    """Return which M-RoPE axis (time, row or column) each frequency follows."""
    if kind == "runs":
        return torch.arange(3).repeat_interleave(torch.tensor(sections or [16, 24, 24]))
    numbers, sizes = (
        torch.arange(frequencies),
        torch.tensor(sections or ([11, 11, 10] if frequencies == 32 else [24, 20, 20])),
    )
    return numbers % 3 * (numbers // 3 < sizes[numbers % 3])
