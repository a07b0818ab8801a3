"""What a decoder asks of its kernels.

A decoder records its forward pass once, as a `Program` over fixed buffers, and runs it for each batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch

from aviary.errors import SetupError
from aviary.kernels.batch import BLOCK_TOKENS, Batch
from aviary.kernels.blocks import Blocks
from aviary.kernels.memory import lazy_zeros
from aviary.kernels.quantize import Grouped

Matrix = TypeVar("Matrix")
Weight = torch.Tensor | Grouped | Blocks


class Swiglu(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), with both clamped to `limit`."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "softplus"] | Swiglu


class BatchLimits(NamedTuple):
    """The size of the largest batch that a program must take."""

    rows: int
    outputs: int  # Rows that need logits. It also bounds the number of sequences.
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
    """The options of one attention layer."""

    # For each position, its cosines and then its sines. Dimensions beyond its width are not rotated.
    rotations: torch.Tensor
    scale: float
    window: int = 0  # How many tokens a query sees, its own included. 0 is all.
    softcap: float = 0
    norms: tuple[Norm, Norm] | None = None  # RMS norms of each query head and each key head.
    cache_group: int = 0  # Which of a batch's block tables it uses.
    chunked: bool = False  # A query sees back only to the last multiple of the window.
    borrows: bool = False  # Shares an earlier layer's KV cache, so the rows have only queries.
    sinks: torch.Tensor | None = None  # Each query head's attention sink: a score with no value.
    gains: torch.Tensor | None = None  # For each position, a factor of its queries.
    # Bidirectional, up to the batch's `sights`, which end within each sequence's rows.
    sees_ahead: bool = False


class Latents(NamedTuple):
    """The options of one latent attention layer, which caches one vector per token as both key and value."""

    heads: int
    scale: float
    cache_group: int = 0
    sparse: bool = False  # A row reads only the tokens that the last `select` chose for it.


class Recurrence(NamedTuple):
    """The weights of a recurrent layer: a short convolution, then a decaying state for each head.

    With no heads it is the convolution alone, without an activation, and its result is left in its input.
    """

    key_heads: int  # Query and key heads, each shared by several value heads.
    heads: int
    key_dim: int
    value_dim: int
    taps: torch.Tensor  # [tap, channel], and then a row of biases.
    decays: torch.Tensor  # Each head's log decay of its state, per unit of its rate (Mamba's A).
    rate_biases: torch.Tensor
    skips: torch.Tensor | None  # Mamba-2's skip weights (D). None means the gated delta rule.

    @property
    def state_floats(self) -> int:
        """The floats in one sequence's recurrent state: the convolution's inputs and the heads' matrices."""
        taps, channels = len(self.taps) - 1, self.taps.shape[1]
        matrices = self.heads * self.key_dim * (self.value_dim + -self.value_dim % 16)
        return (taps - 1) * (channels + -channels % 16) + matrices


