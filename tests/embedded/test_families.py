"""A recurrent model, and one that is not native, through `aviary run`."""

import os
import signal

import pytest

from tests.engine.test_draft_heads import OWN_HEADS, with_own_head
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file, reference_greedy, tokenizer_of
from tests.support.families import TOKENS
from tests.support.faults.sitecustomize import STALLING_PRIORITY
from tests.support.service import Service, eventually, with_faults

FLOAT32 = {"dtype": "float32"}


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("olmo"), model_type="olmo2", num_key_value_heads=2)


@pytest.fixture(scope="module")
def service(tmp_path_factory, variant, olmo):
    folder = tmp_path_factory.mktemp("drafting") / "model"
    with_own_head(folder, variant("glm4_moe"), *OWN_HEADS["glm4_moe"])
    models = (
        model_file(
            folder, "drafting", speculation={"method": "mtp"}, scaling={"num_workers": 2}, init=FLOAT32
        ),
        model_file(variant("qwen3_5_moe"), "hybrid", runtime_env=with_faults()),
        model_file(olmo, "olmo", scaling={"num_workers": 2}),
    )
    with Service(tmp_path_factory.mktemp("families")) as service:
        yield service.start(*models, flags=["--embedded"])


def test_a_recurrent_stream_outlives_its_worker_and_its_next_turn_hits_the_cache(service):
    create = service.client().completions.create
    asked = {"model": "hybrid", "max_tokens": 150, "seed": 3}
    whole = create(prompt=TOKENS, extra_body={"ignore_eos": True}, **asked).choices[0].text
    stalling = {"ignore_eos": True, "priority": STALLING_PRIORITY}
    chunks = create(prompt=TOKENS, stream=True, extra_body=stalling, **asked)
    first = next(chunks).choices[0].text
    os.kill(killed := service.replicas("hybrid")[0]["workers"][0]["pid"], signal.SIGKILL)
    assert first + "".join(chunk.choices[0].text for chunk in chunks) == whole
    assert service.replicas("hybrid")[0]["workers"][0]["pid"] != killed
    messages = [{"role": "user", "content": "The heron stood in the shallow water. " * 8}]
    turn = service.client().chat.completions.create(model="hybrid", messages=messages, max_tokens=9, seed=3)
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And the owl?"}]
    second = service.client().chat.completions.create(model="hybrid", messages=messages, max_tokens=9, seed=3)
    assert second.usage.prompt_tokens_details.cached_tokens > turn.usage.prompt_tokens - 24


def test_a_model_that_is_not_native_is_sharded_by_its_own_plan(service, olmo):
    asked = {
        "model": "olmo",
        "prompt": TOKENS,
        "max_tokens": 12,
        "temperature": 0,
        "extra_body": {"ignore_eos": True},
    }
    first, second = (service.client().completions.create(**asked) for _ in range(2))
    wanted = tokenizer_of(olmo).vocabulary.decode(reference_greedy(olmo, TOKENS, 12))
    assert first.choices[0].text == second.choices[0].text == wanted
    assert second.usage.prompt_tokens_details.cached_tokens == 64
    whole = 2 * (olmo / "model.safetensors").stat().st_size  # In float32.
    assert [worker["weight_bytes"] < 0.65 * whole for worker in service.replicas("olmo")[0]["workers"]] == [
        True
    ] * 2


def test_a_multi_token_head_drafts_for_two_workers(service, variant):
    text = service.api("drafting").text(TOKENS, max_tokens=24, temperature=0, ignore_eos=True)
    folder = variant("glm4_moe")
    assert text == tokenizer_of(folder).vocabulary.decode(reference_greedy(folder, TOKENS, 24))
    assert eventually(lambda: service.model("drafting")["load"]["draft_tokens"])
    assert service.replicas("drafting")[0]["restarts"] == 0
