"""The C++ kernels of csrc/: bfloat16 weights and KV cache, float32 sums, results independent of the batch."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from aviary.kernels.batch import Batch
from aviary.kernels.interface import Draw, Heads, Kernels, Norm, Program
from aviary.kernels.memory import Arena, lazy_zeros

_ROW_PADDING = 64  # The widest panel: kernels write whole panels.
_INPUT_PADDING = 32


class Packed(NamedTuple):
    pairs: torch.Tensor  # int32 [panel, input pair, column], two bfloat16 values each.
    bias: torch.Tensor | None
    gated: bool


def _pad_rows(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(matrix) % multiple
    return pad(matrix, (0, 0, 0, missing)) if missing else matrix


class NativeProgram(Program[Packed]):
    def __init__(self, recording: Any, max_rows: int) -> None:
        self._recording = recording
        self._max_rows = max_rows
        self._operands: list[object] = []  # The recording holds bare pointers to these.

    def _record(self, operation: str, *operands: object) -> None:
        self._operands.append(operands)
        getattr(self._recording, operation)(*operands)

    def buffer(self, width: int) -> torch.Tensor:
        # One more cache line keeps the rows of a power-of-two width out of one cache set.
        stride = width + -width % _ROW_PADDING + 16
        return lazy_zeros((self._max_rows, stride), torch.float32)[:, :width]

    def embed(self, table: Packed, tokens: range, out: torch.Tensor) -> None:
        self._record("embed", table.pairs, tokens.start, len(tokens), out)

    def linear(
        self,
        x: torch.Tensor,
        weight: Packed,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        add: bool = False,
    ) -> None:
        scales, epsilon = (pad(norm.scales.float(), (0, _ROW_PADDING)), norm.epsilon) if norm else (None, 0.0)
        self._record("linear", x, weight.pairs, weight.bias, scales, epsilon, weight.gated, add, out)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, rotations: torch.Tensor, heads: Heads, out: torch.Tensor
    ) -> None:
        self._record(
            "attention", qkv, cache, rotations, heads.query, heads.kv, heads.dim, heads.dim**-0.5, out
        )

    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        self._record("keep_output_rows", list(buffers))

    def call(self, function: Callable[[int], None]) -> None:
        self._record("call", function)

    def run(self, batch: Batch) -> None:
        if len(batch.tokens) > self._max_rows:
            raise ValueError(f"A batch of {len(batch.tokens)} tokens does not fit {self._max_rows} rows.")
        self._recording.run(*batch)

    def progress(self) -> int:
        return int(self._recording.progress())


class NativeKernels(Kernels[Packed]):
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = instruction_set
        self._module = import_module(f"aviary.kernels._cpu_{instruction_set}")
        self._pool = self._module.Pool(threads)
        self._arena = Arena()

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False) -> Packed:
        columns = self._module.PANEL_COLUMNS
        weight = weight.to(torch.bfloat16)
        if missing := -weight.shape[1] % _INPUT_PADDING:
            weight = pad(weight, (0, missing))
        pairs = self._order_outputs(weight, gated).contiguous().view(torch.int32)
        panels = pairs.view(-1, columns, pairs.shape[1]).transpose(1, 2)
        packed = self._arena.zeros(tuple(panels.shape), torch.int32).copy_(panels)
        self.weight_bytes += packed.nbytes
        if bias is not None:
            bias = self._order_outputs(bias.float()[:, None], gated).flatten().clone()
        return Packed(packed, bias, gated)

    def _order_outputs(self, matrix: torch.Tensor, gated: bool) -> torch.Tensor:
        if gated:
            lanes = self._module.LANES
            halves = [_pad_rows(half, lanes).unflatten(0, (-1, lanes)) for half in matrix.chunk(2)]
            matrix = torch.stack(halves, dim=1).flatten(0, 2)
        return _pad_rows(matrix, self._module.PANEL_COLUMNS)

    def block_bytes(self, heads: Heads) -> int:
        return heads.kv * int(self._module.page_pairs(heads.dim)) * 4

    def new_cache(self, num_blocks: int, heads: Heads) -> torch.Tensor:
        return lazy_zeros((num_blocks, self.block_bytes(heads) // 4), torch.int32)

    def new_program(self, max_rows: int) -> NativeProgram:
        return NativeProgram(self._module.Program(self._pool), max_rows)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        tokens: list[int] = self._pool.sample(logits, draws)
        return tokens
