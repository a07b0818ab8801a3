"""Six models with room for two. The tests run in order."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support.checkpoints import make_tiny
from tests.support.engines import job, make_engine, model_file, run
from tests.support.service import Service, eventually, stopped

PROMPT, GREEDY = list(range(20, 30)), {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {f"m{seed}": make_tiny(tmp_path_factory.mktemp("sleeper"), seed=seed) for seed in range(6)}


@pytest.fixture(scope="module")
def service(tmp_path_factory, flags, folders):
    with Service(tmp_path_factory.mktemp("on-demand")) as service:
        patient = {"health_check_timeout_s": 300}  # A test stops a worker, to keep its model busy.
        models = [model_file(folder, name, deployment=patient) for name, folder in folders.items()]
        yield service.start(*models, flags=[*flags, "--on-demand", "--on-demand-gb", "0.7"])


def workers(service):
    """All but the process that forks them."""
    forks = 0
    for each in service.processes():
        with suppress(psutil.NoSuchProcess):  # It may be ending.
            forks += "launchers.forker" in str(each.cmdline())
    return forks - 1


def awake(service):
    return {name for name, model in service.status()["models"].items() if model["state"] == "ready"}


def test_all_are_listed_and_a_sleeping_one_has_no_process(service, folders):
    api = service.api()
    assert [card["id"] for card in api.get("/v1/models")["data"]] == list(folders)
    assert (api.get("/health"), api.get("/health/m3")) == ({"status": "ok"}, {"status": "idle"})
    assert eventually(lambda: workers(service) == 0) and awake(service) == set()


def test_the_idle_model_that_was_used_longest_ago_gives_way_and_a_busy_one_never(service):
    api = service.api()
    for name in ("m0", "m1", "m0", "m2"):
        api.complete(PROMPT, model=name, **GREEDY)
    eventually(lambda: awake(service) == {"m0", "m2"})
    [before] = service.replicas("m0")
    body = {"model": "m0", "prompt": PROMPT, "stream": True} | GREEDY
    with stopped(before["workers"][0]["pid"]), api.http.stream("POST", "/v1/completions", json=body) as held:
        assert held.status_code == 200
        for name in ("m2", "m3", "m4"):
            api.complete(PROMPT, model=name, **GREEDY)
        assert service.replicas("m0")[0]["workers"] == before["workers"]


def test_a_crowd_over_all_of_them_gets_each_answer_from_the_right_weights(service, folders):
    expected = {
        name: run(make_engine(each), job(PROMPT, 6, temperature=0))[0].text for name, each in folders.items()
    }
    names, api = (
        random.Random(0).choices(list(folders), [1 / rank for rank in range(1, 7)], k=40),
        service.api(),
    )
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda name: api.text(PROMPT, model=name, **GREEDY), names)
        assert list(texts) == [expected[name] for name in names]
    assert len(set(expected.values())) == 6
    eventually(lambda: workers(service) <= 2)


def test_what_is_applied_sleeps_too_and_what_is_removed_leaves(service, folders):
    api = service.api()
    expected = api.text(PROMPT, model="m5", **GREEDY)
    api.complete(PROMPT, model="m0", **GREEDY)
    service.apply(model_file(folders["m5"], "m0"), model_file(folders["m1"], "new"))
    assert awake(service) == {"m5"}
    assert api.text(PROMPT, model="m0", **GREEDY) == expected
    service.command("remove", "m0", "m5")
    eventually(lambda: workers(service) == 0)
