"""The kernels in plain torch: the check on the native ones, float32 and float16, and the last resort."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from aviary.kernels.batch import BLOCK_TOKENS, Batch, blocks_for
from aviary.kernels.interface import (
    Activation,
    Attention,
    BatchLimits,
    Draw,
    Heads,
    Kernels,
    Norm,
    Program,
    Routing,
)
from aviary.kernels.memory import lazy_zeros
from aviary.kernels.quantize import Grouped, Quantized, quantize
from aviary.kernels.reference_sampler import draw_token

_ACTIVATIONS: dict[Activation | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda rows: rows,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Dense(NamedTuple):
    stored: torch.Tensor | Quantized | Grouped
    inputs: int
    bias: torch.Tensor | None
    gated: bool

    def weight(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        if isinstance(self.stored, torch.Tensor):
            return self.stored[rows]
        parts = (part[rows] for part in self.stored if part is not None)
        return type(self.stored)(*parts).restore()[:, : self.inputs]

    def apply(
        self, rows: torch.Tensor, activation: Activation | None = None, extra: torch.Tensor | float = 0
    ) -> torch.Tensor:
        matrix, activate = self.weight(), _ACTIVATIONS[activation]
        rows = functional.linear(rows.to(matrix.dtype), matrix, self.bias).float() + extra
        if not self.gated:
            return activate(rows)
        gate, up = rows.chunk(2, dim=1)
        return activate(gate) * up


def _normalizer(norm: Norm | None, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if norm is None:
        return lambda rows: rows
    scales = norm.scales.to(device, torch.float32, copy=True)
    if norm.shifts is None:
        return lambda rows: functional.rms_norm(rows, scales.shape, scales, norm.epsilon)
    shifts = norm.shifts.to(device, torch.float32, copy=True)
    return lambda rows: functional.layer_norm(rows, scales.shape, scales, shifts, norm.epsilon)


def _encode(vectors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In an int8 cache, each vector is followed by the four bytes of its unit."""
    if dtype != torch.int8:
        return vectors.to(dtype)
    units = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return torch.cat([(vectors / units).round().to(dtype), units.view(dtype)], dim=-1)


def _decode(entries: torch.Tensor) -> torch.Tensor:
    if entries.dtype != torch.int8:
        return entries.float()
    return entries[..., :-4] * entries[..., -4:].contiguous().view(torch.float32)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return lazy_zeros(shape, dtype) if device == "cpu" else torch.zeros(shape, dtype=dtype, device=device)


