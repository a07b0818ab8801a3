"""One service, changed step by step under steady load. The tests run in order."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from tests.support.adapters import make_adapter, peft_logits
from tests.support.checkpoints import download
from tests.support.engines import model_file, reference_greedy, reference_logits, tokenizer_of
from tests.support.families import TOKENS
from tests.support.paths import ROOT
from tests.support.service import Service, eventually, is_running, with_faults
from tests.support.streams import (
    LONG,
    SLOW_STEP_S,
    SteadyLoad,
    hurry_once_draining,
    stream,
    stream_through_failover,
)
from tests.support.wire import user

pytestmark = pytest.mark.slow


def version(folder, model="tiny", **settings):
    return model_file(
        folder, model, runtime_env=with_faults(SLOW_STEP_S, folder.parent / "hurry"), **settings
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    with Service(tmp_path_factory.mktemp("rollover")) as service:
        yield service.start(version(tiny))


@pytest.fixture(scope="module")
def broken(tmp_path_factory, tiny):
    """It passes every check that does not load it."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("broken") / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.ones(5)}, folder / "model.safetensors")
    return folder


@pytest.fixture
def hurry(tiny):
    """While this file exists, the models run at full speed."""
    yield (path := tiny.parent / "hurry")
    path.unlink(missing_ok=True)


def ask(service, model="tiny"):
    return stream(service.client(), model, max_tokens=20).texts[0]


@pytest.fixture
def load(service):
    with SteadyLoad(lambda _: ask(service)) as load:
        eventually(lambda: load.answers)
        yield load
    assert load.errors == []


def workers(service, model="tiny", count=1):
    return [worker["pid"] for replica in service.replicas(model, count) for worker in replica["workers"]]


def test_an_unchanged_file_does_nothing(service, tiny):
    before = workers(service)
    assert service.apply(version(tiny)) == "tiny: unchanged\n"
    assert workers(service) == before


def test_a_rollover_fails_no_request_and_mixes_no_weights(service, other_tiny, load, hurry):
    old_text, [old_worker], client = ask(service), workers(service), service.client()
    hurry.touch()
    expected = stream(client, max_tokens=LONG)
    hurry.unlink()
    with ThreadPoolExecutor() as pool:
        applying = []

        def roll_over():
            applying.append(pool.submit(service.apply, version(other_tiny)))
            eventually(lambda: ask(service) != old_text, 240)
            assert is_running(old_worker)
            assert not applying[0].done()
            os.kill(old_worker, signal.SIGKILL)  # Even while it drains, a version gets new workers.
            hurry.touch()

        long_answer = stream_through_failover(client, "tiny", roll_over, max_tokens=LONG)
    assert "tiny: rolled over" in applying[0].result()
    assert long_answer.texts[0].startswith(old_text[:-2])
    assert long_answer.same_answer(expected)
    assert long_answer.usage[1] == LONG
    assert set(load.answers) == {old_text, ask(service)}
    eventually(lambda: service.status()["placement_groups"] == 1)


def test_a_version_that_cannot_load_leaves_the_old_one_serving(service, broken, load):
    before = workers(service)
    assert "model.norm.weight has the shape [5]" in service.apply(version(broken), status=1)
    assert workers(service) == before
    assert len(set(load.answers)) == 1
    eventually(lambda: service.status()["placement_groups"] == 1)


def test_adding_and_removing_disturb_no_other_model(service, tiny, load, hurry):
    before = workers(service)
    assert "second: added" in service.apply(version(tiny, "second"))
    [added] = workers(service, "second")
    with ThreadPoolExecutor() as pool:
        api, removal = service.api(), []

        def remove():
            removal.append(pool.submit(service.command, "remove", "second"))
            hurry_once_draining(removal[0], lambda: api.http.get("/health/second").status_code == 404, hurry)

        assert stream(service.client(), "second", max_tokens=LONG, disturb=remove).usage[1] == LONG
    assert removal[0].result() == "second: removed\n"
    eventually(lambda: not is_running(added))
    service.api("second").complete("owl", 404)
    assert "The models are: tiny" in service.command("remove", "second", status=1)
    assert workers(service) == before


