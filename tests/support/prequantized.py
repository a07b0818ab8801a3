"""Tiny checkpoints in AWQ's and GPTQ's layouts, each with a twin that has the same weights in float32."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_tiny
from tests.support.families import edit_config


class Twins(NamedTuple):
    quantized: Path
    restored: Path


def _words(values, order=range(8)):
    """Pack each eight along the last axis into an int32, the first of `order` in the lowest bits."""
    eights = values.long().unflatten(-1, (-1, 8))
    return sum(eights[..., index] << 4 * place for place, index in enumerate(order)).int()


def _round(weight, groups):
    members = weight[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1))
    steps = ((members.amax(2) - members.amin(2)) / 15).half()
    zeros = (-members.amin(2) / steps).round().clamp(0, 15)
    codes = (weight / steps[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return codes, steps, zeros


def make_prequantized(folder, method, *, group=64, act_order=False, **shape):
    shape = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    } | shape
    restored = make_tiny(folder / "restored", **shape)
    quantized = shutil.copytree(restored, folder / "quantized")
    tensors = load_file(restored / "model.safetensors")
    packed = dict(tensors)
    for name, weight in tensors.items():
        if "layers" not in name or weight.ndim == 1 or name.endswith("gate.weight"):
            continue
        inputs, module = weight.shape[1], name.removesuffix(".weight")
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        groups = (order if act_order else torch.arange(inputs)) // (group if group > 0 else inputs)
        codes, steps, zeros = _round(packed.pop(name).float(), groups)
        tensors[name] = (codes - zeros[:, groups]) * steps[:, groups]
        if method == "awq":
            own = {
                "qweight": _words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)),
                "qzeros": _words(zeros.T, (0, 2, 4, 6, 1, 3, 5, 7)),
            }
        else:
            stored = zeros if method == "gptq_v2" else (zeros - 1) % 16
            own = {"qweight": _words(codes).T, "qzeros": _words(stored.T), "g_idx": groups.int()}
        packed |= {
            f"{module}.{key}": value.contiguous() for key, value in (own | {"scales": steps.T}).items()
        }
    save_file({name: tensor.float() for name, tensor in tensors.items()}, restored / "model.safetensors")
    save_file(packed, quantized / "model.safetensors")
    layout = (
        {"version": "GEMM", "zero_point": True}
        if method == "awq"
        else {"checkpoint_format": method, "desc_act": act_order}
    )
    settings = {"quant_method": method.removesuffix("_v2"), "bits": 4, "group_size": group} | layout
    return Twins(edit_config(quantized, quantization_config=settings), restored)
