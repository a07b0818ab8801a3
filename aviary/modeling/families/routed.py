"""Families that route to experts in their own ways, some with latent attention."""

from dataclasses import replace

from aviary.modeling.families.classic import GEMMA2, MIXTRAL_EXPERTS, has_rope
from aviary.modeling.families.family import HEAD_NORMS, AttentionGate, Config, DraftHeadNames, Experts, Family


def _deepseek_layer(config: Config, index: int) -> Config:
    """Return one DeepSeek or GLM layer's config overrides: no experts if dense, else the shared size."""
    kinds = config.get("mlp_layer_types")
    is_dense = kinds[index] == "dense" if kinds else index < config["first_k_dense_replace"]
    shared = config["moe_intermediate_size"] * config.get("n_shared_experts", 0)
    return {"num_experts": 0} if is_dense else {"shared_expert_intermediate_size": shared}


def _glm_dsa_layer(config: Config, index: int) -> Config:
    """Return one GLM sparse-attention layer's config overrides: dense or MoE, and any indexer sharing."""
    listed = config.get("indexer_types") or config.get("index_topk_pattern")
    turn = max(index + 1 - config.get("index_skip_topk_offset", 2), 0) % max(
        config.get("index_topk_freq", 1), 1
    )
    return {**_deepseek_layer(config, index), "borrows": listed[index] in ("shared", "S") if listed else turn}


def _laguna_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one Laguna layer: its heads, its gate, and whether it is dense."""
    kinds, heads = config.get("mlp_layer_types"), config.get("num_attention_heads_per_layer")
    own: dict[str, object] = {"gates_whole_heads": config["gating"] in (True, "per-head")}
    if heads:
        own["num_attention_heads"] = heads[index]
    is_dense = kinds[index] == "dense" if kinds else index in config.get("mlp_only_layers", (0,))
    return own | {"num_experts": 0} if is_dense else own


def _llama4_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one Llama 4 layer: chunked RoPE or none, and dense or experts."""
    listed, turns = config.get("moe_layers"), has_rope(config, index)
    is_sparse = (index + 1) % config["interleave_moe_layer_step"] == 0 if listed is None else index in listed
    own = {"has_rope": turns, "plain_head_norms": turns and config["use_qk_norm"], "is_chunked": turns}
    if config["attn_temperature_tuning"] and not turns:
        own["temperature_by_position"] = (config["attn_scale"], config["floor_scale"], 1)
    if is_sparse:
        return own | {"shared_expert_intermediate_size": config["intermediate_size"]}
    return own | {"num_experts": 0, "intermediate_size": config["intermediate_size_mlp"]}


def _gemma4_slides(config: Config, index: int) -> bool:
    """Return whether a Gemma 4 layer has a sliding window. The last never has."""
    kinds = config.get("layer_types")
    slides = kinds[index] == "sliding_attention" if kinds else (index + 1) % 6 > 0
    return slides and index < config["num_hidden_layers"] - 1


