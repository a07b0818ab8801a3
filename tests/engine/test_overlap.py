"""An engine that keeps its runner a step ahead, as on a GPU, answers as one that waits."""

import pickle
import random
from dataclasses import replace

import pytest

from aviary.engine.request import Constraint
from aviary.engine.sampling.grammar import grammar_for
from tests.support.engines import job, make_engine, run

WORDS = {"type": "array", "items": {"type": "string", "maxLength": 5}, "minItems": 3, "maxItems": 3}
KINDS = [
    {},
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 2},
    {"frequency_penalty": 1.0, "repetition_penalty": 1.3, "min_tokens": 9, "stop": ("e", "a")},
    {"grammar": grammar_for(Constraint("json", WORDS, "test")), "ignore_eos": False},
    {"stop_token_ids": tuple(range(100, 140)), "watermark": True},
]
JOBS = [
    job(
        random.Random(seed).choices(range(10, 380), k=3 + 4 * seed),
        1 + 3 * seed,
        seed=seed,
        **KINDS[seed % 5],
    )
    for seed in range(15)
]


def running_ahead(folder, **settings):
    engine = make_engine(folder, scheduler={"prompt_lookup": False}, **settings)  # As on a GPU.
    engine.runner.is_asynchronous = True
    return engine


def answers(engine, *jobs):
    return [replace(whole, prefill_s=0, cached_tokens=0) for whole in run(engine, *jobs)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"policy": {"max_batch_total_tokens": 128, "max_total_tokens": 128, "max_batch_prefill_tokens": 20}},
        {"deployment": {"max_ongoing_requests": 3}},
        {"speculation": {"method": "ngram"}},
    ],
    ids=["roomy", "cramped", "queued", "speculating"],
)
@pytest.mark.parametrize("name", ["llama-tied", "gemma3"])
def test_the_answers_are_the_same(variant, name, settings):
    jobs = [*JOBS, job([11, 12], 9, beam_width=3)]
    engine = running_ahead(variant(name), **settings)
    assert answers(engine, *jobs) == answers(make_engine(variant(name)), *jobs)
    assert answers(engine, *JOBS) == answers(make_engine(variant(name)), *JOBS)
    assert engine.load().kv_tokens_in_use == 0


@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_mix_of_grammars_stops_aborts_and_preemption_gives_the_plain_loops_tokens(tiny, seed):
    cramped = {"max_batch_total_tokens": 160, "max_total_tokens": 128, "max_batch_prefill_tokens": 20}
    engine, rng, waiting = running_ahead(tiny, policy=cramped), random.Random(seed), list(enumerate(JOBS))
    tokens, aborted = {}, set()
    while waiting or engine.load().running or engine.load().queued:
        if waiting and rng.random() < 0.5:
            key, each = waiting.pop()
            tokens[key] = []
            engine.add(key, engine.prepare(each))
        if tokens and rng.random() < 0.03:
            aborted.add(key := rng.choice(list(tokens)))
            engine.abort(key)
        for key, delta in engine.step():
            assert key not in aborted
            tokens[key] += delta.tokens
    for key, whole in enumerate(run(make_engine(tiny), *JOBS)):
        assert tokens[key] == whole.tokens[: len(tokens[key]) if key in aborted else None]
    assert aborted and engine.load().preemptions and not engine.load().kv_tokens_in_use


def test_a_job_can_be_aborted_while_its_step_runs(tiny):
    engine, kept, tokens = running_ahead(tiny), job([11, 12], 20), []
    for key, each in enumerate([job([13], 20), kept]):
        engine.add(key, engine.prepare(each))
    engine.step()
    engine.abort(0)
    while engine.load().running:
        for key, delta in engine.step():
            assert key == 1
            tokens += delta.tokens
    assert tokens == run(make_engine(tiny), kept)[0].tokens


def test_the_next_pass_starts_before_the_last_one_is_read_and_its_plan_holds_only_what_changed(tiny):
    engine, calls, sizes = running_ahead(tiny), [], []
    start, finish = engine.runner.start, engine.runner.finish
    engine.runner.start = lambda plan: (
        calls.append("start"),
        sizes.append(len(pickle.dumps(plan))),
        start(plan),
    )
    engine.runner.finish = lambda: calls.append("finish") or finish()
    run(engine, job([11], 1500))
    assert calls[:5] == ["start", "start", "finish", "start", "finish"]
    assert max(sizes[-100:]) < min(sizes) + 32
