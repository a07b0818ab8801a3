"""Long prompts on worker groups of their own."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.engines import model_file
from tests.support.service import Service, eventually, with_faults
from tests.support.streams import SteadyLoad


def prompt(seed, length=1500):
    return random.Random(seed).choices(range(10, 300), k=length)


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, flags):
    (hurry := (folder := tmp_path_factory.mktemp("prefill")) / "hurry").touch()
    slowed = {"runtime_env": with_faults(0.25, hurry), "policy": {"max_batch_prefill_tokens": 64}}
    prefill = {"replicas": 1, "max_replicas": 2, "downscale_delay_s": 3}
    files = [model_file(tiny, "apart", scaling={"prefill": prefill}, **slowed), model_file(tiny, "together")]
    with Service(folder) as service:
        yield service.start(*files, flags=flags)


@contextmanager
def slowly(service):
    """In this block, `apart` takes a second for 256 tokens of a prompt."""
    (service.folder / "hurry").unlink()
    try:
        yield
    finally:
        (service.folder / "hurry").touch()


def text(service, model, tokens):
    return (
        service.client().completions.create(model=model, prompt=tokens, seed=1, max_tokens=12).choices[0].text
    )


def moved(service):
    return service.model("apart")["moved_blocks"]


def prefill_workers(service):
    return service.model("apart")["replicas"][0]["prefill_workers"]


def test_only_what_is_long_and_new_is_moved_and_the_text_is_the_same(service):
    for tokens in (prompt(0, 256), prompt(1), prompt(1) + prompt(2, 200), prompt(3, 257)):
        assert text(service, "apart", tokens) == text(service, "together", tokens)
    eventually(lambda: moved(service) >= 93 + 16)
    assert moved(service) == 93 + 16


def test_a_prompt_outlives_its_prefill_worker(service):
    before, [worker] = moved(service), eventually(lambda: prefill_workers(service))
    with ThreadPoolExecutor() as threads:
        with slowly(service):
            answers = [threads.submit(text, service, "apart", prompt(seed, 2000)) for seed in (4, 5)]
            eventually(lambda: moved(service) > before)
            os.kill(worker["pid"], signal.SIGKILL)
            assert not all(each.done() for each in answers)
        assert [each.result() for each in answers] == [
            text(service, "together", prompt(seed, 2000)) for seed in (4, 5)
        ]
    eventually(lambda: [each for each in prefill_workers(service) if each["pid"] != worker["pid"]])


def test_the_groups_scale_by_themselves(service):
    load = SteadyLoad(lambda number: text(service, "apart", prompt(10 + number, 600)), clients=4)
    with load, slowly(service):
        eventually(lambda: len(prefill_workers(service)) == 2, 120)
    assert load.errors == []
    eventually(lambda: len(prefill_workers(service)) == 1)