class ReferenceProgram(Program[Dense]):
    def __init__(self, max_rows: int, device: str) -> None:
        self._max_rows = max_rows
        self._device = device
        self._operations: list[Callable[[Batch], None]] = []
        self._rows = 0
        self._adapters = torch.empty(0)
        self._progress = 0

    def _tensor(self, array: NDArray[np.int32]) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def buffer(self, width: int, *, logits: bool = False) -> torch.Tensor:
        return _zeros((self._max_rows, width), torch.float32, self._device)

    def embed(
        self,
        table: Dense,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        places = None if positions is None else positions.to(self._device)

        def operation(batch: Batch) -> None:
            indexes = self._tensor(batch.tokens) - tokens.start
            held = indexes.clamp(0, len(tokens) - 1)
            out[: self._rows] = table.weight(held).float() * scale * (held == indexes)[:, None]
            if places is not None:
                out[: self._rows] += places[self._tensor(batch.positions)]

        self._operations.append(operation)

    def linear(
        self,
        x: torch.Tensor,
        weight: Dense,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        extra: torch.Tensor | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        normalize = _normalizer(norm, self._device)

        def operation(_: Batch) -> None:
            live = slice(self._rows)
            rows = weight.apply(normalize(x[live]), activation, 0 if extra is None else extra[live])
            out[live] = out[live] + rows if add else rows

        self._operations.append(operation)

    def mixture(
        self,
        x: torch.Tensor,
        branches: Sequence[tuple[Dense, Dense]],
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        routing: Routing | None = None,
    ) -> None:
        normalize = _normalizer(norm, self._device)

        def operation(_: Batch) -> None:
            choices = self._adapters[:, None]
            weights = torch.ones_like(choices)
            if routing:
                weights, choices = routing.scores[: self._rows].softmax(1).topk(routing.chosen)
                weights /= weights.sum(1, keepdim=True) if routing.normalize else 1
            inputs = normalize(x[: self._rows])
            out[: self._rows] = 0
            for branch in set(choices.flatten().tolist()) - {-1}:
                (first, second), (rows, ranks) = branches[branch], torch.where(choices == branch)
                out[rows] += second.apply(first.apply(inputs[rows], activation)) * weights[rows, ranks, None]

        self._operations.append(operation)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        rotations = style.rotations.to(self._device)
        for_queries, for_keys = (_normalizer(norm, self._device) for norm in style.norms or (None, None))

        def operation(batch: Batch) -> None:
            positions = self._tensor(batch.positions)
            vectors = qkv[: self._rows].unflatten(1, (-1, heads.dim))
            queries, keys, values = vectors.split([heads.query, heads.kv, heads.kv], dim=1)
            angles = rotations[positions, None]
            queries, keys = _rotate(for_queries(queries), angles), _rotate(for_keys(keys), angles)
            entries = _encode(torch.stack([keys, values], dim=1), cache.dtype)
            cache.flatten(0, 1)[self._tensor(batch.slots[style.cache_group])] = entries
            tables = batch.block_tables[style.cache_group]
            for start, end, blocks in zip(batch.starts, batch.starts[1:], tables, strict=False):
                rows = slice(start, end)
                out[rows] = _attend(queries[rows], positions[rows], cache, self._tensor(blocks), style)

        self._operations.append(operation)

    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None) -> None:
        normalize = _normalizer(norm, self._device)

        def operation(_: Batch) -> None:
            out[: self._rows] += normalize(x[: self._rows])

        self._operations.append(operation)

    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        columns = columns.to(self._device)

        def operation(_: Batch) -> None:
            out[: self._rows] = x[: self._rows, columns] * (columns >= 0)

        self._operations.append(operation)

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        def operation(batch: Batch) -> None:
            self._rows = len(batch.output_rows)
            self._adapters = self._tensor(batch.adapters[batch.output_rows])
            for buffer in buffers:
                buffer[: self._rows] = buffer[self._tensor(batch.output_rows)]

        self._operations.append(operation)

    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        self._operations.append(lambda _: function(self._rows))

    def run(self, batch: Batch) -> None:
        self._rows, self._adapters = len(batch.tokens), self._tensor(batch.adapters)
        for operation in self._operations:
            operation(batch)
            self._progress += 1

    def progress(self) -> int:
        return self._progress


def _rotate(vectors: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    half = angles.shape[2] // 2
    cos, sin = angles[..., :half], angles[..., half:]
    low, high, rest = vectors.split([half, half, vectors.shape[2] - 2 * half], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)


def _attend(
    queries: torch.Tensor,
    positions: torch.Tensor,
    cache: torch.Tensor,
    blocks: torch.Tensor,
    style: Attention,
) -> torch.Tensor:
    length = int(positions[-1]) + 1
    first = max(int(positions[0]) + 1 - (style.window or length), 0)
    pages = cache[blocks[first // BLOCK_TOKENS : blocks_for(length)]].flatten(0, 1)
    entries = _decode(pages[first % BLOCK_TOKENS :][: length - first])
    keys, values = entries.permute(1, 2, 0, 3)[:, :, None]
    scores = queries.transpose(0, 1).unflatten(0, (len(keys), -1)) @ keys.mT * style.scale
    if style.softcap:
        scores = (scores / style.softcap).tanh() * style.softcap
    ages = positions[:, None] - torch.arange(first, length, device=positions.device)
    scores.masked_fill_((ages < 0) | (ages >= (style.window or length)), -torch.inf)
    attended: torch.Tensor = scores.softmax(-1) @ values
    return attended.flatten(0, 1).transpose(0, 1).flatten(1)


class ReferenceKernels(Kernels[Dense]):
    name = "torch"

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self._dtype = dtype
        self.device = device

    def pack(
        self,
        weight: torch.Tensor | Grouped,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        bits: int = 16,
    ) -> Dense:
        stored: torch.Tensor | Quantized | Grouped
        if isinstance(weight, Grouped):
            bits, stored = 4, Grouped(*(part.to(self.device, copy=True) for part in weight))
            self.weight_bytes += sum(part.nbytes for part in stored)
        elif bits == 16:
            stored = weight.to(self.device, self._dtype, copy=True, memory_format=torch.contiguous_format)
            self.weight_bytes += stored.nbytes
        else:
            stored = quantize(weight.to(self.device), bits)
            self.weight_bytes += sum(part.nbytes for part in stored if part is not None)
        if bias is not None:
            bias = bias.to(self.device, self._dtype if bits == 16 else torch.float32, copy=True)
        return Dense(stored, weight.shape[1], bias, gated)

    def block_bytes(self, heads: Heads) -> int:
        return self.new_cache(1, heads).nbytes

    def new_cache(self, num_blocks: int, heads: Heads) -> torch.Tensor:
        width, dtype = (heads.dim + 4, torch.int8) if heads.int8_cache else (heads.dim, self._dtype)
        return _zeros((num_blocks, BLOCK_TOKENS, 2, heads.kv, width), dtype, self.device)

    def new_program(self, capacity: BatchLimits) -> ReferenceProgram:
        return ReferenceProgram(capacity.rows, self.device)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        return torch.tensor([draw_token(logits[draw.row], draw) for draw in draws], device=logits.device)