def _gemma4_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one Gemma 4 layer: its window, heads, KV sharing and MLP."""
    slides, layers = _gemma4_slides(config, index), config["num_hidden_layers"]
    borrows = index >= layers - config.get("num_kv_shared_layers", 0)
    size = config["intermediate_size"] * (2 if borrows and config.get("use_double_wide_mlp") else 1)
    own = {"borrows": borrows, "intermediate_size": size, "shared_expert_intermediate_size": size}
    own["layer_types"] = ["sliding_attention" if slides else "full_attention"] * layers
    own["key_is_value"] = not slides and config.get("attention_k_eq_v")
    if not config.get("enable_moe_block"):
        own["num_experts"] = 0
    if "per_layer_config" in config:
        return {
            **own,
            **{int(key): value for key, value in config["per_layer_config"].items()}.get(index, {}),
        }
    if own["key_is_value"] and "num_global_key_value_heads" in config:
        own["num_key_value_heads"] = config["num_global_key_value_heads"]
    return own if slides else own | {"head_dim": config.get("global_head_dim", 512)}


_GLM4 = Family(
    experts=Experts(shared="mlp.shared_experts.", sigmoid=True, biases="mlp.gate.e_score_correction_bias"),
    head_norms=HEAD_NORMS,
    of_layer=_deepseek_layer,
    draft_head=DraftHeadNames(
        ("layers.{0}.",),
        embedding_norm="layers.{0}.enorm",
        state_norm="layers.{0}.hnorm",
        join="layers.{0}.eh_proj",
        final_norm="layers.{0}.shared_head.norm",
    ),
    renamed={"n_routed_experts": "num_experts", "use_qk_norm": "has_head_norms"},
    defaults={
        "has_head_norms": False,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    },
    required={"scoring_func": "sigmoid", "moe_layer_freq": 1},
)
_DEEPSEEK = replace(
    _GLM4,
    defaults={
        "mixer": "latent",
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "q_lora_rank": 1536,
        "rope_interleave": True,
    },
)
_SPARSE = {**_DEEPSEEK.defaults, "mixer": "sparse_latent", "index_topk": 2048}

ROUTED = {
    "glm4_moe": _GLM4,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "deepseek_v32": replace(_DEEPSEEK, defaults=_SPARSE),
    "glm_moe_dsa": replace(
        _DEEPSEEK,
        of_layer=_glm_dsa_layer,
        defaults={
            **_SPARSE,
            "n_group": 1,
            "topk_group": 1,
            "rms_norm_eps": 1e-5,
            "indexer_rope_interleave": True,
        },
    ),
    "laguna": Family(
        head_norms=HEAD_NORMS,
        attention_gate=AttentionGate("self_attn.g_proj", "softplus"),
        experts=_GLM4.experts,
        aliases={
            r"\.experts\.e_score_correction_bias": ".gate.e_score_correction_bias",
            r"\.shared_expert\.": ".shared_experts.",
        },
        of_layer=_laguna_layer,
        renamed={"moe_routed_scaling_factor": "routed_scaling_factor"},
        defaults={
            "head_dim": 128,
            "gating": True,
            "sliding_window": 512,
            "norm_topk_prob": True,
            "rope_parameters": {
                "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
                "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1},
            },
        },
        required={"moe_router_logit_softcapping": 0, "moe_apply_router_weight_on_input": False},
    ),
    "minimax_m2": Family(
        head_norms=HEAD_NORMS,
        norms_all_heads=True,
        experts=MIXTRAL_EXPERTS._replace(sigmoid=True, biases="block_sparse_moe.e_score_correction_bias"),
        of_layer=lambda config, _: (
            {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]}
            if "rotary_dim" in config
            else {}
        ),
        renamed={"num_local_experts": "num_experts"},
        defaults={"head_dim": 128, "rope_theta": 5e6, "norm_topk_prob": True},
    ),
    "gpt_oss": Family(
        sinks="self_attn.sinks",
        experts=Experts("mlp.router", interleaved=True),
        slides=lambda _, layer: layer % 2 == 0,
        renamed={"num_local_experts": "num_experts"},
        defaults={
            "head_dim": 64,
            "sliding_window": 128,
            "rope_theta": 1.5e5,
            "rms_norm_eps": 1e-5,
            "norm_topk_prob": True,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7,
        },
    ),
    "llama4_text": Family(
        up=("feed_forward.gate_proj", "feed_forward.up_proj"),
        down="feed_forward.down_proj",
        experts=Experts(
            "feed_forward.router",
            "feed_forward.experts",
            shared="feed_forward.shared_expert.",
            sigmoid=True,
            weighs_inputs=True,
        ),
        of_layer=_llama4_layer,
        renamed={"num_local_experts": "num_experts"},
        defaults={
            "head_dim": 128,
            "rope_theta": 5e5,
            "rope_interleave": True,
            "rms_norm_eps": 1e-5,
            "use_qk_norm": True,
            "interleave_moe_layer_step": 1,
            "attention_chunk_size": 8192,
            "attn_temperature_tuning": True,
            "floor_scale": 8192,
            "attn_scale": 0.1,
        },
    ),
    "gemma4_text": replace(
        GEMMA2,
        head_norms=HEAD_NORMS,
        norms_values=True,
        norm_offset=0,
        layer_factor="layer_scalar",
        experts=Experts(
            "router.proj",
            "experts",
            shares_mlp=True,
            norms=(
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            ),
        ),
        aliases={r"\.moe\.(experts\.)?": ".experts."},
        of_layer=_gemma4_layer,
        renamed={"hidden_activation": "hidden_act", "top_k_experts": "num_experts_per_tok"},
        defaults={
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 1,
            "sliding_window": 512,
            "norm_topk_prob": True,
            "hidden_size_per_layer_input": 256,
            "rope_parameters": {
                "sliding_attention": {},
                "full_attention": {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 1e6,
                },
            },
        },
        required={"use_bidirectional_attention": "vision"},
    ),
}
