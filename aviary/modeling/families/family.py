"""The records that describe a model family: its tensors' names, and how it differs from Llama."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Config = Mapping[str, Any]


class Experts(NamedTuple):
    """The names of a mixture-of-experts layer's tensors, and how it routes.

    A checkpoint may also stack all experts of a layer, as gate_up_proj or up_proj, and down_proj.
    """

    router: str = "mlp.gate"
    module: str = "mlp.experts"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    shared: str = ""  # The prefix of a shared expert's projections.
    shares_mlp: bool = False  # The shared expert has the names of the family's MLP.
    shared_gate: str | None = None
    sigmoid: bool = False
    biases: str | None = None  # The bias that is added to the router's scores when experts are chosen.
    weighs_inputs: bool = False
    interleaved: bool = False  # Stacked gate and up rows alternate.
    latent: tuple[str, str] | None = None  # The projections into the experts' smaller space, and back.
    # Gemma 4's experts run beside the MLP. These norm their input, the MLP's result and their own.
    norms: tuple[str, str, str] | None = None


class AttentionGate(NamedTuple):
    """A projection of the hidden state that scales attention's result."""

    module: str
    activation: Literal["sigmoid", "softplus"]


class DraftHeadNames(NamedTuple):
    """Where a multi-token head's tensors are. {0} stands for the layer after the model's last."""

    layers: tuple[str, ...]
    embedding_norm: str
    state_norm: str
    join: str  # The projection of the embedding and the hidden state, concatenated.
    final_norm: str
    state_first: bool = False

    def in_full(self, root: str, layers: int) -> "DraftHeadNames":
        """Return a copy with the MTP head's full tensor names: prefixed by `root`, with `layers` for {0}."""

        def complete(name: str) -> str:
            """Add the root prefix and the layer number to a tensor name, unless it begins with "mtp."."""
            return name if name.startswith("mtp.") else root + name.format(layers)

        return self._replace(
            layers=tuple(map(complete, self.layers)),
            embedding_norm=complete(self.embedding_norm),
            state_norm=complete(self.state_norm),
            join=complete(self.join),
            final_norm=complete(self.final_norm),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """How a family names its tensors and config keys, and how it differs from Llama, the default."""

    # The possible prefixes of all tensor names but the output head's.
    roots: tuple[str, ...] = (
        "model.",
        "model.language_model.",
        "language_model.model.",
        "model.text_model.",
        "model.language_model.language_model.",
        "model.language_model.language_model.language_model.",
        "language_model.",
        "",
    )
    embedding: str = "embed_tokens"
    positions: str | None = None  # Learned position embeddings, in place of RoPE.
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one fused name.
    qkv_order: Literal["by_kind", "by_head"] = "by_kind"  # The order of a fused matrix's rows.
    gates_attention: bool = False  # Each head's query is followed by a gate for its result.
    attention_gate: AttentionGate | None = None
    norms_all_heads: bool = False  # The QK norm spans all heads at once, not each head by itself.
    norms_values: bool = False
    sinks: str | None = None
    recurrent: str = "linear_attn."
    layer_factor: str | None = None  # A scalar that multiplies the hidden state after each layer.
    head_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    # Or one name, if they are fused or there is no gate.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    gated: bool = True
    down: str = "mlp.down_proj"
    experts: Experts | None = None
    result_norms: tuple[str, str] | None = None  # Norms of the attention's and the MLP's outputs.
    final_norm: str = "norm"
    heads: tuple[str, ...] = ("lm_head", "language_model.lm_head")  # The first that exists is used.
    transposed: bool = False  # A layer's matrices are [inputs, outputs].
    norm_offset: float = 0  # Added to each norm's scales.
    offsets_final_norm: bool = True
    scales_embedding: bool = False  # Multiply embeddings by sqrt(hidden_size).
    norms_embedding: bool = False
    # Other names under which its tensors are published: a regular expression, and what replaces it.
    aliases: Mapping[str, str] = field(default_factory=dict)
    draft_head: DraftHeadNames | None = None  # If its checkpoints may have a multi-token head.
    # Whether a layer has the sliding window, if config.json lists no layer_types.
    slides: Callable[[Config, int], bool] = lambda *_: False
    # The keys that differ for one layer. spec.py names those that it reads.
    of_layer: Callable[[Config, int], Config] = lambda *_: {}
    renamed: Mapping[str, str] = field(default_factory=dict)  # Its keys in config.json, and Llama's for them.
    defaults: Config = field(default_factory=dict)  # For the keys that a config.json may leave out.
    required: Config = field(default_factory=dict)  # With another value, the model goes to transformers.

    @property
    def shared_expert(self) -> tuple[tuple[str, ...], str] | None:
        """The names of the shared expert's gate and up projections and of its down projection, or None."""
        if not self.experts or not (self.experts.shared or self.experts.shares_mlp):
            return None
        if self.experts.shares_mlp:
            return self.up, self.down
        prefix = self.experts.shared
        return tuple(prefix + name for name in self.experts.up), prefix + self.experts.down

    def root_in(self, names: Container[str]) -> str:
        """Return the prefix of the language model's tensors among `names`, or the usual one if none fits."""
        found = (root for root in self.roots if f"{root}{self.embedding}.weight" in names)
        return next(found, self.roots[0])


HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
