"""Counting and logging, over real engines without Ray."""

import json

import httpx
import pytest

from aviary.api.app import create_app
from aviary.api.observability.exposition import render
from aviary.api.observability.journal import JournalMiddleware, RequestJournal
from aviary.api.observability.observed import ObservedBackend
from aviary.api.records import RequestRecord
from aviary.service import metrics
from tests.support import local
from tests.support.engines import model_file
from tests.support.service import eventually


@pytest.fixture(scope="module")
def backend(tiny):
    return local.ThreadBackend(model_file(tiny))


class Watched:
    def __init__(self):
        self.counters, self.lines = metrics.Counters(), []

    def count(self, metric, label=""):
        return self.counters.values[metric.name, "tiny", label]

    def only_line(self):
        [line] = eventually(lambda: self.lines)
        return line


@pytest.fixture
def watched(backend, monkeypatch, tmp_path):
    watched = Watched()
    journal = RequestJournal(watched.lines.append, "text", watched.counters)

    def create_logged_app(*arguments):
        app = create_app(*arguments)
        app.add_middleware(JournalMiddleware, journal=journal)
        return app

    monkeypatch.setattr(local, "create_app", create_logged_app)
    monkeypatch.setattr(backend, "counters", watched.counters)
    observed = ObservedBackend(backend, journal)
    with local.serving(observed, state=str(tmp_path)) as url, httpx.Client(base_url=url, timeout=60) as http:
        watched.http = http
        yield watched


def test_a_caller_who_leaves_is_cancelled_and_no_error(watched):
    body = {"model": "tiny", "prompt": "owl", "max_tokens": 2000, "n": 32, "ignore_eos": True, "stream": True}
    with watched.http.stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_lines())
    assert "status=200 outcome=cancelled model=tiny" in watched.only_line()
    assert [watched.count(each) for each in (metrics.STARTED, metrics.FINISHED, metrics.CANCELLED)] == [
        1,
        0,
        1,
    ]


def test_a_callers_text_cannot_forge_a_field_or_a_line(watched):
    forged = 'x status=200 "' + "y" * 500
    watched.http.get("/a%0Atime=1%20%1B?secret=1", headers={"x-request-id": forged})
    line = watched.only_line()
    assert line.isprintable()
    assert f"request_id={json.dumps(forged[:200])} method=GET" in line
    assert 'path="/a\\ntime=1 \\u001b" status=404' in line
    assert "secret" not in line


def test_probes_are_not_logged_and_a_refusal_has_its_code(watched):
    for path in ("/health", "/metrics", "/health/tiny"):
        assert watched.http.get(path).status_code == 200
    watched.http.post("/v1/completions", json={"model": "words from a prompt", "prompt": "owl"})
    assert "status=404 outcome=model_not_found duration_s" in watched.only_line()


def test_a_failed_probe_is_not_logged_as_the_callers_mistake():
    assert RequestRecord(method="GET", path="/health", headers={}, status=503).outcome == "model_unavailable"


def test_other_protocols_and_batch_rows_are_counted(watched):
    body = {"model": "tiny", "prompt": "owl", "max_tokens": 5, "ignore_eos": True}
    rows = [{"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body} for name in "abc"]
    post = watched.http.post
    upload = post(
        "/v1/files", data={"purpose": "batch"}, files={"file": "\n".join(map(json.dumps, rows)).encode()}
    )
    order = {"input_file_id": upload.json()["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
    batch = post("/v1/batches", json=order).json()["id"]
    eventually(lambda: watched.http.get(f"/v1/batches/{batch}").json()["status"] == "completed")
    assert (watched.count(metrics.FINISHED), watched.count(metrics.GENERATED)) == (3, 15)
    assert sum("method=batch outcome=ok model=tiny" in line for line in watched.lines) == 3
    assert watched.count(metrics.FIRST_TOKEN, metrics.SUM) == 0
    answer = post("/generate", json={"inputs": "owl", "parameters": {"max_new_tokens": 4, "details": True}})
    assert watched.count(metrics.GENERATED) == 15 + answer.json()["details"]["generated_tokens"]
    assert watched.count(metrics.FIRST_TOKEN, metrics.SUM) > 0


def test_buckets_add_up_and_a_models_id_stays_a_label():
    counters, model = metrics.Counters(), 'a"b\\c'
    counters.observe(metrics.BETWEEN_TOKENS, model, 0.04, count=4)
    counters.observe(metrics.BETWEEN_TOKENS, model, 99)
    lines = render(counters.values, [model]).decode().splitlines()
    name, label = "aviary_time_between_tokens_seconds", 'model_id="a\\"b\\\\c"'
    for bound, count in (("0.005", 0), ("0.01", 4), ("10.0", 4), ("+Inf", 5)):
        assert f'{name}_bucket{{le="{bound}",{label}}} {count}.0' in lines
    assert f"{name}_sum{{{label}}} 99.04" in lines
