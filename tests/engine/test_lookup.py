"""The drafts that a model gets by default, and how many of them."""

import random
from dataclasses import replace
from itertools import accumulate, repeat
from operator import mul

import pytest

from aviary.engine.core.drafting import Offer, allocate_draft_tokens
from aviary.engine.core.step_cost import StepCost, StepSize
from aviary.engine.outputs.prediction import count_accepted
from aviary.engine.request import Constraint
from aviary.engine.sampling.grammar import grammar_for
from aviary.engine.spec_decode import lookup
from aviary.engine.spec_decode.lookup import EarlierAnswers, Lookup, as_text
from tests.support.engines import job, make_engine, run, tokenizer_of

NO_DRAFTS = {"prompt_lookup": False}
PROMPT = random.Random(0).choices(range(10, 380), k=30)


def run_counting(engine, *jobs):
    """Return the outputs, and how many draft tokens were accepted for them."""
    before = engine.load().accepted_tokens
    return run(engine, *jobs), engine.load().accepted_tokens - before


def test_a_real_text_is_copied_in_few_steps_by_default(smol):
    line = "The heron stood in the shallow water, and waited for the fish that the weir sent down.\n"
    asked = job(tokenizer_of(smol).encode(line * 4 + "The heron"), 40, temperature=0)
    [output], accepted = run_counting(make_engine(smol), asked)
    assert output.text.startswith(line.removeprefix("The heron"))
    assert accepted > 33


@pytest.mark.parametrize("settings", [{"scheduler": NO_DRAFTS}, {"init": {"dtype": "float32"}}])
def test_there_are_none_if_turned_off_or_if_they_could_change_a_text(tiny, settings):
    run(engine := make_engine(tiny, **settings), job(PROMPT, 40, logit_bias={300: 100}))
    assert engine.load().draft_tokens == 0


def test_earlier_answers_help_only_their_own_key(tiny):
    engine, asked = make_engine(tiny), job(PROMPT, 100, seed=1)

    def drafts_for(scope):
        before = engine.load().draft_tokens
        [output], accepted = run_counting(engine, replace(asked, cache_scope=scope))
        return output.tokens, engine.load().draft_tokens - before, accepted

    first, again, other = drafts_for("a"), drafts_for("a"), drafts_for("b")
    assert again[0] == first[0]
    assert first[2] < 10 and again[2] > 85
    assert other == first  # The very drafts of a key that is alone, and so its timing.


def test_a_prediction_is_followed_past_its_mistakes_and_changes_no_token(tiny):
    asked = job(PROMPT, 120, seed=2, logprobs=1)
    [plain] = run(make_engine(tiny, scheduler=NO_DRAFTS), asked)
    edited = (*plain.tokens[:30], 11, 12, 13, *plain.tokens[30:60], *plain.tokens[70:])
    [output], accepted = run_counting(make_engine(tiny), replace(asked, prediction=edited))
    assert (output.tokens, output.logprobs) == (plain.tokens, plain.logprobs)
    assert accepted > 85


def test_what_a_grammar_forces_is_drafted(tiny):
    pattern = "[ab] the owl slept in the old oak; [cd] a wren and a lark sang at dawn"
    asked = job(
        PROMPT, 80, seed=3, ignore_eos=False, grammar=grammar_for(Constraint("regex", pattern, "test"))
    )
    [plain] = run(make_engine(tiny, scheduler=NO_DRAFTS), asked)
    [output], accepted = run_counting(make_engine(tiny), asked)
    assert (output.tokens, output.finish) == (plain.tokens, "stop")
    assert accepted > len(output.tokens) / 2


