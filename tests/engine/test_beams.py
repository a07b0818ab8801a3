"""Beam search against transformers."""

import json
from dataclasses import replace

import pytest
import torch

from aviary.engine.request import Constraint
from aviary.engine.sampling.grammar import grammar_for
from tests.support.checkpoints import END_TOKENS, make_tiny
from tests.support.engines import job, make_engine, reference_model, run
from tests.support.families import TOKENS

ENDS = sorted({*END_TOKENS, *range(100, 112)})  # So many that beams end at different lengths.


def search(prompt, width, count=20, **sampling):
    one = job(prompt, count, beam_width=width, ignore_eos=False, stop_token_ids=tuple(ENDS), **sampling)
    return [replace(one, choice=choice) for choice in range(width)]


def expected_beams(folder, prompt, width, count=20, **options):
    model = reference_model(folder)
    options |= {
        "num_beams": width,
        "num_return_sequences": width,
        "max_new_tokens": count,
        "do_sample": False,
    }
    rows = model.generate(torch.tensor([prompt]), eos_token_id=ENDS, pad_token_id=ENDS[0], **options)
    beams = rows[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return [beam[: next((at for at, token in enumerate(beam, 1) if token in ENDS), count)] for beam in beams]


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0},
        {"length_penalty": 0.8, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_beams_match_transformers_beside_other_requests(tiny, width, options):
    engine, prompts = make_engine(tiny, init={"dtype": "float32"}), [TOKENS[:30], TOKENS[40:43]]
    outputs = run(
        engine, *search(prompts[0], width, **options), job([7], 30), *search(prompts[1], width, **options)
    )
    assert [each.tokens for each in outputs[:width]] == expected_beams(tiny, prompts[0], width, **options)
    assert [each.tokens for each in outputs[-width:]] == expected_beams(tiny, prompts[1], width, **options)
    assert all(each.finish == ("stop" if each.tokens[-1] in ENDS else "length") for each in outputs[:width])
    assert engine.load().kv_tokens_in_use == 0


@pytest.mark.parametrize("name", ["t5", "mamba"])
def test_beams_match_on_the_fallback(tmp_path, name):
    bare = dict.fromkeys(("num_key_value_heads", "intermediate_size"), ...)
    folder = make_tiny(
        tmp_path, model_type=name, **bare, **({"d_ff": 64, "num_decoder_layers": 3} if name == "t5" else {})
    )
    outputs = run(make_engine(folder, init={"dtype": "float32"}), *search(TOKENS[:9], 3, 10))
    assert [each.tokens for each in outputs] == expected_beams(folder, TOKENS[:9], 3, 10)


@pytest.mark.parametrize(
    "settings",
    [
        {"deployment": {"max_ongoing_requests": 2}},
        {"policy": {"max_batch_total_tokens": 64, "max_total_tokens": 64}},
    ],
    ids=str,
)
def test_a_search_wider_than_the_engine_gives_the_same_beams(tiny, settings):
    jobs = search(TOKENS[:30], 5, logprobs=2)
    roomy, cramped = run(make_engine(tiny), *jobs), run(make_engine(tiny, **settings), *jobs)
    assert [(each.text, each.logprobs) for each in cramped] == [(each.text, each.logprobs) for each in roomy]
    assert all(len(each.logprobs) == len(each.tokens) for each in roomy)


def test_beams_share_their_blocks_and_an_abort_frees_them(tiny):
    engine = make_engine(tiny, scheduler={"prefix_caching": False})
    for key, each in enumerate(search(TOKENS[:64], 8, min_tokens=15)[:2]):
        engine.add(key, engine.prepare(each))
    assert [engine.step() for _ in range(10)] == [[]] * 10
    assert (engine.load().running, engine.load().kv_tokens_in_use) == (8, 64 + 8 * 16)
    engine.abort(0)
    assert engine.load().running == 8
    engine.abort(1)
    assert engine.load()[:3] == (0, 0, 0)


def test_beams_follow_a_grammar(tiny):
    def beams(constraint):
        jobs = search([7], 3, 40, grammar=grammar_for(constraint))
        return run(
            make_engine(tiny),
            *(replace(each, sampling=replace(each.sampling, stop_token_ids=())) for each in jobs),
        )

    assert {json.loads(each.text) for each in beams(Constraint("json", {"enum": [1, 2, 3]}, ""))} == {1, 2, 3}
    assert "Only 2 answers" in str(beams(Constraint("choice", ["1", "2"], ""))[2].error)
