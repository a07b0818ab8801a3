"""Checkpoints under the names and settings that are published, which transformers does not always write."""

import json
import re
import shutil
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from aviary.errors import SetupError
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.support.checkpoints import make_tiny
from tests.support.compressed import make_format
from tests.support.engines import (
    all_logits,
    footprint_of,
    job,
    make_engine,
    reference_logits,
    reference_model,
    run,
    tokenizer_of,
)
from tests.support.families import TOKENS, VARIANTS, edit_config, make_glimmer, make_pruned_llama
from tests.support.paths import DATA
from tests.support.prequantized import make_prequantized
from tests.support.seeing import make_seeing

LISTINGS = DATA / "tensor-listings"


def assert_gives(folder, expected):
    logits = all_logits(folder, ReferenceKernels(torch.float32), TOKENS)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def renaming(pattern, replacement):
    def change(tensors):
        renamed = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
        assert renamed.keys() != tensors.keys()
        return renamed

    return change


def unstacking(module):
    """Store each expert's three matrices apart, as quantizers do."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            layer = name.removesuffix("experts.gate_up_proj")
            stacks = (*tensors.pop(name).chunk(2, dim=1), tensors.pop(f"{layer}experts.down_proj"))
            for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{layer}{module}.{at}.{kind}_proj.weight": each for at, each in enumerate(stack)}
        return tensors

    return change


def stacking(tensors):
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        module = name.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{at}.{kind}_proj.weight") for at in range(6)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
    return tensors


LAYOUTS = {
    "doubled root": ("qwen3_5", renaming(r"^model\.", "model.language_model.language_model.")),
    "bare root": ("deepseek_v3", renaming(r"^model\.", "language_model.")),
    "gemma's experts apart": ("gemma4_moe", unstacking("experts")),
    "gemma's experts apart, under moe": ("gemma4_moe", unstacking("moe.experts")),
    "gemma's experts under moe": ("gemma4_moe", renaming(r"\.experts\.", ".moe.")),
    "qwen's experts stacked": ("qwen3_5_moe", stacking),
    "stacks as modules": (
        "gpt_oss",
        renaming(r"(experts\.\w+_proj)(_(bias))?$", lambda at: f"{at[1]}.{at[3] or 'weight'}"),
    ),
    "granite's modules": ("granitemoe", renaming(r"\.router\.layer\.", ".router.")),
    "laguna's modules": ("laguna", renaming(r"\.shared_expert\.", ".shared_experts.")),
    "nemotron's modules": ("nemotron_h", renaming(r"^backbone\.", "model.")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_of_the_same_weights_gives_the_same_logits(variant, tmp_path, layout):
    name, change = LAYOUTS[layout]
    folder = rewrite(shutil.copytree(variant(name), tmp_path / "model"), change)
    assert_gives(folder, reference_logits(variant(name), TOKENS))


def text_patterns(names):
    return {re.sub(r"\.\d+\.", ".N.", name) for name in names if not re.search("vis|multi_modal", name)}


@pytest.mark.skipif(not LISTINGS.is_dir(), reason="needs the published listings")
@pytest.mark.parametrize(
    ("listing", "name", "root"),
    [
        ("Flagstone8878--Qwen3.5-18B-REAP-A3B-Coding", "qwen3_5_moe", "model.language_model."),
        ("google--medgemma-27b-it", "gemma3", "language_model.model."),
        ("mistralai--Devstral-Small-2507", "mistral", "model."),
        ("openai--gpt-oss-20b", "gpt_oss", "model."),
    ],
)
def test_a_tiny_checkpoint_with_exactly_the_published_names_loads(variant, tmp_path, listing, name, root):
    folder, plain = make_format(tmp_path, "mxfp4") if name == "gpt_oss" else (variant(name),) * 2
    folder = rewrite(
        shutil.copytree(folder, tmp_path / "model"),
        lambda tensors: {re.sub(r"^model\.(language_model\.)?", root, key): tensors[key] for key in tensors},
    )
    published = json.loads((LISTINGS / listing / "model.safetensors.index.json").read_text())["weight_map"]
    assert text_patterns(load_file(folder / "model.safetensors")) == text_patterns(published)
    assert_gives(folder, reference_logits(plain, TOKENS))


def test_an_unused_tensor_is_named_as_the_file_has_it(variant, tmp_path):
    name = "model.layers.0.block_sparse_moe.input_linear.gain"
    folder = shutil.copytree(variant("granitemoe"), tmp_path / "model")
    with pytest.raises(SetupError, match=name):
        make_engine(rewrite(folder, lambda tensors: tensors | {name: torch.ones(4)}))


def test_minimax_s_draft_layers_are_left_out(variant, tmp_path):
    def add_draft_layer(tensors):
        last = {name: each for name, each in tensors.items() if ".layers.2." in name}
        return tensors | {name.replace(".layers.2.", ".layers.4."): each for name, each in last.items()}

    folder = rewrite(shutil.copytree(variant("minimax_m2"), tmp_path / "model"), add_draft_layer)
    assert_gives(edit_config(folder, num_mtp_modules=3), reference_logits(variant("minimax_m2"), TOKENS))


def test_a_pruned_llama_matches_its_layers_in_transformers(tmp_path):
    folder, logits = make_pruned_llama(tmp_path)
    assert_gives(folder, logits)
    assert footprint_of(folder).path == "native: nemotron-nas"
    assert len(run(make_engine(folder), job(TOKENS, 3))[0].tokens) == 3
    blocks = json.loads((folder / "config.json").read_text())["block_configs"]
    blocks[1]["attention"]["replace_with_linear"] = True
    with pytest.raises(SetupError, match="transformers"):
        footprint_of(edit_config(folder, block_configs=blocks))


def test_muse_glimmer_matches_transformers(tmp_path):
    assert_gives(*make_glimmer(tmp_path))


def test_latent_norms_take_the_config_s_epsilon(variant, tmp_path):
    folder = edit_config(shutil.copytree(variant("glm_moe_dsa"), tmp_path / "model"), rms_norm_eps=0.05)
    model = deepcopy(reference_model(folder))
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):  # transformers leaves these at 1e-6.
            module.variance_epsilon = 0.05
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert (expected - reference_logits(folder, TOKENS)).abs().max() > 0.01
    assert_gives(folder, expected)


def test_a_turn_ends_at_tokens_that_only_the_outer_config_names(tmp_path):
    make_seeing(tmp_path, "gemma4", has_processor=False)
    (tmp_path / "generation_config.json").unlink()
    assert transformers.AutoConfig.from_pretrained(tmp_path).text_config.eos_token_id == 2
    assert 5 in tokenizer_of(edit_config(tmp_path, eos_token_id=[2, 5])).vocabulary.end_tokens
    [output] = run(make_engine(tmp_path), job([7], ignore_eos=False, logit_bias={5: 100.0}))
    assert output.finish and len(output.tokens) == 1


def test_gptq_may_exclude_modules_but_not_give_them_other_bits(tmp_path):
    quantized, restored = make_prequantized(tmp_path, "gptq")
    plain = {name: each for name, each in load_file(restored / "model.safetensors").items() if "attn" in name}
    rewrite(quantized, lambda tensors: {key: tensors[key] for key in tensors if "attn" not in key} | plain)
    settings = json.loads((quantized / "config.json").read_text())["quantization_config"]
    before = footprint_of(quantized).worker_bytes
    dynamic = {"lm_head": {}, "-:.*attn.*": {}, "-:.*visual.*": {}}
    found = footprint_of(edit_config(quantized, quantization_config=settings | {"dynamic": dynamic}))
    assert found.path == "native: llama" and found.worker_bytes > before
    assert_gives(quantized, reference_logits(restored, TOKENS))
    edit_config(quantized, quantization_config=settings | {"dynamic": {r"+:.*\.1\..*": {"bits": 8}}})
    with pytest.raises(SetupError, match="pip install optimum"):
        footprint_of(quantized)


@pytest.mark.parametrize("rows", [576, 192])
def test_modelopt_s_blocks_have_128_rows_though_the_last_is_short(tmp_path, rows):
    plain = make_tiny(tmp_path / "plain", **VARIANTS["qwen3"], intermediate_size=rows, num_hidden_layers=1)
    folder, name = shutil.copytree(plain, tmp_path / "quantized"), "model.layers.0.mlp.up_proj.weight"
    scales = 2.0 ** -torch.arange(1, 1 - (-rows // 128))
    codes = torch.randn(rows, 96).to(torch.float8_e4m3fn)
    rewrite(folder, lambda tensors: tensors | {name: codes, f"{name}_scale": scales.view(-1, 1, 1, 1)})
    rewrite(
        plain, lambda tensors: tensors | {name: codes.float() * scales.repeat_interleave(128)[:rows, None]}
    )
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8_PB_WO"}}))
    assert_gives(folder, reference_logits(plain, TOKENS))
