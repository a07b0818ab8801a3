"""The C++ kernels of csrc/, whose results for one token do not depend on the rest of the batch."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import pad

from aviary.kernels.batch import Batch
from aviary.kernels.interface import Draw, Heads, Kernels, Norm, Program
from aviary.kernels.memory import lazy_zeros
from aviary.kernels.packing import Packed, Packer

_ROW_PADDING = 64  # The widest panel: kernels write whole panels.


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
        self._record("embed", table, tokens.start, len(tokens), out)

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
        self._record("linear", x, weight, scales, epsilon, add, out)

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, rotations: torch.Tensor, heads: Heads, out: torch.Tensor
    ) -> None:
        shape = (heads.query, heads.kv, heads.dim)
        self._record("attention", qkv, cache, heads.int8_cache, rotations, *shape, heads.dim**-0.5, out)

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

    def timings(self) -> dict[str, float]:
        return dict(self._recording.timings())


class NativeKernels(Kernels[Packed]):
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = instruction_set
        self._module = import_module(f"aviary.kernels._cpu_{instruction_set}")
        self._pool = self._module.Pool(threads)
        self._packer = Packer(self._module.LANES)

    def pack(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False, bits: int = 16
    ) -> Packed:
        packed = self._packer.pack(weight, bias, gated, bits)
        self.weight_bytes += packed.panels.nbytes
        return packed

    def block_bytes(self, heads: Heads) -> int:
        return heads.kv * int(self._module.page_bytes(heads.dim, heads.int8_cache))

    def new_cache(self, num_blocks: int, heads: Heads) -> torch.Tensor:
        return lazy_zeros((num_blocks, self.block_bytes(heads)), torch.int8)

    def new_program(self, max_rows: int) -> NativeProgram:
        return NativeProgram(self._module.Program(self._pool), max_rows)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        tokens: list[int] = self._pool.sample(logits, draws)
        return tokens
