"""The model "slow" has two running slots and a queue of four, and takes 20 ms a step."""

import json
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.service import eventually
from tests.support.wire import raw_post

ENDLESS = {"model": "slow", "prompt": "owl", "max_tokens": 2000, "ignore_eos": True}


def is_idle(service, model):
    load = service.model(model)["load"]
    return load["running"] == load["queued"] == load["kv_tokens_in_use"] == 0


def test_comments_keep_a_queued_stream_open(service):
    api = service.api("slow")
    api.http.timeout = 3
    blockers = [api.lines("/v1/completions", **ENDLESS) for _ in range(2)]
    for blocker in blockers:
        next(blocker)
    queued = api.lines("/v1/completions", prompt="owl")
    assert all(next(queued).startswith(":") for _ in range(6))
    for blocker in blockers:
        blocker.close()
    assert list(queued)[-1] == "data: [DONE]"


def test_a_request_id_is_only_a_label(api):
    def ask(number):
        body = {"prompt": f"owl {number}", "seed": 1, "ignore_eos": True, "max_tokens": 300}
        lines = api.lines("/v1/completions", headers={"x-request-id": "nest-1"}, **body)
        if number == 0:
            next(lines)
            return lines.close()
        text = "".join(
            json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith("data: {")
        )
        return text == api.post("/v1/completions", **body)["choices"][0]["text"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [None] + [True] * 7


def test_dropped_connections_free_everything(service, api):
    def drop(number):
        chance = random.Random(number)
        prompt = [chance.randrange(10, 300) for _ in range(chance.choice([3, 900]))]
        body = ENDLESS | {"prompt": prompt, "stream": number % 2 == 0}
        with socket.create_connection(("127.0.0.1", service.port)) as connection:
            connection.sendall(raw_post(body))
            time.sleep(chance.choice([0, 0.002, 0.01, 0.05, 0.2]))

    def counts():
        found = re.findall(r'aviary_requests_(\w+)_total\{.*"slow".*\} (\S+)', api.http.get("/metrics").text)
        return {name: sum(float(n) for each, n in found if each == name) for name, _ in found}

    def settled_counts():
        seen = counts()
        time.sleep(1)
        ended = seen["finished"] + seen["cancelled"] + seen["errored"]
        return seen["started"] == ended and counts() == seen and seen

    before = counts()
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(drop, range(200)))
    time.sleep(2)  # The gauges are a second or so old. One leaked request would run for 20 s more.
    eventually(lambda: is_idle(service, "slow"), 5)
    after = eventually(settled_counts)  # Late arrivals hold places that the gauges do not count.
    assert after["cancelled"] > before["cancelled"]
    assert after["finished"] == before["finished"]
    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(lambda _: api.complete("owl", model="slow"), range(6)))) == 6


def test_overload_is_refused_and_harms_nothing(service, api):
    [before] = service.replicas("slow")
    flowing, blocker = (api.lines("/v1/completions", **ENDLESS) for _ in range(2))
    next(flowing)
    next(blocker)  # Until it is closed, nothing leaves the queue.
    with ThreadPoolExecutor(21) as pool:
        huge = pool.submit(api.send, "/v1/completions", model="slow", prompt="owl " * 750_000)
        sent = [pool.submit(api.send, "/v1/completions", **ENDLESS | {"max_tokens": 50}) for _ in range(20)]
        eventually(lambda: sum(each.done() for each in sent) >= 16)
        health, seconds = api.timed_get("/health/slow", service.process.pid)
        assert health.status_code == 200 and seconds < 1
        assert not any(each.done() and each.result().is_success for each in sent)  # The queue is still full.
        blocker.close()
    refused = [each.result() for each in sent if each.result().status_code != 200]
    assert len(refused) in (16, 17)  # The huge prompt may have held a place.
    assert all(answer.status_code == 429 and answer.headers["retry-after"] for answer in refused)
    assert huge.result().status_code in (400, 429)
    assert sum(next(flowing).startswith("data: {") for _ in range(100)) > 80
    flowing.close()
    [after] = service.replicas("slow")
    assert (after["workers"], after["restarts"]) == (before["workers"], 0)
