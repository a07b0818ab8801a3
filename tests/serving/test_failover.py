import os
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import openai
import pytest

from tests.support.engines import model_file
from tests.support.faults.sitecustomize import HANGING_SEED, POISON_SEED, RAISING_SEED, SLOW_SEED
from tests.support.service import Service, eventually, is_running, with_faults
from tests.support.streams import stream, stream_through_failover

pytestmark = pytest.mark.slow

QUICK = {"health_check_timeout_s": 3}
WORDS = {"type": "array", "items": {"enum": ["wren", "lark", "owl"]}, "minItems": 40, "maxItems": 40}
LIST_TOOL = {"name": "list", "parameters": {"properties": {"birds": WORDS}, "required": ["birds"]}}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    two = {"autoscaling_config": {"min_replicas": 2}}
    models = [
        model_file(tiny, "pair", runtime_env=with_faults(), scaling={"num_workers": 2}, deployment=QUICK),
        model_file(tiny, "twins", runtime_env=with_faults(), deployment=QUICK | two),
    ]
    with Service(tmp_path_factory.mktemp("failover")) as service:
        yield service.start(*models, flags=["--keep-alive-s", "0.25"])


@pytest.fixture
def client(service):
    return service.client()


def impatient(client):
    """Return a client whose timeout is shorter than a failover's pause, so that keep-alives must flow."""
    return client.with_options(timeout=3)


def busy_replica(service, model):
    return eventually(
        lambda: next((r for r in service.model(model)["replicas"] if r["load"]["running"]), None)
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_stream_outlives_its_worker(service, client, rank, number, record_property):
    [replica] = service.replicas("pair")
    pids = [worker["pid"] for worker in replica["workers"]]
    undisturbed = stream(client, "pair", max_tokens=80)
    probe = service.api().http
    with ThreadPoolExecutor() as pool:
        unready = pool.submit(eventually, lambda: probe.get("/health/pair").status_code == 503, 60, 0.01)
        disturbed = stream_through_failover(
            impatient(client), "pair", lambda: os.kill(pids[rank], number), max_tokens=80
        )
    record_property("pause_s", disturbed.pause_s)
    assert disturbed.same_answer(undisturbed)
    assert unready.result()
    eventually(lambda: not any(map(is_running, pids)))
    assert service.replicas("pair")[0]["restarts"] == replica["restarts"] + 1
    eventually(lambda: service.status()["placement_groups"] == 3)


def test_a_stream_outlives_its_only_replica(service, client, record_property):
    [replica] = service.replicas("pair")
    undisturbed = stream(client, "pair", max_tokens=80)
    disturbed = stream_through_failover(
        impatient(client), "pair", lambda: os.kill(replica["pid"], signal.SIGKILL), max_tokens=80
    )
    record_property("pause_s", disturbed.pause_s)
    assert disturbed.same_answer(undisturbed)
    eventually(lambda: not any(is_running(worker["pid"]) for worker in replica["workers"]))
    eventually(lambda: service.status()["placement_groups"] == 3)


def test_a_stream_moves_from_a_frozen_replica_to_another(service, client):
    service.replicas("twins", 2)
    frozen = []

    def freeze():
        frozen.append(busy_replica(service, "twins")["pid"])
        os.kill(frozen[0], signal.SIGSTOP)

    assert stream(client, "twins", max_tokens=400, disturb=freeze).same_answer(
        stream(client, "twins", max_tokens=400)
    )
    eventually(lambda: not is_running(frozen[0]))
    service.replicas("twins", 2)


def test_schemas_tools_penalties_and_choices_survive_too(service, client):
    bodies = [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": WORDS}}},
        {
            "tools": [{"type": "function", "function": LIST_TOOL}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
        {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.2},
        {"n": 3, "logprobs": True},
    ]
    [replica] = service.replicas("pair")

    def ask_all(disturb):
        with ThreadPoolExecutor() as pool:
            return list(
                pool.map(
                    lambda body: stream(client, "pair", disturb=disturb, **{"max_tokens": 150} | body), bodies
                )
            )

    everyone_midway = Barrier(
        len(bodies), lambda: os.kill(replica["workers"][0]["pid"], signal.SIGKILL), timeout=30
    )
    for undisturbed, disturbed in zip(ask_all(None), ask_all(everyone_midway.wait), strict=True):
        assert disturbed.same_answer(undisturbed)
    assert service.replicas("pair")[0]["restarts"] == replica["restarts"] + 1


def test_requests_go_by_load_and_by_shared_prefix(service):
    service.replicas("twins", 2)
    api = service.api("twins")
    for first in range(20, 26):
        answers = [api.complete([first] * 80 + [last], max_tokens=1) for last in range(20, 24)]
        assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [
            0,
            80,
            80,
            80,
        ]
    streams = [api.lines("/v1/completions", prompt="owl", max_tokens=2000, ignore_eos=True) for _ in range(6)]
    for lines in streams:
        next(lines)
    eventually(lambda: [replica["load"]["running"] for replica in service.replicas("twins", 2)] == [3, 3], 10)
    for lines in streams:
        lines.close()


def test_a_slow_step_is_healthy(service, client):
    before = service.replicas("twins", 2)
    assert stream(impatient(client), "twins", seed=SLOW_SEED, max_tokens=3).usage[1] == 3
    assert [each["workers"] for each in service.replicas("twins", 2)] == [each["workers"] for each in before]


def test_a_hung_engine_is_replaced_though_its_process_answers(service):
    before = sum(replica["restarts"] for replica in service.replicas("twins", 2))
    lines = service.api("twins").lines("/v1/completions", prompt="owl", seed=HANGING_SEED)
    next(lines)
    lines.close()
    eventually(lambda: sum(replica["restarts"] for replica in service.model("twins")["replicas"]) > before)


@pytest.mark.parametrize(
    ("seed", "spares_a_replica"), [(POISON_SEED, False), (RAISING_SEED, True)], ids=["dies", "raises"]
)
def test_a_request_that_kills_workers_fails_alone(service, client, seed, spares_a_replica):
    before = {replica["id"]: replica["restarts"] for replica in service.replicas("twins", 2)}

    def poison():
        with pytest.raises(openai.APIError, match="not tried again"):
            stream(client, "twins", seed=seed)

    with ThreadPoolExecutor() as pool:
        poisoned = []
        neighbour = stream(client, "twins", disturb=lambda: poisoned.append(pool.submit(poison)))
    poisoned[0].result()
    after = service.replicas("twins", 2)
    assert neighbour.same_answer(stream(client, "twins"))
    assert sum(replica["restarts"] - before[replica["id"]] for replica in after) <= 3
    if spares_a_replica:
        assert any(replica["restarts"] == before[replica["id"]] for replica in after)
    assert "words from a prompt" not in service.logs()


def test_requests_and_management_outlive_the_coordinator(service, client):
    [pid] = [int(pid) for pid, kind in service.status()["actors"].items() if kind == "Coordinator"]
    assert stream(client, "pair", disturb=lambda: os.kill(pid, signal.SIGKILL)).same_answer(
        stream(client, "pair")
    )
    service.replicas("twins", 2)
    assert "removed" in service.command("remove", "twins")
    eventually(lambda: service.status()["placement_groups"] == 1)
    assert service.process.poll() is None
