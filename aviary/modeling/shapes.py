"""A checkpoint's shape, as the one decoder sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from aviary.modeling.families.family import Family
from aviary.modeling.formats.base import WeightFormat

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu2"]


class AttentionSpec(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float
    window: int  # The sliding window's length, or 0 for full attention.
    chunked: bool  # The window is a fixed chunk of positions.
    rope: Mapping[str, Any]  # Empty if the layer has no RoPE.
    interleaved: bool  # RoPE rotates adjacent pairs, and not a head's two halves.
    head_norms: Literal["learned", "plain", None]
    key_is_value: bool
    gates_whole_heads: bool  # The family's attention gate has one value for each head.
    # For (a, b, c), queries are scaled by 1 + a * log(1 + (position + c) // b).
    temperature: tuple[float, int, int] | None
    lender: int | None  # The earlier layer whose keys and values it reads, if it has none of its own.


class IndexerSpec(NamedTuple):
    heads: int
    dim: int
    tokens: int  # How many cached tokens each row attends to.
    interleaved: bool


class LatentSpec(NamedTuple):
    heads: int
    query_rank: int  # 0 if queries are made in one step.
    rank: int
    rope_dim: int
    plain_dim: int  # The part of a query head that RoPE does not rotate.
    value_dim: int
    scale: float
    rope: Mapping[str, Any]
    interleaved: bool
    indexer: IndexerSpec | None
    lender: int | None  # The earlier layer whose choice of tokens it takes.


class RecurrentSpec(NamedTuple):
    """The shape of a recurrent or convolution layer.

    A plain convolution has no heads. Runs of `value_dim` channels are sharded as if they were heads.
    """

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    kind: Literal["delta", "fused delta", "mamba", "convolution"]
    lender: None = None


class ExpertsSpec(NamedTuple):
    number: int
    size: int
    width: int  # The width of an expert's input and output.
    is_latent: bool
    chosen: int  # How many experts each token is routed to.
    normalize: bool
    groups: int
    kept_groups: int
    scale: float


class LayerSpec(NamedTuple):
    mixer: AttentionSpec | LatentSpec | RecurrentSpec | None
    mlp_size: int  # The MLP's intermediate size, or with experts the shared expert's. 0 means none.
    experts: ExpertsSpec | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    name: str
    family: Family
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    usual_context: int  # The context to use if the model file gives none.
    norm_epsilon: float
    result_norm_epsilon: float
    # The hidden state is kept divided by the factor of the layers' results, which then need none.
    hidden_scale: float
    embedding_scale: float
    logit_scale: float
    activation: ActivationName
    swiglu: tuple[float, float] | None  # A clamped SwiGLU's alpha and limit, in place of the activation.
    logit_softcap: float
    parallel: bool  # The MLP reads the hidden state as it was before attention.
    layer_input_size: int  # Each layer has an embedding of its own, of this width.
    tied_head: bool
    weight_format: WeightFormat | None

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, RecurrentSpec) for layer in self.layers)