class Routing(NamedTuple):
    """How a mixture of experts routes: top-`chosen` by score, weighted by softmax or sigmoid."""

    scores: torch.Tensor
    chosen: int
    normalize: bool  # Whether the weights taken are made to add up to one.
    sigmoid: bool = False
    biases: torch.Tensor | None = None  # Added to the sigmoids, for the choice alone.
    gains: torch.Tensor | None = None  # A factor of each expert's routing weight.
    groups: int = 1
    kept_groups: int = 1  # Experts are chosen from this many groups, ranked by their two best scores.
    weighs_inputs: bool = False  # The routing weights scale the experts' inputs, not their results.
    first: int = 0  # The index of this rank's first expert. Experts outside its branches are on other ranks.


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
    """A recorded list of operations, which `run` replays for each batch.

    Each operation works on its buffers' live rows: one for each token, until `keep_output_rows`.
    """

    @abstractmethod
    def buffer(self, width: int, *, logits: bool = False, precise: bool = False) -> torch.Tensor:
        """Allocate an activation buffer of `width` columns, with a row for each token of the largest batch.

        With `logits`, it has rows only for tokens that need logits. `logits` and `precise` both mean float32.
        """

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
        """Record the lookup of the batch's tokens in `table`, plus any learned position embeddings.

        `table` holds only the ids `tokens`, this rank's shard. Other tokens give zeros.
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
        """Record `out = activation(norm(x) @ weight.T + extra)`. With `add`, add to `out` instead."""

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
        """Record an MoE or LoRA layer, which writes each row's weighted sum of its `branches` to `out`.

        A branch is the two matrices of an expert, or without `routing` of a LoRA adapter. All have one shape
        and one format. A row with no branch gives zeros.
        """

    @abstractmethod
    def linear_by_head(self, x: torch.Tensor, weights: Matrix, out: torch.Tensor) -> None:
        """Record the product of each head of `x` with its own matrix, of those that `pack_heads` made."""

    @abstractmethod
    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, heads: Heads, style: Attention, out: torch.Tensor
    ) -> None:
        """Record one attention layer: RoPE, the KV cache write for all rows, and then paged attention.

        It is causal, unless `style` says otherwise.
        """

    @abstractmethod
    def select(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        count: int,
        cache_group: int,
    ) -> None:
        """Record sparse attention's indexer: cache `keys`, and choose each row's `count` best tokens.

        A token's score is the sum over heads of `weights` times the ReLU of query times key.
        """

    @abstractmethod
    def latent_attention(
        self,
        queries: torch.Tensor,
        rotated: torch.Tensor,
        entries: torch.Tensor,
        cache: torch.Tensor,
        style: Latents,
        out: torch.Tensor,
    ) -> None:
        """Record multi-head latent attention (MLA): cache `entries`, and attend to the cache.

        An entry is a token's latent, which is both key and value, and then its RoPE key. `queries` are
        multiplied with the latents, and `rotated`, the queries' RoPE part, with the RoPE keys.
        """

    @abstractmethod
    def recur(
        self, x: torch.Tensor, rates: torch.Tensor, states: torch.Tensor, how: Recurrence, out: torch.Tensor
    ) -> None:
        """Record a Mamba-2 or gated delta rule layer, which updates each sequence's slot in `states`.

        `x` holds the queries, keys and values, and is overwritten. `rates` has each head's time step (dt),
        and for the delta rule then each head's gate.
        """

    @abstractmethod
    def add(self, x: torch.Tensor, out: torch.Tensor, *, norm: Norm | None = None, factor: float = 1) -> None:
        """Record `out = (out + norm(x)) * factor`."""

    @abstractmethod
    def normalize(self, x: torch.Tensor, norm: Norm, size: int) -> None:
        """Record an in-place norm over each run of `size` columns. The scales cover all columns."""

    @abstractmethod
    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation | None) -> None:
        """Record `x *= activation(gates)`. `gates` has a column for each of `x`, or one for all."""

    @abstractmethod
    def look_up(self, table: torch.Tensor, out: torch.Tensor) -> None:
        """Record copying to each token's row of `out` the row of `table` for that token's LoRA adapter.

        Row 0 of `table` is for tokens with no adapter.
        """

    @abstractmethod
    def rotate(self, x: torch.Tensor, rotations: torch.Tensor, dim: int) -> None:
        """Record in-place RoPE on heads of `dim` columns."""

    @abstractmethod
    def reorder(self, x: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
        """Record a gather of `columns` from `x` into `out`. A negative column gives zeros."""

    @abstractmethod
    def keep_output_rows(self, *buffers: torch.Tensor) -> None:
        """Record moving the rows that need logits to the top of `buffers`, and dropping the others."""

    @abstractmethod
    def call(self, function: Callable[[int], None], *, replayable: bool = True) -> None:
        """Record a callback in the forward pass, such as an all-reduce. It takes the padded row count.

        On a GPU, a `replayable` function's work is captured in the CUDA graphs, and it is not called again.
        """

    def compile(self) -> None:
        """End the recording, and compile or capture it for each batch size. By default it does nothing.

        All ranks must call it together.
        """

    @abstractmethod
    def run(self, batch: Batch) -> None:
        """Replay the recorded operations on a batch."""

    @abstractmethod
    def progress(self) -> int:
        """Return a count that grows as work is done, to detect stalls. Other threads may call this."""

    def timings(self) -> dict[str, float]:
        """Return the last run's seconds by kind of operation, if they are known."""
        return {}


