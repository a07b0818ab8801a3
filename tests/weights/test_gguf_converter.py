"""Every native family, from the GGUF file that llama.cpp's own converter writes for it."""

import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.families.table import FAMILIES
from aviary.weights.gguf.architectures import ARCHITECTURES
from aviary.weights.gguf.folder import gguf_folder
from aviary.weights.gguf.header import read_header
from aviary.weights.gguf.tokenizer import describe_tokenizer
from tests.engine.test_draft_heads import OWN_HEADS, with_own_head
from tests.support.checkpoints import make_tiny
from tests.support.compressed import make_mxfp4
from tests.support.engines import NATIVE, all_logits, footprint_of, job, make_engine, run
from tests.support.families import TOKENS, VARIANTS, edit_config, make_glimmer, make_pruned_llama, rope
from tests.support.ggufs import LLAMA_CPP, needs_converter
from tests.support.seeing import make_seeing

pytestmark = needs_converter

END = "\n__ggml_vocab_test__\n"  # Of each text beside llama.cpp's vocabularies.

# A GGUF file has no place for some settings, so these shapes have what llama.cpp takes for granted.
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 19}
_YARN = rope("yarn", factor=32.0, original_max_position_embeddings=64, truncate=False, beta_fast=4.0)
CHANGES = {
    **{
        name: {} for name in ("llama-tied", "llama-biases", "llama-linear", "llama3", "mixtral", "qwen2-yarn")
    },
    **{name: {} for name in ("qwen3", "qwen3_moe-normalized", "phi3", "phi3-long", "gpt2", "ministral3")},
    **{name: {} for name in ("granite", "granitemoe", "granitemoehybrid", "lfm2_moe", "laguna")},
    **{name: {} for name in ("glm4_moe", "minimax_m2", "gemma4_moe", "gemma4_shared")},
    **{name: {} for name in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "qwen3_5", "qwen3_5_moe")},
    "lfm2": {"conv_bias": False},
    "nemotron_h": {"mamba_head_dim": 32},
    "nemotron_h-experts": {"mamba_head_dim": 32, "n_group": 1, "topk_group": 1},
    "gpt_neox": {},
    "qwen3_next": {"mlp_only_layers": []},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gpt_oss": {"swiglu_limit": 7.0} | _YARN,
    "llama4": {"num_hidden_layers": 4, "interleave_moe_layer_step": 2}
    | dict.fromkeys(
        ("attention_chunk_size", "floor_scale", "attn_scale", "no_rope_layer_interval", "moe_layers"), ...
    ),
}
# The converter reads keys that published configs have, and that transformers no longer writes.
PUBLISHED = {
    "gpt2": {"n_ctx": 2048},
    "gpt_neox": {"rotary_pct": 0.25},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h": {"auto_map": {}, "hybrid_override_pattern": "M-*M", "num_hidden_layers": 4},
}
WITH_OPTIONS = {
    "llama-biases fused": ["--fuse-qkv"],
    "qwen3_5_moe fused": ["--fuse-qkv", "--fuse-gate-up-exps"],
    "qwen3_5 q8_0": ["--outtype", "q8_0"],
    "qwen3_5 drafting": [],
}
OTHERS = ("mxfp4", "nemotron-nas", "muse_glimmer", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")


def edit_text_config(folder, **changes):
    """The tiny one is left from a plain model, whose architecture the converter would take."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    return edit_config(folder, text_config=text | changes | {"architectures": None})


def make_original(folder, name):
    if name == "mxfp4":
        return make_mxfp4(folder, **CHANGES["gpt_oss"]).quantized
    if name == "nemotron-nas":
        return make_pruned_llama(folder)[0]
    if name == "muse_glimmer":
        return edit_text_config(make_glimmer(folder)[0], post_norm_eps=1e-8)
    if "_vl" in name:
        make_seeing(folder, name, has_processor=False)
        tensors = load_file(folder / "model.safetensors")  # Published experts are transposed.
        turned = {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key}
        save_file(tensors | turned, folder / "model.safetensors")
        return edit_text_config(folder)
    base, _, option = name.partition(" ")
    more = {"linear_value_head_dim": 32, "intermediate_size": 192} if option == "q8_0" else {}
    make_tiny(
        plain := folder / "plain",
        added=["<|endoftext|>"] * base.startswith("qwen"),
        **VARIANTS[base] | CHANGES[base] | more,
    )
    if option == "drafting":
        with_own_head(folder / "own", plain, *OWN_HEADS[base])
        return edit_config(folder / "own", mtp_num_hidden_layers=1)
    without = ["num_experts_per_tok", "layers_block_type"] if name == "nemotron_h" else []
    return edit_config(plain, without=without, **PUBLISHED.get(base, {}))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case, the original checkpoint and the folder of its GGUF file."""
    originals = {
        name: make_original(tmp_path_factory.mktemp("model"), name)
        for name in (*CHANGES, *WITH_OPTIONS, *OTHERS)
    }
    runs = [
        [
            str(folder),
            "--outfile",
            str(folder / "model.gguf"),
            "--outtype",
            "f32",
            *WITH_OPTIONS.get(name, ()),
        ]
        + ["--no-mtp"] * (name.startswith(("qwen3_5", "qwen3_next")) and "drafting" not in name)
        for name, folder in originals.items()
    ]
    script = Path(__file__).parents[1] / "support/convert_to_gguf.py"
    env = os.environ | {"PYTHONPATH": f"{LLAMA_CPP}:{LLAMA_CPP}/gguf-py"}
    result = subprocess.run(
        [sys.executable, "-P", script, json.dumps(runs)], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AVIARY_CACHE", str(tmp_path_factory.mktemp("cache")))

        def open_case(name):
            assert str(originals[name]) + ":" not in result.stdout, result.stdout
            return originals[name], gguf_folder(originals[name] / "model.gguf")

        yield open_case


def exact_logits(folder):
    return all_logits(folder, ReferenceKernels(torch.float32), TOKENS)


@pytest.mark.parametrize("name", [*CHANGES, "llama-biases fused", "qwen3_5_moe fused", *OTHERS])
def test_the_file_gives_the_logits_of_its_checkpoint(converted, name):
    """Other tests hold those to transformers'."""
    original, folder = converted(name)
    torch.testing.assert_close(exact_logits(folder), exact_logits(original), atol=2e-4, rtol=0)


def test_every_architecture_and_every_family_is_covered(converted):
    cases = [converted(name) for name in (*CHANGES, *OTHERS)]
    names = {read_header(original / "model.gguf").fields["general.architecture"] for original, _ in cases}
    assert names == ARCHITECTURES.keys()
    # The converter writes these as another family.
    merged = {"mistral", "mimo", "kimi_k2", *(name for name in FAMILIES if "_vl" in name)}
    assert {Checkpoint(folder).config["model_type"] for _, folder in cases} | merged == FAMILIES.keys()


@pytest.mark.parametrize("name", ["qwen3_5 q8_0", "mxfp4"])
def test_reordered_and_mxfp4_matrices_stay_quantized(converted, name):
    (original, folder), kernels = converted(name), NativeKernels(NATIVE[0], 1, compacts=False)
    assert (all_logits(folder, kernels, TOKENS) - exact_logits(original)).abs().median() < 0.05
    assert footprint_of(original / "model.gguf").worker_bytes[0] == pytest.approx(
        kernels.weight_bytes, rel=0.3
    )
    module = "linear_attn.out_proj" if "qwen" in name else "mlp.experts.1.up_proj"
    rows = Checkpoint(folder).tensors.rows(f"model.layers.0.{module}.weight", torch.arange(4))
    assert rows.bits == (8 if "qwen" in name else 4)


def test_a_multi_token_head_drafts_from_the_file_as_from_its_checkpoint(converted):
    original, folder = converted("qwen3_5 drafting")
    settings, seen = {"speculation": {"method": "mtp"}, "init": {"dtype": "float32"}}, []
    assert footprint_of(original / "model.gguf", **settings).weight_format == "gguf"
    for engine in (make_engine(original, **settings), make_engine(folder, **settings)):
        [output] = run(
            engine, job(TOKENS, 40, seed=1, logit_bias=dict.fromkeys([12, 15], 30.0), temperature=5)
        )
        seen.append((output.tokens, engine.load().accepted_tokens > 0))
    assert seen[0] == seen[1] and seen[0][1]


@pytest.mark.parametrize(
    "name", ["gpt-2", "refact", "llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "gemma-4"]
)
def test_real_vocabularies_give_llama_cpp_s_own_tokens(name):
    path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    fields = read_header(path).fields
    tokenizer = Tokenizer.from_str(json.dumps(describe_tokenizer(fields)["tokenizer.json"]))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(END).split(END)
    wanted = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().split("\n")[:-1]]
    assert len(texts) > 40
    for text, tokens in zip(texts, wanted, strict=True):
        # Qwen's own tokenizer composes accents, as ours does. llama.cpp does not.
        if unicodedata.is_normalized("NFC", text) or "qwen" not in name:
            assert tokenizer.encode(text, add_special_tokens=False).ids == tokens
    assert tokenizer.get_vocab_size() <= len(fields["tokenizer.ggml.tokens"])
