"""Families with recurrent layers beside their attention."""

from dataclasses import replace

from aviary.modeling.families.classic import sparse_qwen_layer
from aviary.modeling.families.family import HEAD_NORMS, Config, DraftHeadNames, Experts, Family

_NEMOTRON_LAYERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "moe": "E",
    "mlp": "-",
}


def _qwen_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one Qwen3.5 layer: the gated delta rule, or full attention."""
    kinds = config.get("layer_types")
    is_linear = (
        kinds[index] == "linear_attention" if kinds else (index + 1) % config["full_attention_interval"]
    )
    return {"mixer": "delta"} if is_linear else {}


def _qwen_next_layer(config: Config, index: int) -> Config:
    """Return one Qwen3-Next layer's config overrides: delta rule or attention, and dense MLP or MoE."""
    return {**_qwen_layer(config, index), **sparse_qwen_layer(config, index)}


def _liquid_mixer(config: Config, index: int) -> Config:
    """Return the config override that makes an LFM2 layer a convolution, unless it has attention."""
    kinds = config.get("layer_types")
    attends = kinds[index] != "conv" if kinds else index in config.get("full_attn_idxs", (index,))
    return {} if attends else {"mixer": "convolution"}


def _liquid_layer(config: Config, index: int) -> Config:
    """Return one LFM2 layer's config overrides: convolution or attention, and its adjusted MLP size."""
    size = config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        size = int(2 * size / 3)
        if multiplier := config.get("block_ffn_dim_multiplier"):
            size = int(multiplier * size)
            size += -size % config["block_multiple_of"]
    return {**_liquid_mixer(config, index), "intermediate_size": size}


def _liquid_moe_layer(config: Config, index: int) -> Config:
    """Return one LFM2 MoE layer's config overrides: convolution or attention, and dense MLP or MoE."""
    return {
        **_liquid_mixer(config, index),
        **({"num_experts": 0} if index < config["num_dense_layers"] else {}),
    }


def _nemotron_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one Nemotron-H layer: Mamba, attention, experts or an MLP."""
    kind = config["layer_kinds"][index]
    kind = _NEMOTRON_LAYERS.get(kind, kind)
    own: dict[str, object] = {
        "mixer": {"M": "mamba", "*": "attention", "E": None, "-": None}[kind],
        "has_rope": False,
    }
    own |= {} if kind == "E" else {"num_experts": 0}
    return own | ({"intermediate_size": 0} if own["mixer"] else {})


_QWEN = Family(
    head_norms=HEAD_NORMS,
    gates_attention=True,
    norm_offset=1,
    of_layer=_qwen_layer,
    draft_head=DraftHeadNames(
        ("mtp.layers.0.",), "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    ),
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    required={"attn_output_gate": True},
)
_QWEN_MOE = replace(
    _QWEN,
    experts=Experts(shared="mlp.shared_expert.", shared_gate="mlp.shared_expert_gate"),
    defaults={**_QWEN.defaults, "norm_topk_prob": True},
)
_LIQUID = Family(
    attention_norm="operator_norm",
    head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_out="self_attn.out_proj",
    recurrent="conv.",
    mlp_norm="ffn_norm",
    up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
    final_norm="embedding_norm",
    of_layer=_liquid_layer,
    renamed={
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    },
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    },
)

HYBRID = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN_MOE,
    "qwen3_next": replace(
        _QWEN_MOE,
        of_layer=_qwen_next_layer,
        # Its config does not mention the multi-token head that its weights have.
        defaults={**_QWEN_MOE.defaults, "fuses_delta_inputs": True, "mtp_num_hidden_layers": 1},
    ),
    "lfm2": _LIQUID,
    "lfm2_moe": replace(
        _LIQUID,
        experts=Experts(
            "feed_forward.gate",
            "feed_forward.experts",
            ("w1", "w3"),
            "w2",
            sigmoid=True,
            biases="feed_forward.expert_bias",
        ),
        of_layer=_liquid_moe_layer,
        defaults={**_LIQUID.defaults, "norm_topk_prob": True, "num_dense_layers": 2},
        required={"use_expert_bias": True},
    ),
    "nemotron_h": Family(
        roots=("backbone.", "model."),
        embedding="embeddings",
        attention_norm="norm",
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        attention_out="mixer.o_proj",
        recurrent="mixer.",
        mlp_norm="norm",
        up=("mixer.up_proj",),
        gated=False,
        down="mixer.down_proj",
        experts=Experts(
            "mixer.gate",
            "mixer.experts",
            ("up_proj",),
            shared="mixer.shared_experts.",
            sigmoid=True,
            biases="mixer.gate.e_score_correction_bias",
            latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
        ),
        final_norm="norm_f",
        aliases={r"^(backbone|model)\.(embed_tokens|embedding)\.": r"\1.embeddings."},
        draft_head=DraftHeadNames(
            ("mtp.layers.0.", "mtp.layers.1."),
            embedding_norm="mtp.layers.0.enorm",
            state_norm="mtp.layers.0.hnorm",
            join="mtp.layers.0.eh_proj",
            final_norm="mtp.layers.1.final_layernorm",
        ),
        of_layer=_nemotron_layer,
        renamed={
            "hybrid_override_pattern": "layer_kinds",
            "layers_block_type": "layer_kinds",
            "mlp_hidden_act": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
            "n_routed_experts": "num_experts",
            "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
            "n_groups": "linear_num_key_heads",
            "mamba_num_heads": "linear_num_value_heads",
            "ssm_state_size": "linear_key_head_dim",
            "mamba_head_dim": "linear_value_head_dim",
            "conv_kernel": "linear_conv_kernel_dim",
        },
        defaults={"head_dim": 128, "hidden_act": "relu2", "rms_norm_eps": 1e-5, "norm_topk_prob": True},
        required={"mamba_hidden_act": "silu"},
    ),
}
