"""The families that the one decoder runs: where each keeps its tensors, and how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NamedTuple

Config = Mapping[str, Any]


class Experts(NamedTuple):
    router: str
    gate_up: tuple[str, str]  # With a place for the expert's number.
    down: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    roots: tuple[str, ...] = ("model.", "")  # What may stand before all names but the head's.
    embedding: str = "embed_tokens"
    positions: str | None = None  # Learned ones, in place of RoPE.
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or all in one.
    qkv_order: Literal["by_kind", "by_head"] = "by_kind"  # Of the rows, if they are all in one.
    head_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # Or both in one, or with no gate.
    gated: bool = True
    down: str = "mlp.down_proj"
    experts: Experts | None = None
    result_norms: tuple[str, str] | None = None  # Of what attention and the MLP add to the hidden state.
    final_norm: str = "norm"
    heads: tuple[str, ...] = ("lm_head",)  # The first that exists.
    transposed: bool = False  # A layer's matrices are [inputs, outputs].
    norm_offset: float = 0  # Added to each norm's scales.
    scales_embedding: bool = False  # By the root of the hidden size.
    # Whether a layer has the sliding window, if config.json lists no layer_types.
    slides: Callable[[Config, int], bool] = lambda *_: False
    renamed: Mapping[str, str] = field(default_factory=dict)  # Its keys in config.json, and Llama's for them.
    defaults: Config = field(default_factory=dict)  # For the keys that a config.json may leave out.
    required: Config = field(default_factory=dict)  # With another value, the model goes to transformers.


_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")

_MISTRAL = Family(
    slides=lambda *_: True,
    defaults={"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
)
_QWEN2 = Family(
    slides=lambda config, layer: config["use_sliding_window"] and layer >= config["max_window_layers"],
    defaults={"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
)
_GEMMA2 = Family(
    mlp_norm="pre_feedforward_layernorm",
    result_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    norm_offset=1,
    scales_embedding=True,
    slides=lambda _, layer: layer % 2 == 0,
    renamed={"hidden_activation": "hidden_act"},
    defaults={
        "vocab_size": 256000,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    required={"use_bidirectional_attention": False},
)
_GEMMA3 = replace(
    _GEMMA2,
    roots=("model.", "language_model.model.", "model.language_model."),
    heads=("lm_head", "language_model.lm_head"),
    head_norms=_HEAD_NORMS,
    slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
    defaults={
        **_GEMMA2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
)

# By the config's model_type.
FAMILIES: Final[Mapping[str, Family]] = {
    "llama": Family(),
    "mistral": _MISTRAL,
    "mixtral": replace(
        _MISTRAL,
        experts=Experts(
            "block_sparse_moe.gate",
            ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
            "block_sparse_moe.experts.{}.w2",
        ),
        renamed={"num_local_experts": "num_experts"},
        defaults={
            **_MISTRAL.defaults,
            "sliding_window": None,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "norm_topk_prob": True,
        },
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(_QWEN2, head_norms=_HEAD_NORMS, defaults={**_QWEN2.defaults, "head_dim": 128}),
    "qwen3_moe": replace(
        _QWEN2,
        head_norms=_HEAD_NORMS,
        experts=Experts(
            "mlp.gate", ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"), "mlp.experts.{}.down_proj"
        ),
        slides=lambda config, _: config["use_sliding_window"],
        renamed={"num_local_experts": "num_experts"},
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,  # Its vision tower is left out.
    "phi3": Family(
        qkv=("self_attn.qkv_proj",),
        up=("mlp.gate_up_proj",),
        slides=lambda *_: True,
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    ),
    "gpt2": Family(
        roots=("transformer.", ""),
        embedding="wte",
        positions="wpe",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        gated=False,
        down="mlp.c_proj",
        final_norm="ln_f",
        transposed=True,
        renamed={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        defaults={"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
    "gpt_neox": Family(
        roots=("gpt_neox.",),
        embedding="embed_in",
        qkv=("attention.query_key_value",),
        qkv_order="by_head",
        attention_out="attention.dense",
        up=("mlp.dense_h_to_4h",),
        gated=False,
        down="mlp.dense_4h_to_h",
        final_norm="final_layer_norm",
        heads=("embed_out", "lm_head"),
        renamed={
            "layer_norm_eps": "rms_norm_eps",
            "rotary_pct": "partial_rotary_factor",
            "rotary_emb_base": "rope_theta",
        },
        defaults={
            "hidden_act": "gelu",
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.25,
            "use_parallel_residual": True,
        },
    ),
}