class Kernels(ABC, Generic[Matrix]):
    """One device's way to pack weights, allocate caches, record forward passes and sample."""

    name: str
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16
    weight_bytes: int = 0  # The total size of all that `pack` has returned.
    # Whether `pack` returns only host tensors and plain values, which can be saved to disk.
    can_keep_packed: bool = False

    @abstractmethod
    def pack(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        bits: int = 16,
    ) -> Matrix:
        """Copy an [outputs, inputs] matrix into the kernels' layout.

        A gated matrix has its gate rows above its up rows, and yields activation(gate) * up.
        With 8 or 4 `bits`, a tensor is quantized.
        """

    def new_slot(self, outputs: int, inputs: int) -> Matrix:
        """Return a zeroed LoRA matrix that `fill_slot` can overwrite, even once a program records it."""
        return self.pack(torch.zeros(outputs, inputs, dtype=self.dtype))

    def lay_out_slot(self, weight: torch.Tensor) -> torch.Tensor:
        """Convert a LoRA matrix to the layout that `fill_slot` takes. Any thread may call it.

        By default the matrix is returned unchanged.
        """
        return weight

    def fill_slot(self, slot: Any, content: torch.Tensor | None) -> None:
        """Overwrite a LoRA slot's matrix in place with what `lay_out_slot` returned, or with zeros."""
        data: torch.Tensor = slot[0]
        data.zero_() if content is None else data.copy_(content)

    def pack_fp8(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        """Pack a matrix as FP8, in kernels that support it. This default raises SetupError."""
        raise SetupError("quantize: fp8 needs a GPU of compute capability 8.9 or more. Use int8.")

    @abstractmethod
    def pack_heads(self, weights: torch.Tensor) -> Matrix:
        """Pack [head, output, input] matrices for `linear_by_head`."""

    @abstractmethod
    def block_bytes(self, heads: Heads) -> int:
        """Return the bytes in one KV block of one layer."""

    def cache_room(self, host_budget: int) -> int:
        """Return how many bytes the KV cache may take: by default `host_budget`, unchanged.

        Kernels on a device whose memory torch does not see override it.
        """
        return host_budget

    def latent_bytes(self, width: int) -> int:
        """Return the bytes in one layer's KV block of MLA latent vectors, each of `width` values."""
        return BLOCK_TOKENS * width * self.dtype.itemsize

    def reserve(self, count: int, size: int) -> torch.Tensor:
        """Allocate `count` zeroed rows of `size` bytes. On a CPU, pages are committed only when used."""
        if self.device == "cpu":
            return lazy_zeros((count, size), torch.int8, huge=True)
        return torch.zeros((count, size), dtype=torch.int8, device=self.device)

    def new_cache(self, num_blocks: int, heads: Heads) -> torch.Tensor:
        """Allocate one layer's zeroed KV cache, as a row of bytes for each block."""
        return self.reserve(num_blocks, self.block_bytes(heads))

    @abstractmethod
    def new_program(self, capacity: BatchLimits) -> Program[Matrix]:
        """Begin recording a forward pass, for batches up to `capacity`."""

    @abstractmethod
    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        """Sample a token id for each of `draws`, which give a row of `logits` and its sampling parameters.

        `logits` must be the first rows of one of a program's buffers. The result stays on the device.
        """
