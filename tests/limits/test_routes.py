"""Every route at its limits and just past them. No request takes much memory, or holds up the others."""

import json
import re
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from tests.limits.table import EXEMPT, LONG_TOKEN, TABLE, UPLOAD_BYTES
from tests.support.checkpoints import MINILM, RERANKER, TEMPLATE, WHISPER, download, make_tiny
from tests.support.engines import model_file
from tests.support.seeing import make_seeing
from tests.support.service import Service, eventually, with_faults
from tests.support.templates import NARROW
from tests.tasks.watching import is_idle, leaving, peak_growth

pytestmark = pytest.mark.slow

CAP_BYTES = 2 << 30  # Beyond what the service has at its start. An allocation past that fails.
# Every JSON route's limits, and a body just past each.
BODIES = {
    "16,000,000 bytes": b" " * 16_000_001,
    "nested deeper than 200": b'{"a":' + b"[" * 200 + b"1" + b"]" * 200 + b"}",
    "100,000 objects": b'{"a":[' + b"[]," * 99_998 + b"[]]}",
    "300,000 keys": b"{" + b'"a":1,' * 300_000 + b'"a":1}',
    "1,500,000 commas": b'{"a":[' + b"1," * 1_499_999 + b"1]}",
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    lists_names = "{% for tool in tools %}{{ tool.function.name }} {% endfor %}"
    text = make_tiny(
        tmp_path_factory.mktemp("text"),
        template=TEMPLATE.replace("{{ tools | tojson }}", lists_names),
        added=[LONG_TOKEN, "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
        max_position_embeddings=131072,
        num_key_value_heads=1,
        **NARROW,
    )
    make_seeing(seeing := tmp_path_factory.mktemp("seeing"), "qwen3_vl")
    models = [
        model_file(text, "wren"),
        model_file(text, "short", policy={"max_total_tokens": 4096}),
        model_file(text, "slow", runtime_env=with_faults()),
        model_file(seeing, "eye"),
        model_file(download(MINILM), "embedder"),
        model_file(download(RERANKER), "ranker"),
        model_file(download(WHISPER), "ear"),
    ]
    with Service(tmp_path_factory.mktemp("service"), {"AVIARY_ADMIN_KEY": "a" * 32}) as service:
        service.start(*models, flags=["--embedded", "--max-upload-bytes", str(UPLOAD_BYTES)])
        process = psutil.Process(service.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + CAP_BYTES,) * 2)
        yield service


@contextmanager
def probing_health(service):
    """Afterwards, `seconds` is the longest that /health waited while the service computed."""
    wait, has_ended = SimpleNamespace(seconds=0), threading.Event()
    api = service.api()

    def probe():
        while not has_ended.wait(0.02):
            wait.seconds = max(wait.seconds, api.timed_get("/health", service.process.pid)[1])

    (thread := threading.Thread(target=probe)).start()
    try:
        yield wait
    finally:
        has_ended.set()
        thread.join()


def arguments_for(given, model):
    if "httpx" in given:
        return given["httpx"]
    return {"content": json.dumps({"model": model} | given, separators=",:", ensure_ascii=False).encode()}


def test_every_route_has_a_row_or_a_reason(service):
    paths = service.api().get("/openapi.json")["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    exempt = {route for route in routes if any(re.fullmatch(each, route) for each in EXEMPT.values())}
    assert routes - exempt == TABLE.keys()


@pytest.mark.parametrize(
    ("route", "case"),
    [(route, case) for route, row in TABLE.items() for case in row.cases],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_request_at_or_past_a_limit_stays_small(service, route, case, record_property):
    row, (method, path) = TABLE[route], route.split()
    api = service.api(row.model)
    path = row.path(api) if row.path else path.format(model=row.model)
    arguments = arguments_for(case.send(api), row.model)
    with peak_growth(service) as growth, probing_health(service) as wait:
        answer = api.http.request(method, path, **arguments)
        if path == "/v1/batches":
            eventually(lambda: api.get(f"{path}/{answer.json()['id']}")["status"] in ("completed", "failed"))
    record_property("cost", f"{growth.megabytes:.0f} MB, {wait.seconds:.2f} s")
    assert answer.status_code == case.status and case.words in answer.text, answer.text[:500]
    assert growth.megabytes < case.most_megabytes and wait.seconds < 1


@pytest.mark.parametrize("route", [route for route, row in TABLE.items() if row.is_json])
def test_a_body_past_a_limit_is_refused_before_it_is_parsed(service, route):
    http, path = service.api().http, route.split()[1].format(model="wren")
    with peak_growth(service) as growth:
        for words, body in BODIES.items():
            answer = http.post(path, content=body)
            assert answer.is_client_error and words in answer.text, answer.text
    assert growth.megabytes < 50


@pytest.mark.parametrize("route", [route for route, row in TABLE.items() if row.endless])
def test_a_client_that_leaves_stops_its_work(service, route):
    row = TABLE[route]
    model = "slow" if row.model == "wren" else row.model
    with leaving(service, route.split()[1].format(model=model), **arguments_for(row.endless(), model)):
        eventually(lambda: not is_idle(service, model))
    eventually(lambda: is_idle(service, model), 10)
