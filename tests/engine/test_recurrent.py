"""Models with recurrent layers keep prefix caching, speculation, beams and resuming."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.engine import kv_budget
from aviary.engine.core.sequence import Sequence
from aviary.errors import SetupError
from tests.support.engines import footprint_of, job, make_engine, reference_greedy, run
from tests.support.families import TOKENS
from tests.support.simulation import Simulation

LONG = random.Random(1).choices(range(10, 380), k=600)


@pytest.fixture(params=["qwen3_5_moe", "nemotron_h"])
def folder(request, variant):
    return variant(request.param)


def test_a_second_turn_hits_the_cache_and_says_the_same(folder):
    engine = make_engine(folder)
    [first] = run(engine, job(LONG[:100], 40, seed=1))
    with_answer = job([*LONG[:100], *first.tokens, *TOKENS], 12, seed=2, logprobs=3)
    rewritten = job([*LONG[:96], *TOKENS], 12, seed=2, logprobs=3)  # As a template that drops reasoning does.
    for turn, cached in ((with_answer, 128), (rewritten, 96)):
        [warm], [cold] = run(engine, turn), run(make_engine(folder), turn)
        assert (warm.cached_tokens, warm.logprobs) == (cached, cold.logprobs)


def test_a_shared_system_prompt_outlasts_long_answers(folder):
    engine = make_engine(folder, deployment={"max_ongoing_requests": 2})
    run(engine, job(LONG[:500] + TOKENS), job(LONG[:500] + TOKENS[::-1]))
    run(engine, job(TOKENS, 16 * engine.limits.state_slots + 50))
    assert run(engine, job(LONG[:500] + TOKENS[9:]))[0].cached_tokens == 496


def test_a_long_answer_takes_no_more_memory_for_states_than_a_short_one():
    simulation, sequence = Simulation(64, 1, 64, (0,), state_slots=64), Sequence(list(range(40)))
    simulation.scheduler.add(sequence)
    while len(sequence.tokens) < 600:
        simulation.step()
    assert simulation.written_states == 3  # The prompt's, the last block's, and the running one.


def test_preemption_speculation_and_another_engine_change_nothing(folder):
    jobs = [job(LONG[at : at + 9] * 4, 50, seed=at, temperature=at % 2, logprobs=1) for at in range(5)]
    expected = run(make_engine(folder), *jobs)
    cramped = make_engine(folder, policy={"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 24})
    assert [each.logprobs for each in run(cramped, *jobs)] == [each.logprobs for each in expected]
    assert cramped.load().preemptions
    resumed = replace(jobs[1], generated=tuple(expected[1].tokens[:21]))
    assert run(make_engine(folder), resumed)[0].tokens == expected[1].tokens[21:]

    repeating = job([7, 8, 9] * 9, 80, seed=1, logit_bias={7: 6, 8: 6}, logprobs=1)
    drafting = make_engine(folder, speculation={"method": "ngram"})
    assert run(drafting, repeating)[0].logprobs == run(make_engine(folder), repeating)[0].logprobs
    assert 0 < drafting.load().accepted_tokens < drafting.load().draft_tokens


def test_beams_match_transformers(folder):
    [best] = run(make_engine(folder, init={"dtype": "float32"}), job(TOKENS[:13], 8, beam_width=3))
    assert best.tokens == reference_greedy(folder, TOKENS[:13], 8, num_beams=3)


def test_fewer_sequences_run_when_their_states_do_not_fit(variant, monkeypatch):
    monkeypatch.setattr(kv_budget, "available_memory", lambda: 2_000_000)
    monkeypatch.setattr(kv_budget, "_read_claim", lambda _: 0)
    engine = make_engine(variant("qwen3_5"))
    assert engine.limits.max_sequences < 4
    assert [len(each.tokens) for each in run(engine, *(job(LONG[at:][:40], 30) for at in range(9)))] == [
        30
    ] * 9


def test_a_recurrent_model_cannot_draft(tiny, variant):
    with pytest.raises(SetupError, match="cannot take a token back"):
        footprint_of(tiny, speculation={"method": "draft", "model_id": str(variant("qwen3_5"))})


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.sampled_from([(0,), (0, 24)]))
def test_every_run_starts_from_the_state_of_its_own_tokens(chance, windows):
    simulation, live = Simulation(24 * len(windows), 3, 40, windows, state_slots=3 * 2 + 3 * 2), []
    for _ in range(70):
        if chance.random() < 0.25 and len(live) < 6:
            live.append(Sequence([at % 7 for at in range(chance.randrange(1, 90))] + [chance.randrange(2)]))
            simulation.scheduler.add(live[-1])
        for sequence in simulation.step(chance.randrange(3), chance.randrange(3)):
            if chance.random() < 0.1 and len(live) < 6:
                live.append(simulation.fork(sequence, 9))
        for sequence in [each for each in live if len(each.tokens) > 130 or chance.random() < 0.03]:
            live.remove(sequence)
            simulation.scheduler.remove(sequence)
    for sequence in live:
        simulation.scheduler.remove(sequence)
    assert simulation.cache.states.pool.in_use == 0
