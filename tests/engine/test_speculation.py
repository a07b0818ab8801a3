import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aviary.config.schema import ModelConfig
from aviary.engine.core.drafting import RESERVED_DRAFTS
from aviary.engine.footprint import estimate_footprint
from aviary.engine.request import Constraint
from aviary.engine.sampling.grammar import grammar_for
from aviary.errors import SetupError
from tests.support.checkpoints import make_tiny
from tests.support.engines import footprint_of, job, make_engine, model_file, run

PROMPT = random.Random(0).choices(range(10, 380), k=30)
FEW_WORDS = dict.fromkeys(range(300, 303), 8.0)  # So that a random model repeats itself.
NO_DRAFTS = {"prompt_lookup": False}
BIRDS = {"type": "array", "items": {"enum": ["wren", "lark"]}, "minItems": 20, "maxItems": 20}


@pytest.fixture(scope="module")
def similar(tmp_path_factory, tiny):
    """A draft that is often right, and often not."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("similar") / "model")
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    noisy = {name: tensor + 0.005 * torch.randn_like(tensor) for name, tensor in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture(params=["ngram", "draft"])
def speculation(request, similar):
    return {"method": "ngram"} if request.param == "ngram" else {"method": "draft", "model_id": str(similar)}


@pytest.mark.parametrize("kind", ["greedy", "sampled", "stop", "grammar", "penalties"])
def test_the_text_is_the_same_with_and_without(tiny, speculation, kind):
    plain = make_engine(tiny, scheduler=NO_DRAFTS)
    sampling = {"logprobs": 1, "logit_bias": FEW_WORDS if speculation["method"] == "ngram" else {}}
    if kind == "greedy":
        sampling["temperature"] = 0
    elif kind == "penalties":
        sampling |= {"frequency_penalty": 0.01, "repetition_penalty": 1.02}
    elif kind == "grammar":
        sampling |= {"grammar": grammar_for(Constraint("json", BIRDS, "test")), "ignore_eos": False}
    engine = make_engine(tiny, speculation=speculation)
    for seed in range(6):
        if kind == "stop":
            text = run(plain, job([*PROMPT, 20 + seed], 120, seed=seed, **sampling | {"stop": ()}))[0].text
            sampling["stop"] = (text[-40:-25],)
        each = job([*PROMPT, 20 + seed], 120, seed=seed, **sampling)
        [expected], [output] = run(plain, each), run(engine, each)
        assert (output.tokens, output.text, output.finish) == (
            expected.tokens,
            expected.text,
            expected.finish,
        )
        assert output.logprobs == expected.logprobs
        assert kind != "stop" or output.finish == "stop"
    assert 0 < engine.load().accepted_tokens < engine.load().draft_tokens
    assert engine.load().kv_tokens_in_use == 0


def test_several_sequences_in_a_cramped_cache_give_the_same_text(tiny, speculation):
    policy = {"max_total_tokens": 160, "max_batch_total_tokens": 240, "max_batch_prefill_tokens": 16}
    bias = FEW_WORDS if speculation["method"] == "ngram" else {}
    jobs = [job(PROMPT + PROMPT[:seed], 120, seed=seed, logit_bias=bias) for seed in range(3)]
    engine, expected = (
        make_engine(tiny, speculation=speculation, policy=policy),
        run(make_engine(tiny, scheduler=NO_DRAFTS), *jobs),
    )
    outputs = run(engine, *jobs)
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert engine.load().accepted_tokens
    assert engine.load().preemptions
    # Blocks that once held rejected draft tokens are now in the prefix cache.
    again = job([*jobs[2].prompt, *outputs[2].tokens[:100]], 10)
    [warm], [cold] = run(engine, again), run(make_engine(tiny, scheduler=NO_DRAFTS), again)
    assert (warm.tokens, warm.cached_tokens > 100) == (cold.tokens, True)


def test_it_backs_off_under_load_and_when_drafts_miss(tiny, other_tiny):
    engine = make_engine(tiny, speculation={"method": "draft", "model_id": str(other_tiny)})
    run(engine, *(job([20 + seed], 50, seed=seed) for seed in range(RESERVED_DRAFTS)))
    assert engine.load().draft_tokens == 0
    run(engine, job(PROMPT, 400, temperature=0))
    assert 0 < engine.load().draft_tokens < 100


def test_a_draft_with_another_vocabulary_is_refused(tiny, heron):
    config = ModelConfig.model_validate(
        model_file(tiny, speculation={"method": "draft", "model_id": str(heron)})
    )
    with pytest.raises(SetupError, match=r"speculation\.model_id: .* another vocabulary"):
        estimate_footprint(config)


@pytest.mark.parametrize(("large", "small"), [(448, 384), (384, 448)])
def test_a_draft_may_pad_its_vocabulary_differently(tmp_path, large, small):
    target, draft = (make_tiny(tmp_path / str(size), vocab_size=size) for size in (large, small))
    settings = {"speculation": {"method": "draft", "model_id": str(draft)}}
    assert footprint_of(target, **settings).path == "native: llama"
    asked = job([7, 8], 40, seed=1, temperature=3, logit_bias={large - 1: 1})
    engine = make_engine(target, **settings)
    assert run(engine, asked)[0].tokens == run(make_engine(target, scheduler=NO_DRAFTS), asked)[0].tokens
    assert engine.load().draft_tokens
