"""A private cluster whose routers, coordinator and raylet die. The tests run in order."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from aviary import sdk
from tests.support.engines import model_file
from tests.support.service import Service, eventually, is_running, with_faults
from tests.support.streams import stream, stream_through_failover

pytestmark = pytest.mark.slow

KEY, LIMITED = "sk-wren", "sk-limited"
LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("routers")
    (folder / "keys").write_text(json.dumps({"keys": [KEY, {"key": LIMITED, "requests_per_minute": 3}]}))
    with Service(folder) as service:
        model = model_file(tiny, runtime_env=with_faults())
        yield service.start(model, flags=["--routers", "2", "--api-keys", str(folder / "keys")])


def pids_of(service, kind):
    return [int(pid) for pid, name in service.status()["actors"].items() if kind in name]


def routers(service):
    """The busiest first."""
    eventually(lambda: service.status()["routers"] == 2)

    def connections(pid):
        own = psutil.Process(pid).net_connections()
        return sum(each.laddr.port == service.port and each.status == "ESTABLISHED" for each in own)

    return sorted(pids_of(service, "router"), key=connections, reverse=True)


def test_any_router_follows_continues_and_cancels_a_background_response(service):
    routers(service)

    def responses():  # Each has a connection of its own, which either router may take.
        return service.client(KEY).responses

    asked = {"model": "tiny", "input": "owl", "background": True, "extra_body": {"ignore_eos": True}}
    with responses().create(**asked, max_output_tokens=30, stream=True) as begun:
        name = next(begun).response.id
    streams = [list(responses().retrieve(name, stream=True)) for _ in range(4)]
    assert streams[0][-1].response.usage.output_tokens == 30 and all(each == streams[0] for each in streams)
    endless = [responses().create(**asked, previous_response_id=name) for _ in range(2)]
    assert [responses().cancel(each.id).status for each in endless] == ["cancelled"] * 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_losing_a_router_fails_no_new_request_and_the_sdks_streams_finish_the_same(
    service, monkeypatch, number
):
    monkeypatch.setenv("AVIARY_URL", service.url)
    monkeypatch.setenv("AVIARY_TOKEN", KEY)

    def text(chunks):
        return "".join(chunk.choices[0].delta.get("content") or "" for chunk in chunks)

    routers(service)
    streams = [sdk.stream("tiny", "owl", seed=seed, **LONG) for seed in range(4)]
    starts = [[next(chunks) for _ in range(5)] for chunks in streams]
    os.kill(victim := routers(service)[0], number)
    for _ in range(10):
        assert service.api("tiny", KEY).complete("owl", max_tokens=1)["usage"]["completion_tokens"] == 1
    with ThreadPoolExecutor() as pool:
        wholes = pool.map(lambda seed: sdk.completions("tiny", "owl", seed=seed, **LONG), range(4))
        for start, chunks, whole in zip(starts, streams, wholes, strict=True):
            *_, last = chunks = [*start, *chunks]
            assert text(chunks) == whole.choices[0].message.content
            assert last.usage.completion_tokens == 200 and len({chunk.id for chunk in chunks}) == 1
    eventually(lambda: not is_running(victim))


def test_another_client_sees_an_error_and_with_no_router_left_a_request_waits_for_the_next(service):
    victims = routers(service)
    with pytest.raises((httpx.TransportError, openai.APIConnectionError)):
        stream_through_failover(
            service.client(KEY), "tiny", lambda: [os.kill(pid, signal.SIGKILL) for pid in victims]
        )
    assert stream(service.client(KEY), max_tokens=3).usage[1] == 3
    eventually(lambda: not service.model("tiny")["load"]["running"])


def test_a_frozen_coordinator_is_replaced_and_meanwhile_a_limited_key_is_served_on_its_last_count(service):
    added = service.report("keys", "add", "kept")["key"]
    api, [coordinator] = service.api("tiny", LIMITED), pids_of(service, "Coordinator")
    api.complete("owl", max_tokens=1)  # The connection is kept, so one router sees all of these.
    os.kill(coordinator, signal.SIGSTOP)
    try:
        assert api.send("/tokenize", prompt="owl").headers["x-ratelimit-remaining-requests"] == "1"
        eventually(lambda: not is_running(coordinator))
    finally:
        if is_running(coordinator):
            os.kill(coordinator, signal.SIGKILL)
    api.complete("owl", max_tokens=1)
    routers(service)
    eventually(lambda: service.api(key=added).http.get("/v1/usage").status_code == 200)
    assert "kept" in service.command("keys", "list")


def test_the_death_of_the_raylet_ends_the_run_with_an_error_and_leaves_nothing(service):
    routers(service)
    service.close_probe()
    processes, [record] = service.processes(), (service.folder / "cache/services-v1").iterdir()
    folder = Path(json.loads(record.read_text())["token_path"]).parent
    next(each for each in processes if each.name() == "raylet").kill()
    assert service.process.wait(30) == 1 and "raylet died" in service.output
    eventually(lambda: not any(is_running(each.pid) for each in processes))
    assert not record.exists() and not folder.exists()
