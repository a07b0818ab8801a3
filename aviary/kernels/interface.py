"""What a decoder asks of its kernels.

A decoder records its forward pass once, as a `Program` over fixed buffers, and runs it for each batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch

from aviary.kernels.batch import Batch
from aviary.kernels.quantize import Grouped

Matrix = TypeVar("Matrix")
Activation = Literal["silu", "gelu", "gelu_tanh"]


class BatchLimits(NamedTuple):
    """The largest batch."""

    rows: int
    outputs: int  # Rows that need logits. There are no more sequences than this, either.
    positions: int


class Norm(NamedTuple):
    """An RMS norm, or with shifts a layer norm."""

    scales: torch.Tensor
    epsilon: float
    shifts: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class Heads:
    query: int
    kv: int
    dim: int
    int8_cache: bool = False


class Attention(NamedTuple):
    """How one layer attends."""

    # For each position, its cosines and then its sines. Dimensions beyond its width are not rotated.
    rotations: torch.Tensor
    scale: float
    window: int = 0  # How many tokens a query sees, its own included. 0 is all.
    softcap: float = 0
    norms: tuple[Norm, Norm] | None = None  # RMS norms of each query head and each key head.
    cache_group: int = 0  # Which of a batch's block tables it uses.


class Routing(NamedTuple):
    """Each row takes the branches with the `chosen` best scores, weighted by the scores' softmax."""

    scores: torch.Tensor
    chosen: int
    normalize: bool  # Whether the weights taken are made to add up to one.


class Draw(NamedTuple):
    """How to pick a token from one row of logits. The filters apply in the order of the fields."""

    row: int
    temperature: float  # 0 is greedy.
    top_k: int  # 0 is off.
    top_p: float
    min_p: float
    typical_p: float
    # 64 random bits that give each token its own noise. Similar logits then mostly pick the same token,
    # which is what lets a draft model predict sampled text.
    key: int


class Program(ABC, Generic[Matrix]):
    """A recorded list of operations. Each works on the live rows of its buffers: at first, one a token."""

    @abstractmethod
    def buffer(self, width: int, *, logits: bool = False) -> torch.Tensor:
        """Return rows for the largest batch. Those for logits are float32, and only for its outputs."""

    @abstractmethod
    def embed(
        self,
        table: Matrix,
        tokens: range,
        out: torch.Tensor,
        *,
        scale: float = 1,
        positions: torch.Tensor | None = None,
    ) -> None:
        """Look the batch up in a table that holds `tokens`, and add each position's row.

        Other tokens give zeros.
        """

    @abstractmethod
    def linear(
        self,
        x: torch.Tensor,
        weight: Matrix,
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        extra: torch.Tensor | None = None,
        activation: Activation | None = None,
        add: bool = False,
    ) -> None:
        """Normalise `x`, multiply it, add `extra`, activate that, and store it in `out` or add it there."""

    @abstractmethod
    def mixture(
        self,
        x: torch.Tensor,
        branches: Sequence[tuple[Matrix, Matrix]],
        out: torch.Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        routing: Routing | None = None,
    ) -> None:
        """Send each row through both matrices of its own branches, and store their weighted sum.

        The branches are experts, or without `routing` the batch's LoRA adapters. They have one shape, and no
        bias. A row with no branch gives zeros.
        """

    @abstractmethod
    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        """Rotate queries and keys, cache the keys and values of all rows, and then attend causally."""

    @abstractmethod
    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None) -> None:
        """Normalise `x`, and add it to `out`."""

    @abstractmethod
    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        """Copy these columns of `x`. A negative one gives zeros."""

    @abstractmethod
    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """Move the batch's output rows to the top of `buffers`. From here on only they are live."""

    @abstractmethod
    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        """Call back with a number of rows that covers the live ones, to exchange them with other ranks.

        A GPU records what a replayable function does, and does not call it again.
        """

    def compile(self) -> None:
        """End the recording, and do whatever would make a first run slow. All ranks do so together."""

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
        self,
        weight: torch.Tensor | Grouped,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        bits: int = 16,
    ) -> Matrix:
        """Copy an [outputs, inputs] matrix into the kernels' layout.

        A gated matrix has its gate rows above its up rows, and yields activation(gate) * up.
        With 8 or 4 `bits`, a tensor is quantized.
        """

    @abstractmethod
    def block_bytes(self, heads: Heads) -> int:
        """Return the size of one KV block of one layer."""

    @abstractmethod
    def new_cache(self, num_blocks: int, heads: Heads) -> torch.Tensor:
        """Reserve one layer's KV blocks, one a row. A CPU's memory is touched only as they are used."""

    @abstractmethod
    def new_program(self, capacity: BatchLimits) -> Program[Matrix]: ...

    @abstractmethod
    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        """Pick a token for each draw, on the device. `logits` is the top of one of a program's buffers."""
