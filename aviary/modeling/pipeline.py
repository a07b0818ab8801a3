"""One stage of a pipeline. A large batch goes through in micro-batches, so that the stages work at once."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from aviary.kernels.batch import Batch
from aviary.kernels.interface import BatchLimits, Kernels, Program
from aviary.modeling.group import RankGroup

# Each micro-batch reads all the weights again. With fewer rows than this, that takes longer than their
# arithmetic.
_MIN_ROWS = {"cpu": 64, "cuda": 256}


def cut_batch(batch: Batch, parts: int, *, whole_sequences: bool) -> list[Batch]:
    """Split a batch into at most `parts` micro-batches, and with `whole_sequences` only between sequences.

    Rows keep their order, so whatever a row reads from the KV cache has been written before.
    """
    cuts = np.linspace(0, len(batch.tokens), parts + 1).astype(np.int32)
    if whole_sequences:
        cuts = batch.starts[np.abs(batch.starts[:, None] - cuts).argmin(0)]
    return [_rows_of(batch, *span) for span in pairwise(np.unique(cuts).tolist())]


def _rows_of(batch: Batch, start: int, stop: int) -> Batch:
    """Return the micro-batch of a batch's token rows from `start` to `stop`."""
    first, end = np.searchsorted(batch.starts, [start + 1, stop]) - (1, 0)
    outputs = batch.output_rows[(start <= batch.output_rows) & (batch.output_rows < stop)]
    return Batch(
        batch.tokens[start:stop],
        batch.positions[start:stop],
        np.ascontiguousarray(batch.slots[:, start:stop]),
        batch.starts[first : end + 1].clip(start, stop) - start,
        np.ascontiguousarray(batch.block_tables[:, first:end]),
        outputs - start,
        batch.adapters[start:stop],
        None if batch.states is None else np.ascontiguousarray(batch.states[:, start:stop]),
    )


class Stage:
    """Runs one pipeline stage's layers, and passes hidden states on to the next stage.

    The last stage sends all its results at once, to the first, which has the output head. If it sent them as
    they came, it would wait for a stage that is itself waiting to send.
    """

    def __init__(
        self,
        layers: Program[Any],
        hidden: torch.Tensor,
        group: RankGroup,
        kernels: Kernels[Any],
        capacity: BatchLimits,
    ) -> None:
        """Set up a pipeline stage that runs the program `layers` on the hidden states in the buffer `hidden`.

        It also makes `self.head`, an empty program for the caller to add the output head to.
        """
        self.layers, self._hidden, self._group = layers, hidden, group
        self._min_rows = _MIN_ROWS[kernels.device]
        self.head = kernels.new_program(capacity)
        self.results = self.head.buffer(hidden.shape[1])
        self.head.keep_output_rows()

    def run(self, batch: Batch, *, may_cut: bool, has_states: bool) -> None:
        """Run this pipeline stage on a batch: receive hidden states, compute, and send them on.

        The first stage then receives the last one's results, and runs the output head. `may_cut` allows
        micro-batches, which with `has_states` (a recurrent model) are cut only between sequences.
        """
        group, place, done = self._group, self._group.place, 0
        is_first, is_last = place.stage == 0, place.stage == place.stages - 1
        parts = min(len(batch.tokens) // self._min_rows, 2 * place.stages) if may_cut else 1
        for part in cut_batch(batch, parts, whole_sequences=has_states) if parts > 1 else [batch]:
            rows, outputs = len(part.tokens), len(part.output_rows)
            if not is_first:
                group.receive(self._hidden[:rows])
            self.layers.run(part)
            if is_last:
                self.results[done : done + outputs] = self._hidden[:outputs]
            else:
                group.send_to_next_stage(self._hidden[:rows])
            done += outputs
        if done and is_last:
            group.send_to_next_stage(self.results[:done])
        if done and is_first:
            group.receive(self.results[:done])
            self.head.run(batch)
