"""Two routers and two replicas, watched by a real Prometheus and an OTLP receiver. The tests run in order."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client.parser import text_string_to_metric_families

from aviary.service.metrics import METRICS
from tests.support.engines import model_file
from tests.support.paths import ROOT
from tests.support.service import Service, eventually, free_port, stopped, with_faults
from tests.support.streams import stream, stream_through_failover
from tests.support.wire import user

pytestmark = pytest.mark.slow

MONITORING = ROOT / "deploy/monitoring"
KEY, COLLECTOR_SECRET = "key-of-prometheus", "secret-of-the-collector"
READ_KEY = "credential-that-reads"
SHARED = "A wren and a lark sang at dawn. " * 12


@pytest.fixture(scope="module")
def spans():
    """What an OTLP receiver has been sent. Its URL is the list's `url`."""

    class Spans(list):
        url = None

    received = Spans()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/v1/traces" and self.headers["x-secret"] == COLLECTOR_SECRET:
                received.extend(
                    s for r in body.resource_spans for scope in r.scope_spans for s in scope.spans
                )
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        received.url = f"http://127.0.0.1:{server.server_port}"
        yield received
        server.shutdown()


def version(tiny, replicas=2, **engine):
    return model_file(
        tiny,
        runtime_env=with_faults(0.005),
        scheduler={"policy": {"max_total_tokens": 512, "max_batch_total_tokens": 512}},
        deployment={"autoscaling_config": {"min_replicas": replicas}},
        **engine,
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, spans):
    folder = tmp_path_factory.mktemp("monitoring")
    keys = [{"key": KEY, "name": "watcher"}, {"key": "narrow", "models": ["another"]}]
    keys.append({"key": "hasty", "requests_per_minute": 1})
    (folder / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": spans.url,
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-secret={COLLECTOR_SECRET}",
        "AVIARY_ADMIN_READ_KEY": READ_KEY,
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    flags = ["--routers", "2", "--api-keys", str(folder / "keys.yaml"), "--log-format", "json"]
    with Service(folder, env) as service:
        yield service.start(version(tiny), flags=flags)


@pytest.fixture(scope="module")
def prometheus(service):
    """Runs the shipped configuration, with this service's address and key. Yields a way to ask its API."""
    if not shutil.which("prometheus"):
        pytest.skip("Prometheus is not installed")
    folder, address = shutil.copytree(MONITORING, service.folder / "prometheus"), f"127.0.0.1:{free_port()}"
    (folder / "key").write_text(READ_KEY)
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [job] = config["scrape_configs"]
    job["authorization"]["credentials_file"] = "key"
    job["static_configs"] = [{"targets": [f"127.0.0.1:{service.port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def ask(route, **params):
        try:
            response = httpx.get(f"http://{address}/api/v1/{route}", params=params, timeout=30)
        except httpx.ConnectError:
            return None
        assert response.status_code in (200, 503), response.text
        return response.json()["data"] if response.is_success else None

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            eventually(lambda: (data := ask("query", query="up == 1")) and data["result"])
            yield ask
        finally:
            process.kill()


def scrape(service, key=KEY):
    response = service.api(key=key).http.get("/metrics")
    assert response.status_code == 200
    families = text_string_to_metric_families(response.text)
    return {
        (
            sample.name.removeprefix("aviary_"),
            *(v for k, v in sample.labels.items() if k != "model_id"),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def values(prometheus, query):
    for _ in range(100):  # A scrape that takes over its second leaves every series stale until the next.
        if found := prometheus("query", query=query)["result"]:
            break
        time.sleep(0.2)
    return [float(each["value"][1]) for each in found]


def lines(service):
    return [json.loads(line) for line in service.output.splitlines(True) if line[0] + line[-2:] == "{}\n"]


def test_metrics_need_a_key_and_show_it_only_its_models(service):
    assert httpx.get(f"{service.url}/metrics").status_code == 401
    assert scrape(service, "narrow") == {}
    assert scrape(service)["kv_tokens_capacity",] == 2 * 512


def test_the_counters_equal_the_usage_of_the_requests(service):
    def ask(client, number):
        asked = {"model": "tiny", "seed": number}
        if number % 2:
            return client.completions.create(prompt=["owl", SHARED], n=2, max_tokens=9, **asked).usage
        asked |= {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 20}
        return list(client.chat.completions.create(messages=user(SHARED), **asked))[-1].usage

    with ThreadPoolExecutor(4) as pool:
        usages = list(pool.map(partial(ask, service.client(KEY)), range(22)))
    routers = [int(pid) for pid, kind in service.status()["actors"].items() if "router" in kind]
    for number, pid in enumerate(routers, 22):
        client = service.client(KEY)
        with stopped(pid):  # Otherwise one router may happen to take every connection.
            usages.append(ask(client, number))
    service.api("tiny", KEY).complete("owl " * 600, 400)
    for counts in (scrape(service), scrape(service)):  # At once, whichever router answers.
        assert counts["requests_started_total",] == 25
        assert counts["requests_finished_total",] == 24
        assert counts["requests_errored_total", "context_length_exceeded"] == 1
        assert counts["tokens_input_total",] == sum(usage.prompt_tokens for usage in usages)
        assert counts["tokens_generated_total",] == sum(usage.completion_tokens for usage in usages)
        cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
        assert counts["tokens_cached_total",] == cached > 0
        hits = sum(usage.prompt_tokens_details.cached_tokens > 0 for usage in usages)
        assert counts["requests_cached_total",] == hits
        assert counts["refusals_total", "context_length_exceeded"] == 1
        assert counts["queue_time_seconds_count",] == counts["time_to_first_token_seconds_count",] == 24
        assert 0 < counts["queue_time_seconds_sum",] < counts["time_to_first_token_seconds_sum",]
    logs = Path(service.report("status")["logs"])
    assert len(list(logs.glob("aviary-requests-*.log"))) == 2  # Both routers had a share.


def test_prometheus_has_the_same_counts(service, prometheus):
    for name in ("requests_started", "requests_finished", "tokens_input", "tokens_generated"):
        assert values(prometheus, f"aviary_{name}_total") == [scrape(service)[f"{name}_total",]]
    assert values(prometheus, "sum(aviary_requests_errored_total)") == [1]


def test_a_request_has_one_line_and_continues_its_callers_trace(service, spans):
    trace, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    answer = service.client(KEY).chat.completions.with_raw_response.create(
        model="tiny",
        messages=user("words from a prompt"),
        max_tokens=7,
        seed=1,
        extra_body={"ignore_eos": True},
        extra_headers={"traceparent": f"00-{trace}-{parent}-01"},
    )
    request_id, usage = answer.headers["x-request-id"], answer.parse().usage
    [line] = eventually(lambda: [line for line in lines(service) if line["request_id"] == request_id])
    expected = {"status": 200, "model": "tiny", "key": "watcher", "trace_id": trace, "outcome": "ok"}
    assert line.items() >= (expected | {"completion_tokens": usage.completion_tokens}).items()

    def own():
        return {span.name: span for span in spans if span.trace_id.hex() == trace}

    eventually(lambda: len(own()) == 5)
    request, run = own()["POST /v1/chat/completions"], own()["chat tiny"]
    assert (request.parent_span_id.hex(), run.parent_span_id) == (parent, request.span_id)
    assert {own()[stage].parent_span_id for stage in ("queue", "prefill", "decode")} == {run.span_id}
    attributes = {each.key: each.value.int_value for each in run.attributes}
    assert attributes["gen_ai.usage.input_tokens"] == usage.prompt_tokens
    assert attributes.keys() - {"aviary.cached_tokens"} <= {
        name for name in vars(gen_ai_attributes).values() if isinstance(name, str)
    }
    assert {"gen_ai.operation.name", "gen_ai.provider.name"} <= attributes.keys()
    for secret in (KEY, COLLECTOR_SECRET, "words from a prompt"):
        assert secret not in service.logs() + str(spans)


def test_preemptions_failovers_and_rollovers_are_counted(service, tiny):
    client, before = service.client(KEY), scrape(service)
    stream(client, n=4, max_tokens=200)  # Together they outgrow the cache.
    preemptions = eventually(lambda: scrape(service)["preemptions_total",])

    def busy():
        return [replica for replica in service.model("tiny")["replicas"] if replica["load"]["running"]]

    def kill_worker():
        eventually(lambda: scrape(service)["kv_tokens_in_use",])
        [replica] = eventually(busy)
        os.kill(replica["workers"][0]["pid"], signal.SIGKILL)

    eventually(lambda: not busy())  # Loads are a second or so old.
    assert stream_through_failover(client, "tiny", kill_worker, n=8, max_tokens=400).usage[1] == 3200
    assert "rolled over" in service.apply(version(tiny, 1, model_description="New"))
    counts = scrape(service)
    assert counts["failovers_total",] == counts["worker_restarts_total",] == 1
    assert counts["rollovers_total", "done"] == counts["replicas_ready",] == 1
    assert counts["preemptions_total",] > preemptions
    assert counts["tokens_generated_total",] == before["tokens_generated_total",] + 800 + 3200


def test_refusals_fallbacks_and_spend_are_counted(service, tiny):
    narrow = {"max_ongoing_requests": 1, "max_queued_requests": 0}
    spilling = model_file(tiny, "spilling", deployment=narrow, runtime_env=with_faults())
    service.apply(spilling | {"fallbacks": ["tiny"], "price": {"input": 10**6, "output": 10**6}})
    api, before = service.api("spilling", KEY), scrape(service)
    api.complete([11, 12], max_tokens=3, ignore_eos=True)
    by_team = service.api(key=READ_KEY).http.get("/metrics").text
    assert 'aviary_team_cost_total{model_id="spilling",team=""} 5.0' in by_team

    def fall_back():
        assert api.complete("owl", max_tokens=1)["model"] == "tiny"

    stream(service.client(KEY), "spilling", disturb=fall_back)
    service.api("tiny", "wrong").complete("owl", 401)
    service.api("absent", KEY).complete("owl", 404)
    assert [service.api("tiny", "hasty").send("/tokenize", prompt="owl").status_code for _ in "12"] == [
        200,
        429,
    ]
    counts = scrape(service)
    refusals = {key[1]: count - before[key] for key, count in counts.items() if key[0] == "refusals_total"}
    assert +Counter(refusals) == {"invalid_api_key": 1, "model_not_found": 1, "rate_limit_exceeded": 1}
    assert counts["fallbacks_total", "tiny"] == 1


def test_every_dashboard_and_alert_query_names_series_that_exist(prometheus):
    dashboard = json.loads((MONITORING / "grafana/dashboards/aviary.json").read_text())
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    [group] = prometheus("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    alerts = [rule["query"] for rule in group["rules"]]
    for query in panels + alerts:
        query = query.replace("$model", "tiny|spilling").replace("$__rate_interval", "5m")
        selectors = re.findall(r"\b(?:aviary_\w+|up)\b(?:\{[^}]*\})?", query)
        assert selectors
        for selector in selectors:
            assert values(prometheus, selector), selector
        assert values(prometheus, re.sub(r" (>|==) [\d.]+$", "", query)), query  # Its labels match up, too.
    assert values(prometheus, re.search(r"aviary_\w+", dashboard["templating"]["list"][1]["query"])[0])


def test_promtool_accepts_the_metrics_and_the_manual_lists_them(service):
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert [metric.name for metric in METRICS if metric.name not in manual] == []
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    text = service.api(key=KEY).http.get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
