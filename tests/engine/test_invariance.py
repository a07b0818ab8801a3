"""On the native kernels a request's logits depend on its tokens alone, bit for bit."""

import random
from dataclasses import replace
from functools import partial

import pytest

from aviary.engine import loading
from aviary.engine.core.generation import Generation
from aviary.engine.request import Constraint
from aviary.engine.runners.sampler import Sampler
from aviary.engine.sampling.grammar import grammar_for
from aviary.errors import Unavailable
from aviary.kernels.native import NativeKernels
from aviary.modeling.decoder import Decoder
from tests.support import engines
from tests.support.engines import KERNELS, QUANTIZED, job, make_engine, run

SEED = 731


def prompt_of(length, seed):
    return random.Random(seed).choices(range(10, 380), k=length)


WATCHED = job(prompt_of(70, 0), 24, seed=SEED)
OTHERS = [job(prompt_of(3 + 5 * seed, seed), 5 + 3 * seed, seed=seed) for seed in range(1, 16)]


@pytest.fixture
def logits_of(monkeypatch):
    """Run jobs, and return the bytes of every row that the watched one drew from."""
    rows, watched, draw, launch = [], [], Generation.draw, Sampler.launch

    def note_row(generation, row, position):
        watched.extend([row] * (generation.job.sampling.seed == SEED))
        return draw(generation, row, position)

    def record(sampler, logits, plan):
        rows.extend(logits[watched.pop()].numpy().tobytes() for _ in range(len(watched)))
        launch(sampler, logits, plan)

    def logits_of(engine, *jobs):
        rows.clear()
        run(engine, *jobs)
        assert len(rows) == 24
        return list(rows)

    monkeypatch.setattr(Generation, "draw", note_row)
    monkeypatch.setattr(Sampler, "launch", record)
    return logits_of


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("precision", ["bfloat16", *QUANTIZED])
def test_logits_are_the_same_however_the_request_is_scheduled(tiny, logits_of, monkeypatch, name, precision):
    make_engine = partial(engines.make_engine, init=QUANTIZED.get(precision))
    monkeypatch.setattr(loading, "select_kernels", lambda _, threads, *rest: NativeKernels(name, threads))
    engine = make_engine(tiny)
    alone = logits_of(engine, WATCHED)

    assert logits_of(engine, WATCHED) == alone
    assert run(engine, WATCHED)[0].cached_tokens == 64
    assert logits_of(make_engine(tiny, threads=3), *OTHERS[:7], WATCHED, *OTHERS[7:]) == alone
    for chunk in (1, 2, 5, 16, 33):
        assert (
            logits_of(make_engine(tiny, threads=1, policy={"max_batch_prefill_tokens": chunk}), WATCHED)
            == alone
        )

    cramped = make_engine(tiny, policy={"max_batch_total_tokens": 112, "max_total_tokens": 112})
    assert logits_of(cramped, job(prompt_of(20, 99), 90), WATCHED) == alone
    assert cramped.load().preemptions


@pytest.mark.parametrize(
    "init", [{}, {"quantize": "int4", "kv_cache_dtype": "int8"}], ids=["bfloat16", "quantized"]
)
def test_real_logits_are_the_same_alone_and_among_15_others(smol, logits_of, init):
    make_engine = partial(engines.make_engine, init=init)
    crowded = make_engine(smol, policy={"max_batch_prefill_tokens": 50})
    assert logits_of(crowded, *OTHERS[:7], WATCHED, *OTHERS[7:]) == logits_of(make_engine(smol), WATCHED)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "mistral", "qwen2"])
def test_logits_are_the_same_when_windows_free_their_blocks(variant, logits_of, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "free_passed_windows", lambda *_: None)
        keeping_all = logits_of(make_engine(variant(name)), WATCHED)
    engine = make_engine(variant(name), policy={"max_batch_prefill_tokens": 16})
    assert any(group.window for group in engine.runner.cache_groups)
    assert logits_of(engine, *OTHERS, WATCHED) == keeping_all
    assert logits_of(engine, WATCHED) == keeping_all
    assert run(engine, WATCHED)[0].cached_tokens == 64
    cramped = make_engine(variant(name), policy={"max_batch_total_tokens": 112, "max_total_tokens": 112})
    assert logits_of(cramped, *OTHERS[:9], WATCHED) == keeping_all


def test_a_job_continues_on_a_worker_with_a_smaller_context_and_is_never_cut_in_silence(tiny):
    start = job(prompt_of(9, 0), 2000, seed=5)
    [whole], smaller = run(make_engine(tiny), start), make_engine(tiny, policy={"max_total_tokens": 64})
    [rest] = run(smaller, replace(start, generated=tuple(whole.tokens[:20])))
    assert (rest.tokens, rest.finish) == (whole.tokens[20:55], None)
    assert "outgrown the new worker's context of 64" in str(rest.error)
    with pytest.raises(Unavailable, match="outgrown"):
        smaller.prepare(replace(start, generated=tuple(whole.tokens[:55])))


SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 5}, "minItems": 3, "maxItems": 3}


@pytest.mark.parametrize(
    "sampling",
    [
        {"logprobs": 2},
        {"frequency_penalty": 1.0, "repetition_penalty": 1.3, "min_tokens": 9, "stop": ("e t", "zz")},
        {"grammar": grammar_for(Constraint("json", SCHEMA, "test")), "ignore_eos": False},
    ],
    ids=["plain", "penalties-and-stops", "grammar"],
)
def test_a_job_continues_from_its_tokens_alone(tiny, sampling):
    engine, start = make_engine(tiny), job(prompt_of(9, 0), 40, seed=5, **sampling)
    a_token_a_step = make_engine(tiny, scheduler={"prompt_lookup": False})
    a_token_a_step.add(0, a_token_a_step.prepare(start))
    deltas = []
    while a_token_a_step.load().running or a_token_a_step.load().queued:
        deltas += [delta for _, delta in a_token_a_step.step()]
    assert len(deltas) > 8
    for cut in range(len(deltas)):
        generated = tuple(token for delta in deltas[:cut] for token in delta.tokens)
        [rest] = run(engine, replace(start, generated=generated))
        assert rest.text == "".join(delta.text for delta in deltas[cut:])
        assert rest.logprobs == [entry for delta in deltas[cut:] for entry in delta.logprobs]
        assert rest.finish == deltas[-1].finish
