"""Families with recurrent layers beside their attention."""

from dataclasses import replace

from aviary.modeling.families.family import HEAD_NORMS, Config, Experts, Family

_NEMOTRON_LAYERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "moe": "E",
    "mlp": "-",
}


def _qwen_layer(config: Config, index: int) -> Config:
    kinds = config.get("layer_types")
    is_linear = (
        kinds[index] == "linear_attention" if kinds else (index + 1) % config["full_attention_interval"]
    )
    return {"mixer": "delta"} if is_linear else {}


def _nemotron_layer(config: Config, index: int) -> Config:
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
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    required={"attn_output_gate": True},
)

HYBRID = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": replace(
        _QWEN,
        experts=Experts(shared="mlp.shared_expert.", shared_gate="mlp.shared_expert_gate"),
        defaults={**_QWEN.defaults, "norm_topk_prob": True},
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
