"""LFM2's gated short convolution, whose state is its last few inputs."""

import torch

from aviary.kernels.interface import Norm, Recurrence
from aviary.modeling.reader import Reader, rows_of
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.shapes import RecurrentSpec
from aviary.modeling.tensors import OutputRows


class ShortConvolution:
    """One rank's channels of a gated short convolution layer."""

    def __init__(self, reader: Reader, prefix: str, shape: RecurrentSpec) -> None:
        """Load this rank's weights from the layer whose tensor names begin with `prefix`."""
        prefix, size = prefix + reader.spec.family.recurrent, shape.heads * shape.value_dim
        own, _ = reader.shard.heads(shape.heads, shape.key_heads)
        channels = rows_of(own, shape.value_dim)
        self._input_gate, self._output_gate, self._inputs = (
            reader.column_parallel(OutputRows(prefix + "in_proj", 3 * size, third * size + channels))
            for third in range(3)
        )
        held = range(own.start * shape.value_dim, own.stop * shape.value_dim)
        self.out = reader.row_parallel(prefix + "out_proj", size, held)
        taps = reader.taps(prefix + "conv", size, shape.taps, channels)
        self._how = Recurrence(0, 0, 0, 0, taps, torch.zeros(1), torch.zeros(1), None)
        self.cache_bytes = 4 * self._how.state_floats

    def record(self, recorder: Recorder, norm: Norm, cache: LayerCache) -> torch.Tensor:
        """Add `norm` and LFM2's gated convolution to the forward pass. Return out_proj's input buffer."""
        program, hidden = recorder.program, recorder.hidden
        mixed = recorder.projected("convolved", hidden, self._inputs, norm)
        program.gate(mixed, recorder.projected("gate", hidden, self._input_gate, norm), None)
        program.recur(mixed, mixed, cache.rows, self._how, mixed)
        program.gate(mixed, recorder.projected("gate", hidden, self._output_gate, norm), None)
        return mixed
