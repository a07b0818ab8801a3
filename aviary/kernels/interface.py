"""What a decoder asks of its kernels.

A decoder records its forward pass once, as a `Program` over fixed buffers, and runs it for each batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from aviary.kernels.batch import Batch

Matrix = TypeVar("Matrix")


class Norm(NamedTuple):
    """An RMS norm."""

    scales: torch.Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Heads:
    query: int
    kv: int
    dim: int
    int8_cache: bool = False


class Draw(NamedTuple):
    """How to pick a token from one row of logits. The filters apply in the order of the fields."""

    row: int
    temperature: float  # 0 is greedy.
    top_k: int  # 0 is off.
    top_p: float
    min_p: float
    typical_p: float
    # 64 random bits that give each token its own noise. Similar logits then mostly pick the same token,
    # which is what lets a draft model guess sampled text.
    key: int


class Program(ABC, Generic[Matrix]):
    """A recorded list of operations. Each works on the live rows of its buffers: at first, one a token."""

    @abstractmethod
    def buffer(self, width: int) -> torch.Tensor:
        """Return float32 rows for the largest batch."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: range, out: torch.Tensor) -> None:
        """Look the batch up in a table that holds `tokens`. Other tokens give zeros."""

    @abstractmethod
    def linear(
        self,
        x: torch.Tensor,
        weight: Matrix,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        add: bool = False,
    ) -> None:
        """Normalise `x`, multiply it, and store the result in `out` or add it there."""

    @abstractmethod
    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, rotations: torch.Tensor, heads: Heads, out: torch.Tensor
    ) -> None:
        """Rotate queries and keys, cache the keys and values of all rows, and then attend causally.

        `rotations` has a row for each position: its cosines, then its sines.
        """

    @abstractmethod
    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """Move the batch's output rows to the top of `buffers`. From here on only they are live."""

    @abstractmethod
    def call(self, function: Callable[[int], None]) -> None:
        """Call back with the number of live rows, to exchange them with other ranks."""

    @abstractmethod
    def run(self, batch: Batch) -> None: ...

    @abstractmethod
    def progress(self) -> int:
        """Count the operations run so far. Other threads may ask during a run."""

    def timings(self) -> dict[str, float]:
        """Return the last run's seconds by kind of operation, if they are known."""
        return {}


class Kernels(ABC, Generic[Matrix]):
    name: str
    device: str = "cpu"
    weight_bytes: int = 0  # Of all that `pack` has returned.

    @abstractmethod
    def pack(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False, bits: int = 16
    ) -> Matrix:
        """Copy an [outputs, inputs] matrix into the kernels' layout.

        A gated matrix has its gate rows above its up rows, and yields silu(gate) * up.
        With 8 or 4 `bits` it is quantized.
        """

    @abstractmethod
    def block_bytes(self, heads: Heads) -> int:
        """Return the size of one KV block of one layer."""

    @abstractmethod
    def new_cache(self, num_blocks: int, heads: Heads) -> torch.Tensor:
        """Reserve one layer's KV blocks. Memory is touched only as they are used."""

    @abstractmethod
    def new_program(self, max_rows: int) -> Program[Matrix]: ...

    @abstractmethod
    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """Pick a token for each draw. `logits` is the top of one of a program's buffers."""
