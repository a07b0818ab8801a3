"""Writes a checkpoint as a GGUF file, as llama.cpp's converter does. llama-quantize then rounds it."""

import json
import shutil
import subprocess

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.paths import ROOT

LLAMA_CPP = ROOT / "build/tools/llama.cpp"  # Its converter and its vocabularies, which .ci/run fetches.
needs_converter = pytest.mark.skipif(not LLAMA_CPP.is_dir(), reason=f"needs {LLAMA_CPP}")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama-quantize")
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def _names(config):
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    [kind] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    return architecture, gguf.get_tensor_name_map(kind, config["num_hidden_layers"])


def _interleave(weight, name, config, *, undo=False):
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}.get(
        name.split(".")[-2]
    )
    if not heads or _names(config)[0] not in ("llama", "smollm3"):
        return weight
    return weight.unflatten(0, (heads, -1, 2) if undo else (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write_settings(writer, config):
    rope = config.get("rope_parameters", config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(rope.get("full_attention", rope)["rope_theta"]))
    optional = {
        "head_dim": (writer.add_key_length, writer.add_value_length),
        "sliding_window": (writer.add_sliding_window,),
        "num_local_experts": (writer.add_expert_count,),
        "num_experts_per_tok": (writer.add_expert_used_count,),
        "moe_intermediate_size": (writer.add_expert_feed_forward_length,),
        "attn_logit_softcapping": (writer.add_attn_logit_softcapping,),
        "final_logit_softcapping": (writer.add_final_logit_softcapping,),
    }
    for key, adders in optional.items():
        for add in adders if config.get(key) else ():
            add(config[key])


def _write_tokenizer(writer, folder, config, pre):
    given = json.loads((folder / "tokenizer.json").read_text())
    added = {each["content"]: each for each in given["added_tokens"]}
    vocab = given["model"]["vocab"] | {text: each["id"] for text, each in added.items()}
    tokens = sorted(vocab, key=vocab.get)
    is_sentencepiece = given["model"].get("byte_fallback")
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_token_list(tokens)
    kinds = [6 if is_sentencepiece and text.startswith("<0x") else 1 for text in tokens]
    writer.add_token_types(
        [
            4 - added[text]["special"] if text in added else kind
            for text, kind in zip(tokens, kinds, strict=True)
        ]
    )
    if is_sentencepiece:
        writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    else:
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(
            [each if isinstance(each, str) else " ".join(each) for each in given["model"]["merges"]]
        )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(given["post_processor"] is not None and "<s>" in str(given["post_processor"]))
    settings, template = (
        json.loads((folder / "tokenizer_config.json").read_text()),
        folder / "chat_template.jinja",
    )
    writer.add_chat_template(settings.get("chat_template") or template.read_text())


def write_gguf(folder, path, *, pre="gpt-2", tensors=None, change=lambda _: None, **splitting):
    config = json.loads((folder / "config.json").read_text())
    architecture, names = _names(config)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    _write_settings(writer, config)
    _write_tokenizer(writer, folder, config, pre)
    change(writer)
    weights = load_file(folder / "model.safetensors") if tensors is None else tensors
    for name, weight in weights.items():
        if ".experts.0." in name:
            weight = torch.stack(
                [
                    weights[name.replace(".experts.0.", f".experts.{each}.")]
                    for each in range(config["num_local_experts"])
                ]
            )
        elif ".experts." in name:
            continue
        own = (
            names.get_name(name.replace(".experts.0.", ".experts."), try_suffixes=(".weight", ".bias"))
            or name
        )
        weight = _interleave(weight, name, config).contiguous()
        if weight.ndim == 1 or "gate_inp" in own:
            writer.add_tensor(
                own, weight.float().numpy() + (architecture.startswith("gemma") and "norm" in name)
            )
        else:
            writer.add_tensor(own, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(path, kind):
    subprocess.run(
        ["llama-quantize", path, rounded := path.with_stem(f"model-{kind}"), kind],
        check=True,
        capture_output=True,
    )
    return rounded


def dequantize(path, original, folder):
    """Return a plain checkpoint with the weights that the gguf package reads from a file."""
    config = json.loads((original / "config.json").read_text())
    stored, (_, names) = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, _names(config)
    weights = {}
    for name in load_file(original / "model.safetensors"):
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        weights[name] = _interleave(weight, name, config, undo=True).contiguous()
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
