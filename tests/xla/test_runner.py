"""The JAX runner on the CPU, against transformers and the torch runner."""

import json
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from aviary.config.schema import ModelInit
from aviary.engine.runners.jax_runner import JaxDecoder
from aviary.errors import SetupError
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits, Draw
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.kernels.xla import sampler
from aviary.kernels.xla.kernels import JaxKernels
from tests.engine.test_overlap import JOBS
from tests.support.adapters import make_adapter, peft_logits
from tests.support.engines import all_logits, footprint_of, job, make_engine, reference_logits, run
from tests.support.families import TOKENS, VARIANTS

LACKING = {
    name
    for name in VARIANTS
    if name.startswith(
        ("deepseek", "glm_moe_dsa", "qwen3_5", "qwen3_next", "nemotron", "lfm2", "granitemoeh")
    )
}
QUICK = ["llama-tied", "gemma3", "gpt_oss", "glm4_moe"]
FLOAT32 = {
    "init": {"dtype": "float32"},
    "policy": {"max_batch_prefill_tokens": 20, "max_total_tokens": 256},
    "deployment": {"max_ongoing_requests": 8},
}


def jax_logits(folder, dtype=torch.float32, adapters=(), **init):
    """In two chunks, the second beside another sequence."""
    decoder, adapter = (
        JaxDecoder(folder, JaxKernels(dtype), ModelInit(**init), adapters=adapters),
        len(adapters) - 1,
    )
    decoder.allocate(10, BatchLimits(48, 48, 80))
    first = decoder.forward(make_batch([Chunk(TOKENS[:29], 0, range(5), 29, adapter)]))
    second = decoder.forward(
        make_batch([Chunk([7] * 3, 0, [9], 0), Chunk(TOKENS[29:], 29, range(5), 41, adapter)])
    )
    return torch.cat([first, second])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in VARIANTS
        if name not in LACKING
    ],
)
def test_each_family_matches_transformers(variant, name):
    torch.testing.assert_close(
        jax_logits(variant(name)), reference_logits(variant(name), TOKENS), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("name", sorted(LACKING))
def test_what_it_lacks_is_named(variant, name):
    with pytest.raises(SetupError, match=r"JAX runner has no (latent attention|recurrent layers)"):
        footprint_of(variant(name), runner="jax")


def test_an_adapter_matches_peft(tiny, tmp_path):
    adapter = make_adapter(tmp_path, tiny)
    torch.testing.assert_close(
        jax_logits(tiny, adapters=[adapter]), peft_logits(tiny, adapter, TOKENS), atol=2e-4, rtol=0
    )


def test_int8_weights_and_cache_match_the_reference_and_bfloat16_is_near(tiny):
    init = {"quantize": "int8", "kv_cache_dtype": "int8"}
    expected = all_logits(tiny, ReferenceKernels(torch.float32), TOKENS, **init)
    assert (jax_logits(tiny, **init) - expected).abs().max() < 0.01
    assert (jax_logits(tiny, torch.bfloat16) - reference_logits(tiny, TOKENS)).abs().max() < 0.1


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ((0, 1, 0, 1), 6),
        ((2, 1, 0, 1), 2),
        ((0, 0.8, 0, 1), 3),
        ((0, 0, 0, 1), 1),
        ((0, 1, 0.2, 1), 4),
        ((3, 0.6, 0, 1), 2),
    ],
)
def test_draws_follow_the_filtered_distribution(filters, kept):
    odds, rng = np.array([0.4, 0.25, 0.17, 0.1, 0.05, 0.03]), random.Random(0)
    logits = jax.numpy.asarray(np.tile(np.log(odds), (4000, 1)))
    tokens = sampler.draw(logits, [Draw(0, 1, *filters, rng.getrandbits(64)) for _ in range(4000)])
    shares = np.bincount(tokens) / 4000
    assert shares == pytest.approx(odds[:kept] / odds[:kept].sum(), abs=0.03)


def test_a_mixed_load_compiles_nothing_and_gives_torchs_greedy_answers(variant):
    folder, compiles = variant("gemma3"), []
    cramped = FLOAT32 | {"policy": FLOAT32["policy"] | {"max_batch_total_tokens": 256}}
    engine = make_engine(
        folder,
        runner="jax",
        speculation={"method": "ngram"},
        scheduler={"cache_tiers": {"host_gb": 1}},
        **cramped,
    )

    def note(event, *_, **__):
        compiles.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    greedy = [replace(each, sampling=replace(each.sampling, temperature=0)) for each in JOBS]
    greedy += [job([11, 12], 9, beam_width=3), job(TOKENS, 30, temperature=0, logit_bias={5: 2.0})]
    answers, sampled = (
        run(engine, *greedy),
        run(engine, *JOBS, job(TOKENS, 9, top_k=5, top_p=0.9, typical_p=0.9)),
    )
    assert [each.tokens for each in answers] == [
        each.tokens for each in run(make_engine(folder, **FLOAT32), *greedy)
    ]
    assert [each.tokens for each in run(engine, *JOBS)] == [each.tokens for each in sampled[:-1]]
    assert len(json.loads(sampled[13].text)) == 3 and engine.load().restored_blocks
    assert (engine.kernels, compiles) == ("jax", [])
    jax.jit(lambda x: x + 1)(np.zeros(3))
    assert compiles, "a compile goes unnoticed"
    jax.monitoring.unregister_event_duration_listener(note)
