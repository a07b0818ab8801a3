"""Every tensor and every quantization of a checkpoint is honoured, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from aviary.errors import SetupError
from aviary.modeling.formats.table import TRANSFORMERS_METHODS
from tests.support.engines import footprint_of, job, make_engine, run
from tests.support.families import edit_config


@pytest.fixture(params=["native", "transformers"])
def folder(request, tiny, tmp_path, monkeypatch):
    if request.param == "transformers":
        monkeypatch.setenv("AVIARY_KERNELS", "transformers")
    return shutil.copytree(tiny, tmp_path / "model")


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    return folder


def answer(folder):
    return run(make_engine(folder), job([7, 8], 8, temperature=0))[0].tokens


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.down_proj.weight_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.3.mlp.up_proj.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_by_name(folder, name):
    with pytest.raises(SetupError, match=f"the tensor {name}, which this model does not use"):
        make_engine(add_tensors(folder, {name: torch.ones(16)}))


def test_harmless_extras_load(folder):
    wanted = answer(folder)
    extras = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.vision_tower.patch.weight",
        "visual.blocks.0.attn.qkv.weight",
        "mtp.layers.0.fc.weight",
        "model.layers.3.eh_proj.weight",
    ]
    add_tensors(folder, {name: torch.ones(16) for name in extras} | {"lm_head.bias": torch.zeros(16)})
    assert answer(edit_config(folder, num_nextn_predict_layers=1)) == wanted


def test_a_head_of_its_own_is_used_though_the_config_says_tied(folder):
    wanted = answer(folder)
    assert answer(edit_config(folder, tie_word_embeddings=True)) == wanted


@pytest.mark.parametrize(
    ("config", "modelopt", "named"),
    [
        ({}, {"quant_algo": "W4A8_AWQ"}, r"hf_quant_config.json: .* modelopt \(W4A8_AWQ\)"),
        ({"quantization_config": {"quant_algo": "INT8"}}, None, r"config.json: .* modelopt \(INT8\)"),
        ({"quantization_config": {"quant_method": "exl2"}}, None, "quantized by exl2"),
        ({"quantization_config": {"bits": 3}}, None, "an unnamed method"),
        ({"quantization": {"group_size": 64, "bits": 4}}, None, "quantized by mlx"),
    ],
)
def test_an_unknown_quantization_is_refused_by_name_before_any_weight_is_read(
    folder, config, modelopt, named
):
    if modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
    with pytest.raises(SetupError, match=named):
        footprint_of(edit_config(folder, **config))


def test_only_methods_that_transformers_knows_are_left_to_it():
    known = {name.removesuffix("_4bit").removesuffix("_8bit") for name in AUTO_QUANTIZER_MAPPING}
    assert known == TRANSFORMERS_METHODS.keys()
