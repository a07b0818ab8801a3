"""Checkpoints with seeded weights in the shapes of the catalog's models. They need no download."""

import json
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from aviary.bench.workloads import WORKLOADS

# Where each differs from transformers' defaults. All but Llama keep only a layer or a few of each kind.
SHAPES = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "Gemma-4-31B": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
    },
    "Nemotron-3-Nano": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME*E",
        "hidden_size": 2688,
        "mamba_num_heads": 64,
        "num_key_value_heads": 2,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "DeepSeek-V3.2": {
        "model_type": "deepseek_v32",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 32,
    },
    "tiny": {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "vocab_size": 1024,
    },
}
CONTEXT = 4096


def shape_config(name, context=CONTEXT):
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return AutoConfig.for_model(**SHAPES[name], **ends, max_position_embeddings=context)


def write_checkpoint(name, folder: Path, device):
    config = shape_config(name)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    _tokenizer(config.vocab_size).save_pretrained(folder)


def _tokenizer(size):
    """Make one that spells each of the workloads' words as one token, and its other tokens as numbers."""
    trained = ByteLevelBPETokenizer()
    texts = [prompt.text for prompt in WORKLOADS["prefill"].prompts(0)]
    trained.train_from_iterator(texts, special_tokens=["<end>"], show_progress=False)
    content = json.loads(trained.to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"Ġ{token}": token for token in range(len(vocabulary), size)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(content)), eos_token="<end>"
    )
