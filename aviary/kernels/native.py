"""The C++ kernels of csrc/, whose results for one token do not depend on the rest of the batch."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import pad

from aviary.kernels.batch import Batch
from aviary.kernels.interface import (
    Activation,
    Attention,
    BatchLimits,
    Draw,
    Heads,
    Kernels,
    Latents,
    Norm,
    Program,
    Recurrence,
    Routing,
    Swiglu,
    Weight,
)
from aviary.kernels.memory import lazy_zeros
from aviary.kernels.packing import Packed, Packer

_ROW_PADDING = 64  # The widest panel: kernels write whole panels.
# In the order of Activation in csrc/rowwise.h.
_ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "swiglu", "softplus")


def _activation_arguments(activation: Activation | None) -> tuple[int, float, float]:
    """Return an activation as csrc/ takes it: its number, and SwiGLU's alpha and limit."""
    if isinstance(activation, Swiglu):
        return _ACTIVATIONS.index("swiglu"), float(activation.alpha), float(activation.limit)
    return _ACTIVATIONS.index(activation), 0.0, 0.0


def _padded(norm: Norm | None) -> Norm | None:
    """Return a norm in float32, padded so that the kernels may read whole vectors."""
    if norm is None:
        return None
    shifts = None if norm.shifts is None else pad(norm.shifts.float(), (0, _ROW_PADDING))
    return Norm(pad(norm.scales.float(), (0, _ROW_PADDING)), norm.epsilon, shifts)


class NativeProgram(Program[Any]):
    def __init__(self, recording: Any, max_rows: int) -> None:
        """Wrap `recording`, a C++ Program, whose buffers will have `max_rows` rows."""
        self._recording = recording
        self._max_rows = max_rows
        self._operands: list[object] = []  # The recording holds bare pointers to these.
        self._spares: dict[tuple[str, int], torch.Tensor] = {}

    def _record(self, operation: str, *operands: object) -> None:
        """Append the named operation to the C++ program, and keep its operands alive."""
        self._operands.append(operands)
        getattr(self._recording, operation)(*operands)

    def buffer(self, width: int, *, logits: bool = False, precise: bool = False) -> torch.Tensor:
        """Allocate a float32 activation buffer with padded rows, whose pages are committed when used."""
        # A product may start at any column. An odd number of cache lines keeps the rows out of one cache set.
        stride = width + -width % _ROW_PADDING + _ROW_PADDING + 16
        return lazy_zeros((self._max_rows, stride), torch.float32)[:, :width]

    def embed(
        self,
        table: Packed,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        """Record the embedding lookup in the vocabulary shard `tokens`, plus any learned positions."""
        positions = None if positions is None else positions.float().contiguous()
        self._record("embed", table, tokens.start, len(tokens), float(scale), positions, out)

    def linear(
        self,
        x: torch.Tensor,
        weight: Packed | list[Packed],
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        extra: torch.Tensor | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        """Record `out = activation(norm(x) @ weight.T + extra)`. With `add`, add to `out` instead."""
        parts, first = weight if isinstance(weight, list) else [weight], 0
        for part in parts:
            own_extra, own_out = None if extra is None else extra[:, first:], out[:, first:]
            how = (_padded(norm), own_extra, _activation_arguments(activation), add)
            self._record("linear", x, part, *how, own_out)
            first += part.outputs

    def mixture(
        self,
        x: torch.Tensor,
        branches: Sequence[tuple[Packed, Packed]],
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        routing: Routing | None = None,
    ) -> None:
        """Record a layer that runs each row through its MoE experts or its LoRA adapter."""
        widths = {"inputs": x.shape[1], "middle": branches[0][0].outputs, "results": out.shape[1]}
        spares = tuple(self._spares.setdefault(use, self.buffer(use[1])) for use in widths.items())
        self._record(
            "mixture",
            x,
            list(branches),
            _padded(norm),
            _activation_arguments(activation),
            routing,
            spares,
            out,
        )

    def linear_by_head(self, x: torch.Tensor, weights: list[Packed], out: torch.Tensor) -> None:
        """Record the product of each head of `x` with its own matrix."""
        # From left to right: each writes zeros beyond its own columns.
        for head_in, weight, head_out in zip(
            x.chunk(len(weights), 1), weights, out.chunk(len(weights), 1), strict=True
        ):
            self.linear(head_in, weight, head_out)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        """Record RoPE, the KV cache write and paged attention for one layer."""
        norms = [_padded(norm) for norm in style.norms or (None, None)]
        shape = (heads.query, heads.kv, heads.dim)
        sight = (
            style.window,
            float(style.softcap),
            style.cache_group,
            style.chunked,
            style.borrows,
            style.sees_ahead,
        )
        more = ((float(style.scale), *sight), *norms, style.sinks, style.gains)
        self._record("attention", qkv, cache, heads.int8_cache, style.rotations, shape, *more, out)

    def select(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        count: int,
        cache_group: int,
    ) -> None:
        """Record sparse attention's indexer: cache `keys`, and choose each row's `count` best tokens."""
        self._record("select", queries, keys, weights, cache, count, cache_group)

    def latent_attention(
        self,
        queries: torch.Tensor,
        rotated: torch.Tensor,
        entries: torch.Tensor,
        cache: torch.Tensor,
        style: Latents,
        out: torch.Tensor,
    ) -> None:
        """Record multi-head latent attention: cache `entries`, and attend to the cache."""
        self._record("latent_attention", queries, rotated, entries, cache, style, out)

    def recur(
        self, x: torch.Tensor, rates: torch.Tensor, states: torch.Tensor, how: Recurrence, out: torch.Tensor
    ) -> None:
        """Record a recurrent layer, which advances each sequence from its slot in `states`."""
        taps = pad(how.taps, (0, _ROW_PADDING)).contiguous()
        self._record("recur", x, rates, states.view(torch.float32), how[:4], taps, *how[5:], out)

    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None, factor: float = 1) -> None:
        """Record `out = (out + norm(x)) * factor`."""
        self._record("add", x, _padded(norm), float(factor), out)

    def normalize(self, x: torch.Tensor, norm: Norm, size: int) -> None:
        """Record an in-place norm over each run of `size` columns."""
        self._record("normalize", x, _padded(norm), size)

    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation | None) -> None:
        """Record `x *= activation(gates)`."""
        self._record("gate", x, gates, _activation_arguments(activation))

    def look_up(self, table: torch.Tensor, out: torch.Tensor) -> None:
        """Record copying to each token's row of `out` the row of `table` for that token's LoRA adapter."""
        self._record("look_up", table.float().contiguous(), out)

    def rotate(self, x: torch.Tensor, rotations: torch.Tensor, dim: int) -> None:
        """Record in-place RoPE on heads of `dim` columns."""
        self._record("rotate", x, rotations, dim)

    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        """Record a gather of `columns` from `x` into `out`. A negative column gives zeros."""
        self._record("reorder", x, columns.int(), out)

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """Record moving the rows that need logits to the top. Later operations see only those."""
        self._record("keep_output_rows", list(buffers))

    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        """Record a Python callback that takes the row count, such as an all-reduce."""
        self._record("call", function)

    def run(self, batch: Batch) -> None:
        if len(batch.tokens) > self._max_rows:
            raise ValueError(f"A batch of {len(batch.tokens)} tokens does not fit {self._max_rows} rows.")
        self._recording.run(*batch)

    def progress(self) -> int:
        """Count the operations run so far. Other threads may ask during a run."""
        return int(self._recording.progress())

    def timings(self) -> dict[str, float]:
        """Return the last run's seconds by kind of operation."""
        return dict(self._recording.timings())


class NativeKernels(Kernels[Any]):
    can_keep_packed = True

    def __init__(self, instruction_set: str, threads: int, *, compacts: bool = True) -> None:
        """Load an instruction set's C++ module, and start its pool of `threads`.

        `compacts` lets bfloat16 weights be stored in 12 bits.
        """
        self.name = instruction_set
        self._module = import_module(f"aviary.kernels._cpu_{instruction_set}")
        # Inputs are rounded to bfloat16, or to 8 bits for integer weights.
        self.rounds_inputs: bool = self._module.HAS_DOTS
        self._pool = self._module.Pool(threads)
        self._packer = Packer(self._module, compacts=compacts)

    def pack(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        bits: int = 16,
    ) -> Packed | list[Packed]:
        """Copy a weight matrix into the C++ kernels' layout, quantizing a plain tensor if `bits` is 8 or 4.

        A fused matrix whose parts differ in quantization may give a list, which only `linear` takes.
        """
        parts = [weight] if gated else self._packer.split(weight)
        biases = [None] * len(parts) if bias is None else bias.split([part.shape[0] for part in parts])
        packed = [self._packer.pack(part, own, gated, bits) for part, own in zip(parts, biases, strict=True)]
        self.weight_bytes += sum(each.data.nbytes for each in packed)
        return packed if len(packed) > 1 else packed[0]

    def new_slot(self, outputs: int, inputs: int) -> Packed:
        """Return a zeroed LoRA matrix that `fill_slot` can overwrite."""
        slot = self._packer.plain_zeros(outputs, inputs)  # The size of a 12-bit form depends on its values.
        self.weight_bytes += slot.data.nbytes
        return slot

    def lay_out_slot(self, weight: torch.Tensor) -> torch.Tensor:
        """Convert a LoRA matrix to the packed layout that `fill_slot` copies into a slot."""
        return self._packer.plain_panels(weight).flatten().view(torch.int8)

    def pack_heads(self, weights: torch.Tensor) -> list[Any]:
        """Pack one matrix for each attention head, for `linear_by_head`."""
        return list(map(self.pack, weights))

    def block_bytes(self, heads: Heads) -> int:
        """Return the size of one KV block of one layer."""
        return heads.kv * int(self._module.page_bytes(heads.dim, heads.int8_cache))

    def new_program(self, capacity: BatchLimits) -> NativeProgram:
        return NativeProgram(self._module.Program(self._pool), capacity.rows)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        return torch.tensor(self._pool.sample(logits, draws))
