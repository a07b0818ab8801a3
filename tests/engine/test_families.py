"""Each native family against transformers. test_ranks.py does the same on two ranks."""

import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from aviary.engine.request import Constraint
from aviary.engine.sampling.grammar import grammar_for
from aviary.errors import SetupError
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.modeling.decoder import Decoder
from aviary.modeling.families.table import FAMILIES, WRAPPERS
from aviary.weights.snapshot import find_missing_or_damaged, fingerprint
from tests.support.checkpoints import make_tiny
from tests.support.engines import (
    KERNELS,
    NATIVE,
    all_logits,
    footprint_of,
    job,
    make_engine,
    reference_logits,
    run,
)
from tests.support.families import CLASSIC, RECENT, TOKENS, VARIANTS, edit_config, take_every_choice
from tests.support.prequantized import make_prequantized
from tests.support.rounding import assert_rounds_like, reference_for
from tests.support.seeing import WRAPPED, make_seeing


def assert_float32_matches(folder, reference=None, **options):
    logits = all_logits(folder, ReferenceKernels(torch.float32), TOKENS, **options)
    torch.testing.assert_close(logits, reference_logits(reference or folder, TOKENS), atol=2e-4, rtol=0)


ALIASES = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}  # transformers has them under the other name.
TESTED_ELSEWHERE = {"nemotron-nas", "muse_glimmer_text"}  # In test_published_layouts.py.


def test_every_family_is_tested():
    tested = {shape.get("model_type", "llama") for shape in VARIANTS.values()}
    assert (
        tested | TESTED_ELSEWHERE | ALIASES.keys() | {WRAPPERS[name] for name in WRAPPED} == FAMILIES.keys()
    )


@pytest.mark.parametrize("name", ALIASES)
def test_a_family_may_have_another_name(variant, tmp_path, name):
    folder = shutil.copytree(original := variant(ALIASES[name]), tmp_path / name)
    assert_float32_matches(
        edit_config(folder, model_type=name, auto_map={"AutoConfig": "own.Config"}), original
    )
    assert footprint_of(folder).path == f"native: {name}"


@pytest.mark.parametrize("name", VARIANTS)
def test_float32_logits_match(variant, name):
    assert_float32_matches(variant(name), chunk=29)


@pytest.mark.parametrize("name", RECENT)
def test_native_kernels_lose_no_more_than_bfloat16_does(variant, tmp_path, name):
    """With every expert and token chosen, rounding cannot change a choice."""
    folder = take_every_choice(shutil.copytree(variant(name), tmp_path / name))
    expected = all_logits(folder, ReferenceKernels(torch.float32), TOKENS)
    rounded, *native = (
        (all_logits(folder, kernels, TOKENS) - expected).abs().mean()
        for kernels in (ReferenceKernels(torch.bfloat16), *(NativeKernels(each, 1) for each in KERNELS))
    )
    assert max(native) < 1.5 * rounded


@pytest.mark.parametrize("name", CLASSIC)
def test_sixteen_bit_logits_are_within_tolerance(variant, tmp_path, name):
    folder = take_every_choice(
        shutil.copytree(variant(name), tmp_path / name)
    )  # Rounding could change a route.
    expected = reference_logits(folder, TOKENS)
    for kernels in (ReferenceKernels(torch.float16), *(NativeKernels(each, 1) for each in KERNELS)):
        assert (all_logits(folder, kernels, TOKENS) - expected).abs().max() < 0.1


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("kernels", KERNELS)
def test_native_logits_do_not_depend_on_the_batch(variant, name, kernels):
    decoder = Decoder(variant(name), NativeKernels(kernels, 2))
    decoder.allocate(10, BatchLimits(64, 64, len(TOKENS)), 2)
    other, pieces = TOKENS[::-1], []
    for start, stop in [(0, 1), (1, 18), (18, 47), (47, 48), (48, 50), (50, 70)]:
        chunks = [
            Chunk(other[start:stop], start, range(5), 1, state=1),
            Chunk(TOKENS[start:stop], start, range(5, 10), stop - start),
        ]
        pieces.append(decoder.forward(make_batch(chunks))[1:].clone())
    assert torch.equal(torch.cat(pieces), all_logits(variant(name), NativeKernels(kernels, 1), TOKENS))


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mixtral"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantizing_at_load_matches_the_reference(tmp_path, name, quantize):
    # With every expert chosen, rounding cannot change a route.
    folder = make_tiny(tmp_path, **VARIANTS[name] | ({"num_experts_per_tok": 4} if name == "mixtral" else {}))
    native = NativeKernels(NATIVE[0], 1)
    logits, expected = (
        all_logits(folder, each, TOKENS, quantize=quantize) for each in (native, reference_for(native))
    )
    assert_rounds_like(
        logits, expected, reference_logits(folder, TOKENS), has_byte_inputs=native.rounds_inputs
    )


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("gemma3", {"sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma2", {}),
        ("qwen2", {"rope_theta": 1e6}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}),
        ("mistral", {"sliding_window": None}),
        ("mixtral", {}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 900}),
    ],
)
def test_configs_of_earlier_transformers_read_the_same(variant, tmp_path, name, older):
    folder = shutil.copytree(variant(name), tmp_path / name)
    assert_float32_matches(
        edit_config(folder, without=("rope_parameters", "layer_types", "tie_word_embeddings"), **older)
    )


