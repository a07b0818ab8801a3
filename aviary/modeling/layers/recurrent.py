"""Layers that keep a state of fixed size: Qwen's gated delta rule, and Mamba-2."""

import torch

from aviary.kernels.interface import Norm, Recurrence
from aviary.modeling.reader import Reader, rows_of
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.shapes import RecurrentSpec
from aviary.modeling.tensors import OutputRows


class RecurrentMixer:
    """One rank's heads of a gated delta rule or Mamba-2 layer."""

    def __init__(self, reader: Reader, prefix: str, shape: RecurrentSpec) -> None:
        """Load this rank's weights from the layer whose tensor names begin with `prefix`."""
        prefix, self._shape = prefix + reader.spec.family.recurrent, shape
        own, own_keys = reader.shard.heads(shape.heads, shape.key_heads)
        all_keys, all_values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim
        heads, keys, values = rows_of(own), rows_of(own_keys, shape.key_dim), rows_of(own, shape.value_dim)
        channels = 2 * all_keys + all_values
        is_mamba = shape.kind == "mamba"
        if is_mamba:  # Its x, B and C are the values, keys and queries.
            order = torch.cat([all_values + all_keys + keys, all_values + keys, values])
            inputs, gate, *rates = (
                OutputRows(prefix + "in_proj", all_values + channels + shape.heads, rows)
                for rows in (all_values + order, values, all_values + channels + heads)
            )
            scales = reader.vector(prefix + "norm.weight", all_values)[values]
        else:
            order = torch.cat([keys, all_keys + keys, 2 * all_keys + values])
            inputs, gate = (
                OutputRows(prefix + "in_proj_qkv", channels, order),
                OutputRows(prefix + "in_proj_z", all_values, values),
            )
            rates = [OutputRows(prefix + name, shape.heads, heads) for name in ("in_proj_a", "in_proj_b")]
            if shape.kind == "fused delta":
                inputs, gate, *rates = _in_fused_matrices(prefix, shape, order, values, heads)
            scales = reader.vector(prefix + "norm.weight", shape.value_dim).repeat(len(own))
        self._inputs, self._gate, self._rates = (
            reader.column_parallel(inputs),
            reader.column_parallel(gate),
            reader.column_parallel(*rates),
        )
        self._norm = Norm(scales, reader.spec.norm_epsilon)
        held = range(own.start * shape.value_dim, own.stop * shape.value_dim)
        self.out = reader.row_parallel(prefix + "out_proj", all_values, held)
        self._how = Recurrence(
            len(own_keys),
            len(own),
            shape.key_dim,
            shape.value_dim,
            reader.taps(prefix + "conv1d", channels, shape.taps, order),
            -reader.vector(prefix + "A_log", shape.heads)[heads].exp(),
            reader.vector(prefix + "dt_bias", shape.heads)[heads],
            reader.vector(prefix + "D", shape.heads)[heads] if is_mamba else None,
        )
        self.cache_bytes = 4 * self._how.state_floats

    def record(self, recorder: Recorder, norm: Norm, cache: LayerCache) -> torch.Tensor:
        """Add `norm` and a Mamba-2 or gated delta rule block to the forward pass. Return out_proj's input."""
        program, hidden, how = recorder.program, recorder.hidden, self._how
        inputs, gate = (
            recorder.projected("qkv", hidden, self._inputs, norm),
            recorder.projected("gate", hidden, self._gate, norm),
        )
        rates = recorder.projected("rates", hidden, self._rates, norm, precise=True)
        program.recur(
            inputs, rates, cache.rows, how, results := recorder.buffer("attended", how.heads * how.value_dim)
        )
        if self._shape.kind == "mamba":
            program.gate(results, gate, "silu")
            program.normalize(results, self._norm, results.shape[1] // how.key_heads)
        else:
            program.normalize(results, self._norm, how.value_dim)
            program.gate(results, gate, "silu")
        return results


def _in_fused_matrices(
    prefix: str, shape: RecurrentSpec, channels: torch.Tensor, values: torch.Tensor, heads: torch.Tensor
) -> list[OutputRows]:
    """Select this rank's rows in Qwen3-Next's fused in_proj_qkvz and in_proj_ba, which go by key head.

    Return three selections: Q, K and V; the gate z; and the rates a and b.
    """
    group, key_dim = shape.heads // shape.key_heads, shape.key_dim

    def by_kind(*sizes: int) -> list[torch.Tensor]:
        """Return the row indices of each projection, such as q, k, v and z, in a weight grouped by key head.

        `sizes` are each projection's rows per key head.
        """
        rows = torch.arange(shape.key_heads * sum(sizes)).view(shape.key_heads, -1)
        return [kind.flatten() for kind in rows.split(list(sizes), dim=1)]

    *inputs, gates = by_kind(key_dim, key_dim, group * shape.value_dim, group * shape.value_dim)
    gains, rates = by_kind(group, group)
    outputs = sum(map(len, (*inputs, gates)))
    return [
        OutputRows(prefix + "in_proj_qkvz", outputs, torch.cat(inputs)[channels]),
        OutputRows(prefix + "in_proj_qkvz", outputs, gates[values]),
        OutputRows(prefix + "in_proj_ba", 2 * shape.heads, torch.cat([rates[heads], gains[heads]])),
    ]
