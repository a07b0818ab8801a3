"""The engine against transformers."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, WatermarkDetector, WatermarkingConfig

from aviary.engine.request import Conversation
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.support.checkpoints import download, make_tiny
from tests.support.engines import (
    KERNELS,
    QUANTIZED,
    all_logits,
    job,
    make_engine,
    reference_greedy,
    reference_logits,
    reference_model,
    run,
    tokenizer_of,
)
from tests.support.rounding import assert_rounds_like, reference_for
from tests.support.wire import user

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Summarise this diary:\n"
    + "\n".join(f"Day {day}: we counted {day * 7 % 31} herons by the weir." for day in range(20)),
]


def chat_tokens(folder, text):
    return tokenizer_of(folder).tokenize(Conversation(messages=tuple(user(text))), add_special_tokens=True)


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


@pytest.mark.parametrize("name", KERNELS)
def test_bfloat16_logits_are_within_the_stated_tolerance(smol, name):
    tokens = chat_tokens(smol, PROMPTS[1])
    errors = (
        all_logits(smol, native := NativeKernels(name, 2), tokens) - reference_logits(smol, tokens)
    ).abs()
    assert errors.mean() < (0.1 if native.rounds_inputs else 0.05)
    assert errors.max() < 1


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    folder = make_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=8192, **shape)
    tokens = random.Random(0).choices(range(300), k=8000)
    return folder, tokens, reference_logits(folder, tokens)


@pytest.mark.parametrize("name", KERNELS)
def test_logits_of_8000_tokens_match_and_do_not_depend_on_the_chunks(long_text, name):
    folder, tokens, expected = long_text
    logits = all_logits(folder, NativeKernels(name, 2), tokens, chunk=500)
    assert (logits - expected).abs().max() < 0.03
    assert torch.equal(all_logits(folder, NativeKernels(name, 3), tokens, chunk=23), logits)


@pytest.mark.parametrize(
    ("repo", "kernels"),
    [
        ("openai-community/gpt2", "torch"),
        ("EleutherAI/pythia-70m", "torch"),
        ("google/flan-t5-small", "transformers"),
    ],
)
def test_other_real_checkpoints_match_greedy_output(repo, kernels):
    folder = download(repo)
    engine, tokenizer = make_engine(folder, init={"dtype": "float32"}), tokenizer_of(folder)
    prompts = [
        tokenizer.encode(text) for text in ("Translate to German: The heron is tall.", "Once upon a time")
    ]
    jobs = (job(prompt, 16, temperature=0, ignore_eos=False) for prompt in prompts)
    outputs = run(engine, *(replace(each, starts_text=tokenizer.has_encoder) for each in jobs))
    assert engine.kernels == kernels
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = reference_greedy(folder, prompt, 16, eos_token_id=[*tokenizer.vocabulary.end_tokens])
        assert output.tokens == expected
        assert output.text == AutoTokenizer.from_pretrained(folder).decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(("precision", "least_loss"), [("int8", 0.01), ("int4", 0.1), ("int8-cache", 0.003)])
def test_quantized_logits_match_the_torch_reference_on_every_instruction_set(tiny, precision, least_loss):
    tokens, init = random.Random(0).choices(range(300), k=90), QUANTIZED[precision]
    expected = all_logits(tiny, ReferenceKernels(torch.float32), tokens, **init)
    exact = reference_logits(tiny, tokens)
    assert least_loss < (expected - exact).abs().mean() < 5 * least_loss
    for name in KERNELS:
        logits = all_logits(tiny, native := NativeKernels(name, 2), tokens, **init)
        assert (logits - exact).abs().mean() < 5 * least_loss
        expected = all_logits(tiny, reference_for(native), tokens, **init)
        assert_rounds_like(
            logits, expected, exact, has_byte_inputs=native.rounds_inputs and "quantize" in init
        )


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


def test_transformers_detects_the_watermark(tiny):
    jobs = [job([7], 300, seed=1, watermark=watermark) for watermark in (True, False)]
    tokens = torch.tensor([output.tokens for output in run(make_engine(tiny), *jobs)])
    detector = WatermarkDetector(reference_model(tiny).config, "cpu", WatermarkingConfig())
    assert detector(tokens).tolist() == [True, False]
