"""A tiny shape for each native family, and for each thing that varies within one."""

import json
import random

from tests.support.checkpoints import make_tiny

TOKENS = random.Random(0).choices(range(300), k=70)  # Well beyond every window below.


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


_TRAINED = {"original_max_position_embeddings": 64}
_FACTORS = {"short_factor": [1 + n / 9 for n in range(6)], "long_factor": [2.0 + n for n in range(6)]}
_GEMMA = {"head_dim": 32, "sliding_window": 19, "query_pre_attn_scalar": 20}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 3}
_NO_GQA = {"num_key_value_heads": ...}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}

VARIANTS = {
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


def make_variant(folder, name):
    return make_tiny(folder, **VARIANTS[name])


def edit_config(folder, *, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder
