"""Requests that are large, many or never read leave the others their turns."""

import asyncio
import json
import socket
import time
from contextlib import closing
from itertools import pairwise

import aiohttp
import pytest

from aviary.api.openai import logprobs
from aviary.api.wire import encoding, events
from aviary.engine.core.generation import Generation
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving, shared_loop
from tests.support.service import eventually
from tests.support.wire import Api, raw_post, user


@pytest.fixture(scope="module")
def backend(tiny):
    return ThreadBackend(model_file(tiny), model_file(tiny, "other"))


@pytest.fixture(scope="module")
def api(backend):
    with serving(backend) as url:
        yield Api(url, "tiny")


@pytest.fixture
def work_between_turns(monkeypatch):
    """The tokens that were spelt between each round of the event loop and the next."""
    spelt, marks, spell = [0], [], logprobs._spell

    def count(piece):
        spelt[0] += 1
        return spell(piece)

    async def mark():
        while True:
            marks.extend(spelt if marks[-1:] != spelt else ())
            await asyncio.sleep(0)

    monkeypatch.setattr(logprobs, "_spell", count)
    marking = shared_loop().start(mark())
    eventually(lambda: marks)
    yield lambda: [after - before for before, after in pairwise([*marks, *spelt])]
    marking.cancel()


LARGE = {
    "chat": (
        "/v1/chat/completions",
        {"messages": user("owl"), "n": 32, "logprobs": True, "top_logprobs": 20},
    ),
    "echo": ("/v1/completions", {"prompt": [20] * 400, "n": 8, "echo": True, "logprobs": 20}),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_answer_is_written_in_small_pieces(api, name, work_between_turns):
    path, body = LARGE[name]
    answer = api.send(path, **body, max_tokens=100 if name == "chat" else 1, ignore_eos=True, seed=1).json()
    assert len(answer["choices"]) == body["n"]
    assert sum(work_between_turns()) > 60_000 and max(work_between_turns()) < 12_000


def test_pieces_join_to_the_same_json_whatever_the_text():
    body = {"a": ['"', "\u2028"], "b": encoding.LazyArray(str, range(50_000)), "c": encoding.LazyArray(str)}
    *full, _ = pieces = list(encoding.encode_pieces(body))
    assert json.loads(b"".join(pieces)) == body | {"b": list(map(str, range(50_000))), "c": []}
    assert {len(piece) // encoding.PIECE_BYTES for piece in full} == {1}


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices(api, monkeypatch, stream):
    scored, accept = [], Generation.accept_prompt_scores
    monkeypatch.setattr(
        Generation, "accept_prompt_scores", lambda *call: scored.extend(call[1]) or accept(*call)
    )
    body = {"prompt": [list(range(20, 320)), [7, 8, 9]], "echo": True, "logprobs": 2, "n": 4, "max_tokens": 2}
    answers = api.events("/v1/completions", **body) if stream else [api.post("/v1/completions", **body)]
    firsts = {}
    for choice in (choice for answer in answers for choice in answer["choices"]):
        firsts.setdefault(choice["index"], choice["logprobs"]["token_logprobs"])
    assert len(scored) == 299 + 2
    for leader, length in ((0, 300), (4, 3)):
        assert len(firsts[leader]) > length
        assert all(firsts[leader + choice][:length] == firsts[leader][:length] for choice in range(4))


def test_a_crowd_is_shed_before_it_is_parsed_and_others_are_served(api, backend, monkeypatch):
    client, started, start = backend.replicas["tiny"].client, [], backend.start
    capacity = client.bounds.max_ongoing_requests + client.bounds.max_queued_requests
    monkeypatch.setattr(
        backend, "start", lambda model, request: started.append(model) or start(model, request)
    )

    async def crowd():
        async def ask(model):
            body = {"model": model, "prompt": "owl", "max_tokens": 8, "stream": True}
            return await http.post("/v1/completions", json=body)

        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(str(api.http.base_url), connector=connector) as http:
            shared_loop().call(_call(client.pause))
            responses = await asyncio.gather(*(ask("tiny") for _ in range(capacity + 200)))
            assert (await http.get("/health")).status == (await ask("other")).status == 200
            shared_loop().call(_call(client.pause, False))
            return [(each.status, (await each.text()).endswith("[DONE]\n\n")) for each in responses]

    assert sorted(asyncio.run(crowd())) == [(200, True)] * capacity + [(429, False)] * 200
    assert started.count("tiny") == capacity


async def _call(function, *arguments):
    function(*arguments)


def test_a_stream_that_is_not_read_is_paused_and_then_goes_on_or_is_dropped(api, backend, monkeypatch):
    body = {"prompt": "owl", "max_tokens": 2000, "ignore_eos": True, "seed": 3, "logprobs": 20, "n": 4}
    replica = backend.replicas["tiny"]
    monkeypatch.setattr("aviary.workers.resuming._PAUSE_AFTER_S", 0)
    monkeypatch.setattr(events, "_CHECK_S", 0.1)

    def is_paused():
        before = [(sum(map(len, run._generated.values())), replica.report().requests) for run in replica.runs]
        time.sleep(0.3)
        return [(sum(map(len, run._generated.values())), 0) for run in replica.runs] == before != []

    def texts(chunks):
        choices = [choice for event in chunks for choice in event["choices"]]
        return [
            "".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(4)
        ]

    lines = api.lines("/v1/completions", **body)
    first = next(lines)
    eventually(is_paused)
    resumed = texts([json.loads(line[6:]) for line in [first, *lines] if line.startswith("data: {")])
    assert resumed == texts(api.events("/v1/completions", **body | {"logprobs": None}))

    eventually(lambda: not replica.runs)
    with closing(socket.create_connection(("127.0.0.1", api.http.base_url.port))) as connection:
        connection.sendall(raw_post(body | {"model": "tiny", "stream": True}))
        eventually(lambda: replica.runs)
        monkeypatch.setattr(events, "UNREAD_S", 1)
        eventually(lambda: not replica.runs)
        received = connection.makefile("rb").read()
    assert b"[DONE]" not in received and not received.endswith(b"0\r\n\r\n")
