"""Families whose layers are all plain attention, with an MLP or with experts chosen by a softmax."""

from dataclasses import replace

from aviary.modeling.families.family import HEAD_NORMS, AttentionGate, Config, DraftHeadNames, Experts, Family


def sparse_qwen_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one layer of a Qwen MoE, which may be dense."""
    is_dense = index in config.get("mlp_only_layers", ()) or (index + 1) % config.get(
        "decoder_sparse_step", 1
    )
    return {"num_experts": 0} if is_dense else {}


def _smol_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one layer of SmolLM3, which may have no RoPE."""
    return {"has_rope": has_rope(config, index)}


def _searched_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one layer of a Nemotron-NAS, a pruned Llama.

    It may lack attention, and has an MLP of its own size.
    """
    attention, mlp = (config["block_configs"][index][part] for part in ("attention", "ffn"))
    own = {f"block_configs {key}": value for part in (attention, mlp) for key, value in part.items() if value}
    if attention.get("no_op") or attention.get("replace_with_linear"):
        own["mixer"] = None
    else:
        own["num_key_value_heads"] = config["num_attention_heads"] // attention["n_heads_in_group"]
    if mlp.get("no_op") or mlp.get("replace_with_linear"):
        return own | {"intermediate_size": 0}
    size = (
        mlp.get("intermediate_size") or -(-int(2 * mlp["ffn_mult"] * config["hidden_size"] / 3) // 256) * 256
    )
    return own | {"intermediate_size": size}


def _glimmer_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one layer of Muse Glimmer: its RoPE and attention scale."""
    thetas = config.get("layer_rope_theta")
    return {
        "has_rope": bool(thetas[index]) if thetas else _glimmer_slides(config, index),
        "attention_multiplier": config["qk_scale_factor"] * config["head_dim"] ** -0.5,
    }


def _glimmer_slides(config: Config, index: int) -> bool:
    """Return whether a Muse Glimmer layer has a sliding window: all but every fourth from the end."""
    return bool((config["num_hidden_layers"] - 1 - index) % 4)


def has_rope(config: Config, index: int) -> bool:
    """Return whether a layer applies RoPE, in a family where some layers do not."""
    listed = config.get("no_rope_layers")  # Despite its name, a true entry means that the layer has RoPE.
    return bool(listed[index] if listed else (index + 1) % config.get("no_rope_layer_interval", 4))


MIXTRAL_EXPERTS = Experts("block_sparse_moe.gate", "block_sparse_moe.experts", ("w1", "w3"), "w2")
_MISTRAL = Family(
    slides=lambda *_: True,
    defaults={"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
)
_QWEN2 = Family(
    slides=lambda config, layer: config["use_sliding_window"] and layer >= config["max_window_layers"],
    defaults={"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
)
GEMMA2 = Family(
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
    GEMMA2,
    head_norms=HEAD_NORMS,
    slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
    defaults={
        **GEMMA2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
)

_QWEN3 = replace(_QWEN2, head_norms=HEAD_NORMS, defaults={**_QWEN2.defaults, "head_dim": 128})
_QWEN3_MOE = replace(
    _QWEN2,
    head_norms=HEAD_NORMS,
    experts=Experts(),
    slides=lambda config, _: config["use_sliding_window"],
    of_layer=sparse_qwen_layer,
    renamed={"num_local_experts": "num_experts"},
)

CLASSIC = {
    "llama": Family(),
    "mistral": _MISTRAL,
    "mixtral": replace(
        _MISTRAL,
        experts=MIXTRAL_EXPERTS,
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
    "mimo": replace(
        _QWEN2,
        draft_head=DraftHeadNames(
            ("mtp_layers.0.",),
            embedding_norm="mtp_layers.0.token_layernorm",
            state_norm="mtp_layers.0.hidden_layernorm",
            join="mtp_layers.0.input_proj",
            final_norm="mtp_layers.0.final_layernorm",
            state_first=True,
        ),
    ),
    "nemotron-nas": Family(
        of_layer=_searched_layer,
        required={
            f"block_configs {key}": None
            for key in ("replace_with_linear", "sparsify", "window_length", "num_sink_tokens", "hidden_act")
        },
    ),
    "muse_glimmer_text": Family(
        mlp_norm=GEMMA2.mlp_norm,
        result_norms=GEMMA2.result_norms,
        attention_gate=AttentionGate("self_attn.gate_proj", "sigmoid"),
        norm_offset=1,
        offsets_final_norm=False,
        norms_embedding=True,
        slides=_glimmer_slides,
        of_layer=_glimmer_layer,
        renamed={"hidden_activation": "hidden_act"},
        defaults={
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "post_norm_eps": 1e-8,
            "plain_head_norms": True,
            "qk_scale_factor": 3.87,
            "sliding_window": 2048,
            "output_multiplier": 26**-0.5,
            "final_logit_softcapping": 20,
        },
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    # Text has the same position on all three axes of their RoPE.
    "qwen2_vl_text": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen3_vl_text": replace(_QWEN3, defaults={**_QWEN3.defaults, "rope_theta": 5e5}),
    "qwen3_vl_moe_text": replace(
        _QWEN3_MOE, defaults={**_QWEN2.defaults, "rope_theta": 5e5, "norm_topk_prob": True}
    ),
    "ministral3": replace(
        _MISTRAL,
        defaults={**_MISTRAL.defaults, "sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5},
    ),
    "smollm3": Family(
        slides=lambda config, layer: config.get("use_sliding_window", False) and not has_rope(config, layer),
        of_layer=_smol_layer,
        defaults={"rope_theta": 2e6, "tie_word_embeddings": True},
    ),
    "gemma2": GEMMA2,
    "gemma3_text": _GEMMA3,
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