def test_scaling_up_and_down_restarts_nothing_and_fails_no_request(service, other_tiny, load, hurry):
    [first] = workers(service)
    assert "rescaled" in service.apply(
        version(other_tiny, deployment={"autoscaling_config": {"min_replicas": 2}})
    )
    both = workers(service, count=2)
    assert first in both
    api = service.api()

    def is_scaling_down():
        [card] = api.http.get("/explorer/api/models").json()["models"]
        return card["max_replicas"] == 1

    with ThreadPoolExecutor(9) as pool:
        long_answers = [pool.submit(stream, service.client(), max_tokens=LONG) for _ in range(8)]
        # The steady load is three requests, so whichever replica goes has a long answer.
        eventually(lambda: all(each["load"]["running"] > 3 for each in service.replicas("tiny", 2)))
        assert not is_scaling_down()
        scaling = pool.submit(service.apply, version(other_tiny))
        hurry_once_draining(scaling, is_scaling_down, hurry)
    assert "rescaled" in scaling.result()
    assert [answer.result().usage[1] for answer in long_answers] == [LONG] * 8
    assert workers(service)[0] in both


def test_adapters_share_no_prefix_with_each_other_or_with_their_old_weights(service, tiny, tmp_path):
    folders = {
        name: make_adapter(tmp_path / name, tiny, seed=seed) for seed, name in enumerate(["wren", "lark"])
    }
    adapters = [{"model_id": name, "hf_model_id": name} for name in folders]
    (path := tmp_path / "base.yaml").write_text(
        json.dumps(model_file(tiny, "base", init={"dtype": "float32"}, lora_adapters=adapters))
    )
    prompt = (TOKENS * 2)[:100]

    def check(name):
        logits = (
            peft_logits(tiny, folders[name], prompt) if name in folders else reference_logits(tiny, prompt)
        )
        for cached in (0, 96):
            answer = service.api(name).complete(prompt, max_tokens=1, temperature=0, logprobs=0)
            assert (answer["model"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
                name,
                cached,
            )
            [logprob] = answer["choices"][0]["logprobs"]["token_logprobs"]
            assert logprob == pytest.approx(float(logits[-1].log_softmax(0).max()), abs=1e-4)

    service.apply(path)
    assert service.api().get("/v1/models/lark")["parent"] == "base"
    for name in ("base", "wren", "lark"):
        check(name)
    make_adapter(folders["wren"], tiny, seed=2)
    service.apply(path, flags=["--force"])
    check("wren")
    service.command("remove", "base")


def test_the_catalogs_fallback_model_streams_a_chat(service):
    settings = yaml.safe_load((ROOT / "models/flan-t5-base.yaml").read_text())
    folder, question = download("google/flan-t5-small"), "What is the capital of Germany?"
    settings["engine_config"] |= {"model_id": "flan", "hf_model_id": str(folder)}
    service.apply(settings)
    chunks, tokenizer = service.api("flan").chunks(user(question)), tokenizer_of(folder)
    expected = reference_greedy(folder, tokenizer.encode(f"{question}\n"), 40, eos_token_id=1)
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert text == tokenizer.vocabulary.decode(expected) != ""
    assert service.replicas("flan")[0]["workers"][0]["kernels"] == "transformers"
    service.command("remove", "flan")


def test_an_answer_whose_weights_are_gone_ends_with_an_error(service, tiny, other_tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    service.apply(version(folder, "changing"))

    def replace_weights(source):
        [worker] = workers(service, "changing")
        (folder / "model.safetensors").unlink()
        if source:
            shutil.copy(source / "model.safetensors", folder)
        os.kill(worker, signal.SIGKILL)

    with pytest.raises(openai.APIError, match="weights that this answer began on"):
        stream_through_failover(service.client(), "changing", lambda: replace_weights(other_tiny))
    # No worker comes back.
    service.apply(version(folder, "changing", deployment={"worker_wait_timeout_s": 20}))
    with pytest.raises(openai.APIError, match="No worker of changing was ready within 20 s"):
        stream_through_failover(service.client(), "changing", lambda: replace_weights(None))
    eventually(lambda: service.model("changing")["state"] == "failed")
    assert "model.safetensors is missing" in service.api("changing").complete("owl", 503)["error"]["message"]
