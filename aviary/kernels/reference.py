"""The kernels in plain torch: the check on the native ones, float32 and float16, and the fallback."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from aviary.kernels.batch import BLOCK_TOKENS, Batch
from aviary.kernels.interface import Draw, Heads, Kernels, Norm, Program
from aviary.kernels.memory import lazy_zeros
from aviary.kernels.quantize import Quantized, quantize


class Dense(NamedTuple):
    stored: torch.Tensor | Quantized
    inputs: int
    bias: torch.Tensor | None
    gated: bool

    def weight(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        if isinstance(self.stored, torch.Tensor):
            return self.stored[rows]
        return Quantized(*(part[rows] for part in self.stored if part is not None)).restore()[
            :, : self.inputs
        ]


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
        self._progress = 0

    def _tensor(self, array: NDArray[np.int32]) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def buffer(self, width: int) -> torch.Tensor:
        return _zeros((self._max_rows, width), torch.float32, self._device)

    def embed(self, table: Dense, tokens: range, out: torch.Tensor) -> None:
        def operation(batch: Batch) -> None:
            indexes = self._tensor(batch.tokens) - tokens.start
            held = indexes.clamp(0, len(tokens) - 1)
            out[: self._rows] = table.weight(held) * (held == indexes)[:, None]

        self._operations.append(operation)

    def linear(
        self,
        x: torch.Tensor,
        weight: Dense,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        add: bool = False,
    ) -> None:
        scales = norm.scales.to(self._device, torch.float32, copy=True) if norm else None
        epsilon = norm.epsilon if norm else 0.0

        def operation(_: Batch) -> None:
            rows = x[: self._rows]
            if scales is not None:
                rows = functional.rms_norm(rows, scales.shape, scales, epsilon)
            matrix = weight.weight()
            rows = functional.linear(rows.to(matrix.dtype), matrix, weight.bias).float()
            if weight.gated:
                gate, up = rows.chunk(2, dim=1)
                rows = functional.silu(gate) * up
            out[: self._rows] = out[: self._rows] + rows if add else rows

        self._operations.append(operation)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, rotations: torch.Tensor, heads: Heads, out: torch.Tensor
    ) -> None:
        rotations = rotations.to(self._device)

        def operation(batch: Batch) -> None:
            positions = self._tensor(batch.positions)
            vectors = qkv[: self._rows].unflatten(1, (-1, heads.dim))
            cos, sin = rotations[positions, None].chunk(2, dim=2)
            low, high = vectors[:, : -heads.kv].chunk(2, dim=2)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)
            queries, keys = rotated.split([heads.query, heads.kv], dim=1)
            entries = torch.stack([keys, vectors[:, -heads.kv :]], dim=1)
            cache.flatten(0, 1)[self._tensor(batch.slots)] = _encode(entries, cache.dtype)
            for start, end, blocks in zip(batch.starts, batch.starts[1:], batch.block_tables, strict=False):
                out[start:end] = _attend(
                    queries[start:end], positions[start:end], cache, self._tensor(blocks)
                )

        self._operations.append(operation)

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        def operation(batch: Batch) -> None:
            self._rows = len(batch.output_rows)
            for buffer in buffers:
                buffer[: self._rows] = buffer[self._tensor(batch.output_rows)]

        self._operations.append(operation)

    def call(self, function: Callable[[int], None]) -> None:
        self._operations.append(lambda _: function(self._rows))

    def run(self, batch: Batch) -> None:
        self._rows = len(batch.tokens)
        for operation in self._operations:
            operation(batch)
            self._progress += 1

    def progress(self) -> int:
        return self._progress


def _attend(
    queries: torch.Tensor, positions: torch.Tensor, cache: torch.Tensor, blocks: torch.Tensor
) -> torch.Tensor:
    length = int(positions[-1]) + 1
    entries = _decode(cache[blocks[: -(-length // BLOCK_TOKENS)]].flatten(0, 1)[:length])
    keys, values = entries.permute(1, 2, 0, 3)[:, None]
    visible = torch.arange(length, device=positions.device) <= positions[:, None]
    attended = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True
    )
    return attended[0].transpose(0, 1).flatten(1)


def _keep_best(weights: torch.Tensor, merits: torch.Tensor, share: float) -> torch.Tensor:
    """Keep the fewest tokens, best first, that hold `share` of the weight, and any that tie with the last."""
    ranked, order = merits.sort(descending=True)
    last = (weights[order].cumsum(0) < share * weights.sum()).sum().clamp(max=len(weights) - 1)
    return weights * (merits >= ranked[last])


def _waiting_times(key: int, count: int) -> torch.Tensor:
    """Return an exponential variate for each token, from SplitMix64 as in csrc/sample.h."""
    bits = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(-np.log1p(((bits ^ bits >> 31) >> 11) * -(2.0**-53)))


def _sample(logits: torch.Tensor, draw: Draw) -> int:
    if draw.temperature == 0 or not logits.max().isfinite():
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights *= weights >= weights.topk(draw.top_k).values[-1]
    if draw.top_p < 1:
        weights = _keep_best(weights, weights, draw.top_p)
    weights *= weights >= draw.min_p
    if draw.typical_p < 1:
        expected = torch.xlogy(weights / weights.sum(), weights).sum()
        weights = _keep_best(weights, -(weights.log() - expected).abs(), draw.typical_p)
    return int((weights / _waiting_times(draw.key, len(weights))).argmax())


class ReferenceKernels(Kernels[Dense]):
    name = "torch"

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self._dtype = dtype
        self.device = device

    def pack(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False, bits: int = 16
    ) -> Dense:
        stored: torch.Tensor | Quantized
        if bits == 16:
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

    def new_program(self, max_rows: int) -> ReferenceProgram:
        return ReferenceProgram(max_rows, self.device)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample(logits[draw.row], draw) for draw in draws]
