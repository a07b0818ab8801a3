"""A GGUF file's settings and tensors, under transformers' names."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUFReader, ReaderTensor

from aviary.errors import SetupError
from aviary.weights.snapshot import GGUF_INDEX

_MODEL_TYPES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{each}_exps": f"mlp.experts.{{}}.{each}_proj" for each in ("gate", "up", "down")},
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL = {"ffn_gate_inp": "block_sparse_moe.gate"} | {
    f"ffn_{each}_exps": f"block_sparse_moe.experts.{{}}.{name}"
    for each, name in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
}
# What a weight takes once it is loaded. Other quantized types are rounded to Q8_0.
_BITS = {"F32": 0, "F16": 0, "BF16": 0, "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6}
_BITS |= {"Q2_K": 6, "Q3_K": 5, "Q4_K": 5, "Q5_K": 6, "Q6_K": 7}


def describe_model(fields: Mapping[str, Any], readers: Mapping[str, GGUFReader]) -> dict[str, Any]:
    """Return the contents of config.json and of the index."""
    config = _read_config(fields)
    files: dict[str, str] = {}
    entries: dict[str, dict[str, Any]] = {}
    digest = hashlib.sha256()
    bits: defaultdict[float, list[str]] = defaultdict(list)
    for file, reader in readers.items():
        for tensor in reader.tensors:
            raw = tensor.data.reshape(-1)
            digest.update(tensor.name.encode() + raw[:2048].tobytes() + raw[-2048:].tobytes())
            if tensor.name == "rope_freqs.weight":
                config["rope_scaling"] = config.get("rope_scaling", {}) | {"divisors": raw.tolist()}
                continue
            own = _list_entries(tensor, config)
            entries |= own
            files |= dict.fromkeys(own, file)
            bits[_BITS.get(tensor.tensor_type.name, 8.5)].append(next(iter(own)).removesuffix(".weight"))
    config["vocab_size"] = entries["model.embed_tokens.weight"]["shape"][0]
    config["tie_word_embeddings"] = "lm_head.weight" not in entries
    config["quantization_config"] = {
        "quant_method": "gguf",
        "bits": {each: names for each, names in bits.items() if each},
        "digest": digest.hexdigest(),
    }
    return {"config.json": config, GGUF_INDEX: {"weight_map": files, "tensors": entries}}


def _read_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    if (architecture := fields["general.architecture"]) not in _MODEL_TYPES:
        raise SetupError(
            f"the GGUF architecture {architecture!r} cannot be read, only {', '.join(_MODEL_TYPES)}. "
            "Use the model's safetensors checkpoint."
        )
    own = {name.removeprefix(f"{architecture}."): value for name, value in fields.items()}
    config = {ours: own[theirs] for theirs, ours in _KEYS.items() if theirs in own}
    config["model_type"] = (
        "mixtral" if architecture == "llama" and own.get("expert_count") else _MODEL_TYPES[architecture]
    )
    config.setdefault("head_dim", own["embedding_length"] // own["attention.head_count"])
    config["norm_topk_prob"] = True
    if (kind := own.get("rope.scaling.type", "none")) != "none":
        trained = own.get("rope.scaling.original_context_length")
        config["rope_scaling"] = {
            "rope_type": kind,
            "factor": own["rope.scaling.factor"],
            "original_max_position_embeddings": trained or own["context_length"],
        }
    if architecture.startswith("gemma"):  # The file does not say. The 27B models are the exceptions.
        is_27b = own["block_count"] == {"gemma2": 46, "gemma3": 62}[architecture]
        config["query_pre_attn_scalar"] = (
            own["embedding_length"] / own["attention.head_count"] if is_27b else config["head_dim"]
        )
    return config


def _list_entries(tensor: ReaderTensor, config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """One for each expert, if it stacks them. A tensor that has no name of ours is refused as unread."""
    kind, (module, _, field) = config["model_type"], tensor.name.rpartition(".")
    name, shape = _ENDS.get(module, module), [int(size) for size in tensor.shape[::-1]]
    entry: dict[str, Any] = {
        "type": tensor.tensor_type.name,
        "offset": int(tensor.data_offset),
        "shape": shape,
    }
    if in_layer := re.fullmatch(r"blk\.(\d+)\.(\w+)", module):
        names = _IN_LAYERS | (_GEMMA if kind.startswith("gemma") else _MIXTRAL if kind == "mixtral" else {})
        name = f"model.layers.{in_layer[1]}.{names.get(in_layer[2], in_layer[2])}"
        if kind in ("llama", "mixtral", "smollm3") and in_layer[2] in ("attn_q", "attn_k"):
            entry["interleaved"] = config["head_dim"]  # Each head's two halves alternate.
    if kind.startswith("gemma") and module.endswith("norm"):
        entry["added"] = 1
    if "{}" not in name:
        return {f"{name}.{field}": entry}
    weights, size = GGML_QUANT_SIZES[tensor.tensor_type]
    step = shape[1] * shape[2] // weights * size
    return {
        f"{name.format(expert)}.{field}": entry
        | {"offset": entry["offset"] + expert * step, "shape": shape[1:]}
        for expert in range(shape[0])
    }
