"""Quantized checkpoints, each beside a plain one with the weights that it stands for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_tiny
from tests.support.engines import reference_model
from tests.support.families import VARIANTS, edit_config
from tests.support.prequantized import Twins

WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
SCHEMES = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"]


def _copy(plain, folder, tensors):
    save_file(
        {name: each.contiguous() for name, each in tensors.items()},
        shutil.copytree(plain, folder) / "model.safetensors",
    )
    return folder


def make_compressed(folder, scheme):
    """The compressed-tensors library rounds and stores the weights. Only the scales are chosen here."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    plain = make_tiny(folder / "plain", **WIDE)
    model, restored = reference_model.__wrapped__(plain), load_file(plain / "model.safetensors")
    apply_quantization_config(
        model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for name, module in model.named_modules():
        if not (own := getattr(module, "quantization_scheme", None)):
            continue
        weight, (rows, columns) = module.weight, (*module.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        whole = {"global_scale": generate_gparam(weight.min(), weight.max())} if "NVFP4" in scheme else {}
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own.weights, **whole)
        for field, value in ({"scale": scale, "zero_point": zero} | whole).items():
            if (parameter := getattr(module, f"weight_{field}", None)) is not None:
                parameter.data = value.view(parameter.shape).to(parameter.dtype)
        restored[f"{name}.weight"] = fake_quantize(
            weight, module.weight_scale, zero.view(module.weight_scale.shape), own.weights, **whole
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(quantized := _copy(plain, folder / "quantized", model.state_dict()))
    return Twins(quantized, _copy(plain, folder / "restored", restored))


def _fp8(weight, block):
    """Return the codes, a scale for each block, and the weights that they stand for."""
    height, width = block
    sizes = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = sizes.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, sizes, codes.float() * spread


def make_block_fp8(folder, variant):
    """DeepSeek's and Qwen's format, with blocks that are cut short at the edges."""
    plain = make_tiny(folder / "plain", **VARIANTS[variant])
    restored = load_file(plain / "model.safetensors")
    stored = restored.copy()
    for name in [
        name for name in restored if "_proj" in name and name.endswith("weight") and "in_proj_a" not in name
    ]:
        stored[name], stored[f"{name}_scale_inv"], restored[name] = _fp8(restored[name].float(), (32, 32))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    quantized = edit_config(_copy(plain, folder / "quantized", stored), quantization_config=settings)
    return Twins(quantized, _copy(plain, folder / "restored", restored))


def make_modelopt(folder, algorithm):
    """ModelOpt does not install without CUDA. Its NVFP4 is compressed-tensors' under other names."""
    four_bits, restored = make_compressed(folder, "NVFP4A16")
    stored, weights, layers = (
        load_file(four_bits / "model.safetensors"),
        load_file(restored / "model.safetensors"),
        {},
    )
    for module in [name.removesuffix(".weight_packed") for name in stored if name.endswith("packed")]:
        name, codes, divisor = (
            f"{module}.weight",
            stored.pop(f"{module}.weight_packed"),
            stored.pop(f"{module}.weight_global_scale"),
        )
        own = (
            algorithm if algorithm != "MIXED_PRECISION" else "FP8" if "self_attn" in module else "W4A16_NVFP4"
        )
        layers[module], stored[f"{module}.input_scale"] = {"quant_algo": own}, torch.tensor(0.5)
        if own == "FP8":
            stored[name], scale, weights[name] = _fp8(weights[name], weights[name].shape)
            stored[f"{name}_scale"] = scale.reshape(())
        else:
            stored[name], stored[f"{name}_scale_2"] = codes, 1 / divisor.reshape(())
    quantized = _copy(folder / "plain", folder / "modelopt", stored)
    settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head"], "quantized_layers": layers}
    (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return Twins(quantized, _copy(folder / "plain", folder / "modelopt-restored", weights))


def make_mxfp4(folder, **changes):
    """gpt-oss's format. transformers says what the random codes stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = make_tiny(folder / "plain", **VARIANTS["gpt_oss"] | changes)
    restored = load_file(plain / "model.safetensors")
    stored = restored.copy()
    for name in [name for name in restored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = stored[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        powers = stored[f"{name}_scales"] = torch.randint(120, 124, codes.shape[:3], dtype=torch.uint8)
        restored[name] = convert_moe_packed_tensors(codes, powers)
    quantized = edit_config(
        _copy(plain, folder / "quantized", stored), quantization_config={"quant_method": "mxfp4"}
    )
    return Twins(quantized, _copy(plain, folder / "restored", restored))


# What `aviary check` calls each, and how it is made.
FORMATS = {scheme: ("compressed-tensors", make_compressed, scheme) for scheme in SCHEMES} | {
    "fp8-deepseek": ("fp8", make_block_fp8, "deepseek_v32"),
    "fp8-qwen": ("fp8", make_block_fp8, "qwen3_5_moe"),
    "modelopt-fp8": ("fp8", make_modelopt, "FP8"),
    "modelopt-nvfp4": ("nvfp4", make_modelopt, "NVFP4"),
    "modelopt-mixed": ("mixed", make_modelopt, "MIXED_PRECISION"),
    "mxfp4": ("mxfp4", make_mxfp4),
}


def make_format(folder, name):
    _, make, *arguments = FORMATS[name]
    return make(folder, *arguments)
