"""IBM's Granite, which scales its embeddings, attention scores, layers' results and logits."""

from dataclasses import replace

from aviary.modeling.families.family import Config, Experts, Family


def _hybrid_layer(config: Config, index: int) -> Config:
    """Return the config overrides for one layer of a hybrid Granite: Mamba or attention."""
    kinds, shared = config.get("layer_types"), config["shared_expert_intermediate_size"]
    own: dict[str, object] = {"has_rope": config.get("position_embedding_type") == "rope"}
    if not config["num_experts"]:
        own["intermediate_size"] = shared
    if not kinds or kinds[index] in ("mamba", "linear_attention"):
        inner = config["mamba_expand"] * config["hidden_size"]
        own |= {"mixer": "mamba", "linear_value_head_dim": inner // config["linear_num_value_heads"]}
    return own


_DENSE = Family(defaults={"attention_multiplier": 1})
_EXPERTS = Experts("block_sparse_moe.router", "block_sparse_moe.experts")
_MOE = Family(
    experts=_EXPERTS,
    aliases={
        r"block_sparse_moe\.input_linear\.": "block_sparse_moe.experts.gate_up_proj.",
        r"block_sparse_moe\.output_linear\.": "block_sparse_moe.experts.down_proj.",
        r"\.router\.layer\.": ".router.",
    },
    renamed={"num_local_experts": "num_experts"},
    defaults={"attention_multiplier": 1, "norm_topk_prob": True, "num_experts": 8, "num_experts_per_tok": 2},
)

GRANITE = {
    "granite": _DENSE,
    "granitemoe": _MOE,
    "granitemoehybrid": replace(
        _MOE,
        recurrent="mamba.",
        up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
        experts=_EXPERTS._replace(shares_mlp=True),
        of_layer=_hybrid_layer,
        renamed={
            **_MOE.renamed,
            "shared_intermediate_size": "shared_expert_intermediate_size",
            "mamba_n_groups": "linear_num_key_heads",
            "mamba_n_heads": "linear_num_value_heads",
            "mamba_d_state": "linear_key_head_dim",
            "mamba_d_conv": "linear_conv_kernel_dim",
        },
        defaults={**_MOE.defaults, "mamba_expand": 2},
        required={"normalization_function": "rmsnorm"},
    ),
}
