"""A tiny shape for each native family, and for each thing that varies within one."""

import json
import random

from tests.support.checkpoints import make_tiny, perturb

TOKENS = random.Random(0).choices(range(300), k=70)  # Well beyond every window below.


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


_TRAINED = {"original_max_position_embeddings": 64}
_FACTORS = {"short_factor": [1 + n / 9 for n in range(6)], "long_factor": [2.0 + n for n in range(6)]}
_GEMMA = {"head_dim": 32, "sliding_window": 19, "query_pre_attn_scalar": 20}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 3}
_NO_GQA = {"num_key_value_heads": ...}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_SIGMOID = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
}
_SIGMOID |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
_LATENT = _SIGMOID | {"kv_lora_rank": 40, "q_lora_rank": 48, "qk_rope_head_dim": 8, "num_key_value_heads": 6}
_LATENT |= {"qk_nope_head_dim": 20, "v_head_dim": 24}
_LATENT |= {"rms_norm_eps": 1e-6}  # transformers gives the latents' norms no other.
_INDEXED = _LATENT | {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 37}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_DELTA |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_MAMBA = {
    "model_type": "nemotron_h",
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 20,
    "n_groups": 2,
}
_MAMBA |= {"head_dim": 16, "chunk_size": 16, "num_hidden_layers": ...}
_GEMMA4 = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 19}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 16}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "residual_multiplier": 0.4}
_GRANITE |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}
_LIQUID = {"layer_types": ["conv", "full_attention", "conv"]}

CLASSIC = {
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama-odd-sizes": {"head_dim": 24, "intermediate_size": 77, "shard_size": "200KB"},
    "llama-linear": rope("linear", factor=4.0),
    "llama-dynamic": rope("dynamic", factor=2.0),
    "llama3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_TRAINED),
    "mistral": {"model_type": "mistral", "sliding_window": 21},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 72},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 32,
        "max_window_layers": 1,
    },
    "qwen2-yarn": {"model_type": "qwen2"} | rope("yarn", factor=32.0, **_TRAINED),
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3_moe": {"model_type": "qwen3_moe", "mlp_only_layers": [1]} | _EXPERTS,
    "qwen3_moe-normalized": {"model_type": "qwen3_moe", "norm_topk_prob": True} | _EXPERTS,
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"model_type": "phi3", "sliding_window": 25},
    "phi3-long": {"model_type": "phi3"} | _TRAINED | rope("longrope", partial_rotary_factor=0.75, **_FACTORS),
    "phi3-short": {"model_type": "phi3", "original_max_position_embeddings": 128}
    | rope("longrope", partial_rotary_factor=0.75, **_FACTORS),
    "gpt2": {"model_type": "gpt2", "intermediate_size": ...} | _NO_GQA,
    "gpt_neox": {"model_type": "gpt_neox"} | _NO_GQA,
    "gpt_neox-serial": {"model_type": "gpt_neox", "use_parallel_residual": False, "hidden_act": "gelu_fast"}
    | _NO_GQA,
}
RECENT = {
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "ministral3": {"model_type": "ministral3", "head_dim": 16}
    | rope(
        "yarn",
        factor=128.0,
        original_max_position_embeddings=16,
        llama_4_scaling_beta=0.3,
        mscale=1.0,
        mscale_all_dim=1.0,
    ),
    "glm4_moe": {"model_type": "glm4_moe", "use_qk_norm": True, "attention_bias": True} | _SIGMOID,
    "minimax_m2": {"model_type": "minimax_m2", "rotary_dim": 8} | _LOCAL | {"num_key_value_heads": 1},
    "gpt_oss": {"model_type": "gpt_oss", "sliding_window": 19, "swiglu_limit": 1.5} | _LOCAL,
    "llama4": {"model_type": "llama4_text", "attention_chunk_size": 24, "floor_scale": 16, "attn_scale": 0.3}
    | {"no_rope_layer_interval": 2, "moe_layers": [0, 2], "intermediate_size_mlp": 80}
    | _LOCAL,
    "gemma4_moe": _GEMMA4
    | {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
    }
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 4.0}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 40},
    "gemma4_shared": _GEMMA4
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
    }
    | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 380, "use_double_wide_mlp": True},
    "deepseek_v3": {"model_type": "deepseek_v3"}
    | _LATENT
    | rope("yarn", factor=32.0, mscale=1.0, mscale_all_dim=1.0, **_TRAINED),
    "deepseek_v3-wide-queries": {"model_type": "deepseek_v3", "rope_interleave": False}
    | _LATENT
    | {"q_lora_rank": None, "n_routed_experts": 5, "n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    "granite": {"model_type": "granite"} | _GRANITE,
    "granitemoe": {"model_type": "granitemoe", "num_local_experts": 4, "intermediate_size": 48} | _GRANITE,
    "granitemoehybrid": {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention", "mamba"]}
    | {"mamba_n_heads": 12, "mamba_n_groups": 2, "mamba_d_state": 20, "mamba_chunk_size": 16}
    | {"num_local_experts": 4, "intermediate_size": 40, "shared_intermediate_size": 64}
    | _GRANITE,
    "lfm2": {"model_type": "lfm2", "conv_bias": True, "block_multiple_of": 32} | _LIQUID,
    "lfm2_moe": {"model_type": "lfm2_moe", "num_dense_layers": 1} | _LIQUID | _EXPERTS,
    "laguna": {"model_type": "laguna", "head_dim": 16, "num_attention_heads_per_layer": [6, 9, 9]}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"], "sliding_window": 19}
    | {"shared_expert_intermediate_size": 48, "moe_routed_scaling_factor": 1.5}
    | _EXPERTS,
    "qwen3_next": {"model_type": "qwen3_next", "shared_expert_intermediate_size": 48, "mlp_only_layers": [0]}
    | _DELTA
    | _EXPERTS,
    "deepseek_v32": {"model_type": "deepseek_v32"} | _INDEXED,
    "glm_moe_dsa": {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared", "full"]} | _INDEXED,
    "qwen3_5": {"model_type": "qwen3_5_text"} | _DELTA,
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 48}
    | _DELTA
    | _EXPERTS,
    "nemotron_h": _MAMBA | {"hybrid_override_pattern": "M-*M"},
    "nemotron_h-experts": _MAMBA
    | _SIGMOID
    | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 48, "moe_shared_expert_intermediate_size": 56},
}
VARIANTS = CLASSIC | RECENT