@pytest.mark.parametrize("name", WRAPPED)
def test_a_model_that_sees_runs_without_its_vision_tower(variant, tmp_path, name):
    model = make_seeing(folder := tmp_path / "whole", name, has_processor=False)
    logits = all_logits(folder, ReferenceKernels(torch.float32), TOKENS)
    torch.testing.assert_close(logits, model(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0)
    assert len(run(make_engine(folder), job([7, 8], 3))[0].tokens) == 3


def test_yarn_s_attn_factor_scales_its_own(variant, tmp_path):
    def with_rope(name, **more):
        folder = shutil.copytree(variant("qwen2-yarn"), tmp_path / name)
        return edit_config(folder, rope_parameters=VARIANTS["qwen2-yarn"]["rope_parameters"] | more)

    gain = 0.8 * (1 + 0.1 * math.log(32))  # transformers has only this form.
    assert_float32_matches(with_rope("given", attn_factor=0.8), with_rope("same", attention_factor=gain))


def test_longrope_keeps_to_its_short_context_unless_asked(variant):
    assert footprint_of(variant("phi3-long")).limits.context == 64
    assert footprint_of(variant("phi3-long"), policy={"max_total_tokens": 2000}).limits.context == 2000


def test_pytorch_files_load_like_safetensors(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "older")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(tensors, path := folder / "pytorch_model.bin")
    assert_float32_matches(folder, tiny)
    before = fingerprint(folder)
    torch.save(tensors | {"model.norm.weight": tmp_path}, path)
    assert fingerprint(folder) != before
    with pytest.raises(SetupError, match="holds more than tensors"):
        make_engine(folder)
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut short" in find_missing_or_damaged(folder, weights=True)


@pytest.mark.parametrize(
    "how",
    [
        {"method": "awq"},
        {"method": "awq", "model_type": "mixtral", "num_local_experts": 4},
        {"method": "gptq", "group": 32, "attention_bias": True},
        {"method": "gptq", "act_order": True},
        {"method": "gptq_v2", "group": -1},
    ],
    ids=str,
)
def test_awq_and_gptq_checkpoints_load_onto_the_int4_path(tmp_path, how):
    quantized, restored = make_prequantized(tmp_path, **how)
    assert_float32_matches(quantized, restored)
    # Rounding could change a route.
    quantized, restored = (
        take_every_choice(shutil.copytree(each, each.with_name(f"{each.name}-unrouted")))
        for each in (quantized, restored)
    )
    expected = reference_logits(restored, TOKENS)
    for name in KERNELS:
        kernels, plain = NativeKernels(name, 1), NativeKernels(name, 1)
        errors = (all_logits(quantized, kernels, TOKENS) - expected).abs()
        assert errors.median() < 0.05 and errors.mean(1).max() < 0.12  # The second is the worst row's.
        Decoder(restored, plain)
        assert kernels.weight_bytes < 0.45 * plain.weight_bytes
    with pytest.raises(SetupError, match="four bits already"):
        footprint_of(quantized, init={"quantize": "int8"})


def test_a_tokenizer_with_more_tokens_than_its_model_can_follow_a_grammar(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "wider")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.save_pretrained(folder)
    grammar = grammar_for(Constraint("choice", ["owl"], ""))
    assert run(make_engine(folder), job([7], grammar=grammar, ignore_eos=False))[0].text == "owl"