@pytest.mark.parametrize(
    "name", ["llama-tied", "gemma3", "qwen3_5_moe"], ids=["full", "windowed", "recurrent"]
)
def test_many_sequences_draft_beside_prompts_and_leave_the_same_text_and_cache(variant, name):
    settings = {"policy": {"max_batch_prefill_tokens": 32}, "deployment": {"max_ongoing_requests": 12}}
    plain = make_engine(variant(name), scheduler=NO_DRAFTS, **settings)
    engine = make_engine(variant(name), **settings)
    jobs = [job([20 + seed, *PROMPT], 70, seed=seed, logprobs=1) for seed in range(16)]
    expected = run(plain, *jobs)
    predicting = [
        replace(each, prediction=(*whole.tokens[:40], 11, *whole.tokens[42:]))
        for each, whole in zip(jobs, expected, strict=True)
    ]
    outputs, accepted = run_counting(engine, *predicting)
    assert [(each.tokens, each.logprobs) for each in outputs] == [
        (each.tokens, each.logprobs) for each in expected
    ]
    assert accepted > 16 * 70 / 4
    next_turn = job([*jobs[-1].prompt, *expected[-1].tokens, 7], 5, seed=1)
    [warm], [reference] = run(engine, next_turn), run(plain, next_turn)
    assert (warm.tokens, warm.cached_tokens) == (reference.tokens, reference.cached_tokens)
    assert engine.load().kv_tokens_in_use == 0


def drafted(tokens, count):
    found = Lookup(tokens[:1], (), "", EarlierAnswers())
    found.catch_up(tokens)
    return found.following(count)


def test_the_longest_and_latest_match_is_followed():
    assert drafted([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert drafted([0xD800, 0xDC00, 4, 0xD800, 0xDC00, 5, 0xD800, 0xDC00], 1) == [5]
    assert drafted([7, 8, 7, 8], 5) == [7, 8, 7, 8, 7]
    assert drafted([1, 2, 3], 2) == []


def test_the_oldest_answers_are_forgotten(monkeypatch):
    monkeypatch.setattr(lookup, "MAX_INDEXED_TOKENS", 400)
    answers, texts = EarlierAnswers(), [as_text(range(start, start + 50)) for start in range(0, 1000, 50)]
    for number, text in enumerate(texts):
        answers.add(f"key {number}", text)
    assert [answers.find(f"key {number}", text[:9]) for number, text in enumerate(texts)] == [
        ""
    ] * 12 + texts[12:]
    assert len(answers._indexes) == 8


@pytest.mark.parametrize(
    ("rates", "row_cost", "counts"),
    [
        ([0.4], 0.05, [2]),
        ([0.4], 1.0, [0]),  # A row costs more than its token is worth.
        ([0.4] * 32, 0.05, [0] * 32),  # So it does in a full batch,
        ([0.4] * 31 + [0.95], 0.05, [0] * 31 + [8]),  # but for a sequence that copies.
        ([1.0], 0.05, [64]),
    ],
)
def test_drafts_are_taken_while_they_raise_the_tokens_a_second(rates, row_cost, counts):
    offers = [Offer(accumulate(repeat(rate), mul), row_cost) for rate in rates]
    assert allocate_draft_tokens(offers, 1 + row_cost * len(rates), 64, draft_cost=0) == counts


@pytest.mark.parametrize("row_s", [0.0002, 0.004])
def test_a_rows_cost_is_learnt_from_noisy_steps(row_s):
    cost, chance = StepCost(), random.Random(0)
    for step in range(400):
        rows = chance.choice([1, 1, 1, 4, 16, 256])
        stall = 50 if step % 40 == 7 else chance.uniform(0.9, 1.1)
        cost.record(StepSize.of([(100, rows, 1)]), (0.02 + row_s * rows) * stall)
    one, many = (cost.seconds(StepSize.of([(100, rows, 1)])) for rows in (1, 65))
    assert (one, (many - one) / 64) == pytest.approx((0.02 + row_s, row_s), rel=0.25)


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [
        (range(20), 20),
        (range(5), 5),
        ([99, 98, *range(8), 97, *range(12, 20), 96], 16),
        ([*range(10, 20), *range(10)], 20),
        ([*range(10), *range(10)], 10),
        ([50, 7, 51], 0),
    ],
)
def test_a_predictions_tokens_count_once_if_they_appear(answer, accepted):
    assert count_accepted(tuple(range(20)), tuple(answer)) == accepted