def make_variant(folder, name):
    return make_tiny(folder, **VARIANTS[name])


def make_pruned_llama(folder):
    """Return a nemotron-nas checkpoint and its logits. transformers has only its layers."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    make_tiny(folder, num_key_value_heads=2, intermediate_size=256)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    _, no_attention, wide = model.model.layers
    no_attention.self_attn.o_proj.weight.zero_()
    model.config.intermediate_size = 512
    wide.mlp = type(wide.mlp)(model.config).requires_grad_(False)
    absent = ("model.layers.1.self_attn", "model.layers.1.input_layernorm")
    kept = {name: each for name, each in model.state_dict().items() if not name.startswith(absent)}
    save_file(kept, folder / "model.safetensors")
    blocks = [
        {
            "attention": {"n_heads_in_group": group, "no_op": not group, "replace_with_linear": False},
            "ffn": {"ffn_mult": factor, "no_op": False, "replace_with_linear": False},
        }
        for group, factor in ((3, 2.625), (None, 0.5), (3, 5.25))
    ]
    unset = {"intermediate_size": None, "num_key_value_heads": None}
    edit_config(folder, model_type="nemotron-nas", architectures=["DeciLMForCausalLM"], block_configs=blocks)
    return edit_config(folder, **unset), model(torch.tensor([TOKENS])).logits[0]


def make_glimmer(folder):
    """Return a Muse Glimmer checkpoint and its logits. Its head comes only with a vision tower."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = json.loads((make_tiny(folder, num_hidden_layers=4) / "config.json").read_text())
    text |= {"model_type": "muse_glimmer_text", "sliding_window": 19, "post_norm_eps": 0.01}
    text |= {"output_multiplier": 0.6, "final_logit_softcapping": 4.0, "qk_scale_factor": 1.5}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "muse_glimmer", text_config=text, vision_config=vision, out_hidden_size=64, projector_hidden_size=16
    )
    perturb(model := AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval())
    model.requires_grad_(False).save_pretrained(folder)
    return folder, model(torch.tensor([TOKENS])).logits[0]


def edit_config(folder, *, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


def take_every_choice(folder):
    config = json.loads((folder / "config.json").read_text())
    experts = next(filter(None, map(config.get, ("n_routed_experts", "num_local_experts", "num_experts"))), 0)
    groups = config.get("n_group", 1)
    return edit_config(
        folder, num_experts_per_tok=experts, top_k_experts=experts, topk_group=groups, index_topk=999
    )
