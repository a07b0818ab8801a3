"""One service, changed step by step under steady load. The tests run in order."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import model_file
from tests.support.service import Service, eventually, is_running, with_faults
from tests.support.streams import SteadyLoad, stream


def version(folder, model="tiny", **settings):
    return model_file(folder, model, runtime_env=with_faults(0.03, folder.parent / "hurry"), **settings)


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


def test_case_39_a_rollover_fails_no_request_and_mixes_no_weights(service, other_tiny, load):
    old_text, [old_worker], client = ask(service), workers(service), service.client()
    hurry = other_tiny.parent / "hurry"
    with ThreadPoolExecutor() as pool:
        applying = []

        def roll_over():
            applying.append(pool.submit(service.apply, version(other_tiny)))
            eventually(lambda: ask(service) != old_text)
            assert is_running(old_worker)
            assert not applying[0].done()
            os.kill(old_worker, signal.SIGKILL)  # Even while it drains, a version gets new workers.
            hurry.touch()

        long_answer = stream(client, max_tokens=2000, disturb=roll_over)
    hurry.unlink()
    assert "tiny: rolled over" in applying[0].result()
    assert long_answer.texts[0].startswith(old_text[:-2])
    assert long_answer.usage[1] == 2000
    assert set(load.answers) == {old_text, ask(service)}
    assert service.status()["placement_groups"] == 1


def test_case_39_a_version_that_cannot_load_leaves_the_old_one_serving(service, broken, load):
    before = workers(service)
    assert "model.norm.weight has the shape [5]" in service.apply(version(broken), status=1)
    assert workers(service) == before
    assert len(set(load.answers)) == 1
    assert service.status()["placement_groups"] == 1


def test_adding_and_removing_disturb_no_other_model(service, tiny, load):
    before = workers(service)
    assert "second: added" in service.apply(version(tiny, "second"))
    [added] = workers(service, "second")
    with ThreadPoolExecutor() as pool:
        removal = []
        remove = lambda: removal.append(pool.submit(service.command, "remove", "second"))  # noqa: E731
        assert stream(service.client(), "second", max_tokens=200, disturb=remove).usage[1] == 200
    assert removal[0].result() == "second: removed\n"
    eventually(lambda: not is_running(added), 15)
    service.api("second").complete("owl", 404)
    assert "The models are: tiny" in service.command("remove", "second", status=1)
    assert workers(service) == before


def test_case_39_scaling_up_and_down_restarts_nothing_and_fails_no_request(service, other_tiny, load):
    [first] = workers(service)
    assert "rescaled" in service.apply(
        version(other_tiny, deployment={"autoscaling_config": {"min_replicas": 2}})
    )
    both = workers(service, count=2)
    assert first in both
    with ThreadPoolExecutor() as pool:
        long_answers = [pool.submit(stream, service.client(), max_tokens=200) for _ in range(4)]
        assert "rescaled" in service.apply(version(other_tiny))
    assert [answer.result().usage[1] for answer in long_answers] == [200] * 4
    assert workers(service)[0] in both


def test_an_answer_whose_weights_are_gone_ends_with_an_error(service, tiny, other_tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    service.apply(version(folder, "changing", deployment={"worker_wait_timeout_s": 20}))

    def replace_weights(source):
        [worker] = workers(service, "changing")
        (folder / "model.safetensors").unlink()
        if source:
            shutil.copy(source / "model.safetensors", folder)
        os.kill(worker, signal.SIGKILL)

    with pytest.raises(openai.APIError, match="weights that this answer began on"):
        stream(service.client(), "changing", disturb=lambda: replace_weights(other_tiny))
    # Case 9: no worker comes back.
    with pytest.raises(openai.APIError, match="No worker of changing was ready within 20 s"):
        stream(service.client(), "changing", disturb=lambda: replace_weights(None))
    assert "model.safetensors is missing" in service.api("changing").complete("owl", 503)["error"]["message"]
