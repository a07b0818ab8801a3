"""The engine against transformers."""

import random
from dataclasses import replace

import pytest
import torch

from aviary.config.schema import ModelInit
from aviary.engine.request import Conversation
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference import ReferenceKernels
from aviary.modeling.decoder import Decoder
from tests.support.checkpoints import make_tiny
from tests.support.engines import (
    NATIVE,
    QUANTIZED,
    job,
    make_engine,
    reference_logits,
    reference_model,
    run,
    tokenizer_of,
)
from tests.support.wire import user

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Summarise this diary:\n"
    + "\n".join(f"Day {day}: we counted {day * 7 % 31} herons by the weir." for day in range(20)),
]


def chat_tokens(folder, text):
    return tokenizer_of(folder).tokenize(Conversation(messages=tuple(user(text))), add_special_tokens=True)


def all_logits(folder, kernels, tokens, **init):
    decoder = Decoder(folder, kernels, ModelInit(**init))
    decoder.allocate(num_blocks=32, max_rows=len(tokens), max_positions=len(tokens))
    return decoder.forward(make_batch([Chunk(tokens, 0, range(32), len(tokens))])).clone()


def test_float32_greedy_output_equals_transformers_on_real_prompts(smol):
    engine, prompts = (
        make_engine(smol, init={"dtype": "float32"}),
        [chat_tokens(smol, text) for text in PROMPTS],
    )
    assert len(prompts[-1]) > engine.limits.prefill_tokens
    outputs = run(engine, *(job(prompt, 24, temperature=0, ignore_eos=False) for prompt in prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = reference_model(smol).generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert output.tokens == expected[0, len(prompt) :].tolist()
    assert "Paris" in outputs[0].text


@pytest.mark.parametrize("name", [*NATIVE, "avx512_emulated"])
def test_bfloat16_logits_are_within_the_stated_tolerance(smol, name):
    tokens = chat_tokens(smol, PROMPTS[1])
    errors = (all_logits(smol, NativeKernels(name, 2), tokens) - reference_logits(smol, tokens)).abs()
    assert errors.mean() < (0.1 if name.startswith("avx512") else 0.05)  # AVX-512 rounds its inputs, too.
    assert errors.max() < 1


@pytest.mark.parametrize(
    "shape",
    [
        {"tie_word_embeddings": True, "num_key_value_heads": 1},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
        {"head_dim": 24, "intermediate_size": 77, "shard_size": "200KB"},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {
            "rope_parameters": {"rope_type": "llama3", "factor": 8.0, "rope_theta": 5e4}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
        },
    ],
    ids=["tied", "biases", "odd-sizes", "linear-rope", "llama3-rope"],
)
def test_llama_variants_match(tmp_path, shape):
    folder, tokens = make_tiny(tmp_path, **shape), random.Random(0).choices(range(300), k=90)
    expected = reference_logits(folder, tokens)
    torch.testing.assert_close(
        all_logits(folder, ReferenceKernels(torch.float32), tokens), expected, atol=1e-4, rtol=0
    )
    for kernels in (ReferenceKernels(torch.float16), *(NativeKernels(name, 2) for name in NATIVE)):
        torch.testing.assert_close(all_logits(folder, kernels, tokens), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize(("precision", "least_loss"), [("int8", 0.01), ("int4", 0.1), ("int8-cache", 0.003)])
def test_quantized_logits_match_the_torch_reference_on_every_instruction_set(tiny, precision, least_loss):
    tokens, init = random.Random(0).choices(range(300), k=90), QUANTIZED[precision]
    expected = all_logits(tiny, ReferenceKernels(torch.float32), tokens, **init)
    assert least_loss < (expected - reference_logits(tiny, tokens)).abs().mean() < 5 * least_loss
    for name in [*NATIVE, "avx512_emulated"]:
        assert (all_logits(tiny, NativeKernels(name, 2), tokens, **init) - expected).abs().mean() < 0.01


def test_the_repetition_penalty_matches(tiny):
    prompt, engine = list(range(20, 40)), make_engine(tiny, init={"dtype": "float32"})
    plain = job(prompt, 40, temperature=0)
    penalised = replace(plain, sampling=replace(plain.sampling, repetition_penalty=1.8))
    options = {"max_new_tokens": 40, "do_sample": False, "repetition_penalty": 1.8, "eos_token_id": None}
    expected = reference_model(tiny).generate(torch.tensor([prompt]), **options)[0, 20:].tolist()
    without, with_penalty = run(engine, plain, penalised)
    assert with_penalty.tokens == expected != without.tokens


def test_frequency_and_presence_penalties_follow_openais_formula(tiny):
    prompt, engine = list(range(20, 40)), make_engine(tiny, init={"dtype": "float32"})
    [output] = run(engine, job(prompt, 60, temperature=0, frequency_penalty=0.3, presence_penalty=-1.0))
    logits = reference_logits(tiny, prompt + output.tokens)[len(prompt) - 1 :]
    for position, token in enumerate(output.tokens):
        counts = torch.bincount(torch.tensor(output.tokens[:position], dtype=int), minlength=logits.shape[1])
        assert token == (logits[position] - 0.3 * counts + 1.0 * (counts > 0)).argmax()
    assert len(set(output.tokens)) < 60
