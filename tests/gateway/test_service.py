"""A remote model is a model like any other, on every deployer."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web

from aviary.config.loader import load_models
from aviary.errors import SetupError
from aviary.service.meter import GRACE_TOKENS
from tests.gateway.conftest import UPSTREAM_KEY, Gateway
from tests.service.conftest import KEY, WITH_KEY, new_key, ok, refusal
from tests.support import batches
from tests.support.engines import model_file
from tests.support.fake_deployer import ADMIN_KEY, FakeService, over_http
from tests.support.service import Service, eventually
from tests.support.upstream import STALL, WORDS, refusing, remote_file, saying
from tests.support.wire import user

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module", params=["embedded", pytest.param("ray", marks=pytest.mark.slow)])
def real(request, tmp_path_factory, upstream):
    env = {"AVIARY_API_KEY": KEY, "AVIARY_ADMIN_KEY": ADMIN_KEY, "UPSTREAM_KEY": UPSTREAM_KEY}
    flags = ["--embedded"] if request.param == "embedded" else ["--routers", "2"]
    flags += ["--admin-allow", f"UPSTREAM_KEY={upstream.url}/v1"]
    with Service(tmp_path_factory.mktemp(request.param), env) as service:
        service.start(remote_file(upstream.url, "first", api_key_env="UPSTREAM_KEY"), flags=flags)
        yield Gateway(service, upstream)


def afresh(api):
    """Return a client that opens a connection for each request, and so reaches every router."""
    api.http.headers["connection"] = "close"
    return api


def test_a_gateway_loads_no_model_library(real):
    assert real.service.api("first", KEY).message("Hi")["content"] == "".join(WORDS)
    for process in real.service.processes():
        libraries = Path(f"/proc/{process.pid}/maps").read_text()
        assert "libtorch" not in libraries and "transformers" not in libraries, process.cmdline()


def test_it_is_listed_priced_counted_and_audited(real):
    price = {"input": 2, "cached_input": 0.5, "output": 10}
    api = afresh(real.add(top={"price": price}, engine={"scheduler": {"policy": {"max_total_tokens": 999}}}))
    for _ in range(3):
        api.chat("Hi"), api.chunks("Hi")
    card = api.get(f"/v1/models/{api.model}")
    assert card["context_length"] == 999 and real.upstream.url not in json.dumps(card)
    eventually(lambda: real.usage(api) == (6, 126, 42), 5)
    [row] = ok(real.admin.get("/usage", params={"model": api.model}))["data"]
    assert (row["cached_tokens"], row["cost"]) == (48, 6 * (13 * 2 + 8 * 0.5 + 7 * 10) / 1e6)
    metrics = real.service.api(key=ADMIN_KEY).http.get("/metrics").text
    counts = {"requests_finished": 6, "tokens_input": 126, "tokens_cached": 48, "tokens_generated": 42}
    for name, count in counts.items():
        assert f'aviary_{name}_total{{model_id="{api.model}"}} {count}' in metrics
    assert f'aviary_time_to_first_token_seconds_count{{model_id="{api.model}"}} 6' in metrics
    assert real.upstream.url in json.dumps(ok(real.admin.get("/audit"))["data"][0])
    assert real.upstream.url in over_http(real.service, "status").output


def test_a_rollover_lets_streams_finish_and_can_be_rolled_back(real):
    api = real.add(saying(["a"] * 20, pause_s=0.05))
    lines = api.lines(CHAT, messages=user("Hi"))
    next(lines)
    newer = remote_file(real.upstream.url, api.model, model=f"{api.model}-new", api_key_env="UPSTREAM_KEY")
    assert real.put(newer)["outcome"] == "rolled over" and not real.upstream.unfinished
    assert list(lines)[-1] == "data: [DONE]" and api.message("Hi")["content"] == "".join(WORDS)
    ok(real.admin.post("/rollback", json={"name": api.model}))
    real.upstream.scripts[api.model] = saying(["old"])
    assert api.message("Hi")["content"] == "old"


def test_a_stream_that_outlasts_its_models_removal_ends_with_an_error(real):
    api = real.add(saying(then=[STALL]), top={"deployment_config": {"graceful_shutdown_timeout_s": 0.2}})
    lines = api.lines(CHAT, messages=user("Hi"))
    next(lines)
    ok(real.admin.delete(f"/models/{api.model}"))
    assert "has been removed" in list(lines)[-1] and api.chat("Hi", 404)


def test_every_router_follows_a_pause_and_the_models_own_limit(real):
    paused = afresh(real.add(refusing(429, retry_after="60")))
    paused.chat("Hi", 429)
    eventually(lambda: all(paused.http.get(f"/health/{paused.model}").is_server_error for _ in range(8)), 5)
    # One router may have had all those probes. An apply waits until each has what the coordinator knows.
    eventually(lambda: ok(real.admin.get("/status"))["models"][paused.model]["state"] == "resting")
    limited = afresh(real.add(requests_per_minute=3))
    assert {paused.send(CHAT, messages=user("Hi")).status_code for _ in range(8)} == {429}
    assert [limited.send(CHAT, messages=user("Hi")).status_code for _ in range(5)] == [200] * 3 + [429] * 2
    assert (len(real.seen(paused)), len(real.seen(limited))) == (1, 3)


async def hidden_reasoning(request, body):
    """Uses all that it may, and shows none of it until the end."""
    return await saying(["."], {"prompt_tokens": 6, "completion_tokens": body["max_tokens"]}, pause_s=0.05)(
        request, body
    )


@pytest.mark.parametrize("asked", [{}, {"max_tokens": 150, "stream": True}])
def test_a_budget_holds_though_the_upstream_shows_its_tokens_late(real, asked):
    model = real.add(hidden_reasoning).model
    api = afresh(real.service.api(model, new_key(real.service, model, tokens_per_month=1000)))
    with ThreadPoolExecutor(20) as threads:
        answers = list(threads.map(lambda _: api.send(CHAT, messages=user("Hello, owl"), **asked), range(20)))
    assert {answer.status_code for answer in answers} == {200, 429}
    assert any("budget" in answer.headers.get("x-aviary-warning", "") for answer in answers)
    assert 1000 <= sum(real.usage(api)[1:]) <= 1000 + GRACE_TOKENS


def test_a_batch_runs_on_it(real):
    api, client = real.add(), real.service.client(KEY)
    rows = [batches.request(at, CHAT, model=api.model, messages=user("Hi")) for at in range(40)]
    batch = batches.wait_for(client, batches.submit(client, batches.jsonl(rows), CHAT))
    assert set(map(batches.text_of, batches.download(client, batch.output_file_id))) == {"".join(WORDS)}
    assert batch.usage.total_tokens == 40 * 28


def test_a_new_key_comes_with_an_apply_and_no_key_is_kept_shown_or_logged(real):
    service, newer = real.service, "sk-newer-8c1e5a7d90"
    file = remote_file(real.upstream.url, "first", api_key_env="UPSTREAM_KEY")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(service.env, "UPSTREAM_KEY", newer)
        assert "first: rolled over" in service.apply(file)
    real.upstream.scripts["first"] = refusing(500, newer)
    api = afresh(service.api("first", KEY))
    shown = [api.send(CHAT, messages=user("Hi")).text for _ in range(6)]
    del real.upstream.scripts["first"]
    assert {each.headers["authorization"] for each in real.seen(api)[-6:]} == {f"Bearer {newer}"}
    shown += [real.admin.get(path).text for path in ("/status", "/models", "/audit", "/logs?model=first")]
    files = [path for path in service.folder.rglob("*") if path.is_file()]
    if logs := service.report("status").get("logs"):
        files += [path for path in Path(logs).rglob("*") if path.is_file()]
    assert any(path.name.startswith("models.") for path in files)
    everything = "".join(shown).encode()
    for path in files:
        with suppress(FileNotFoundError):  # A file that was being saved has since got its real name.
            everything += path.read_bytes()
    assert newer.encode() not in everything and UPSTREAM_KEY.encode() not in everything


def test_prune_removes_it(real):
    kept = remote_file(real.upstream.url, "first", api_key_env="UPSTREAM_KEY")
    real.add()
    ok(real.admin.post("/apply", json={"models": [kept], "prune": True}))
    assert [each["id"] for each in real.service.api(key=KEY).get("/v1/models")["data"]] == ["first"]


def test_local_and_remote_models_stand_in_for_each_other(gateway):
    gateway.put(model_file("acme/owl", "owl"))
    failing, spare = gateway.add(refusing(503), top={"fallbacks": ["owl"]}), gateway.add()
    assert failing.chat("Hi")["model"] == "owl"
    full = {"max_ongoing_requests": 1, "max_queued_requests": 0}
    gateway.put(model_file("acme/wren", "wren", deployment=full) | {"fallbacks": [spare.model]})
    [client] = [
        each.client
        for each in gateway.service.deployer.replicas.values()
        if each.client.version.config.model_id == "wren"
    ]
    client.state, client.changes = "recovering", client.changes + 1
    assert gateway.service.api("wren", KEY).chat("Hi")["model"] == spare.model
    # A key's prompt leaves the machine only for a model that the key may use.
    client.state, client.detail, client.changes = "failed", "broken", client.changes + 1
    gateway.service.api("wren", new_key(gateway.service, "local", models=["wren"])).chat("Hi", 503)
    assert len(gateway.seen(spare)) == 1
    assert gateway.put(remote_file(gateway.upstream.url, "wren"))["outcome"] == "rolled over"
    assert gateway.service.api("wren", KEY).message("Hi")["content"] == "".join(WORDS)


def test_an_alias_splits_over_upstreams_and_as_a_fallback_skips_one_that_fails(gateway):
    files = {"aliases": ["pair"], "fallbacks": ["pair"]}
    first, second = gateway.add(top=files), gateway.add(top=files)
    api = gateway.service.api("pair", new_key(gateway.service, "pair", models=["pair"]))
    assert {api.chat(str(n))["model"] for n in range(20)} == {first.model, second.model}
    gateway.upstream.scripts[first.model] = refusing(500)
    assert {api.chat(str(n))["model"] for n in range(20)} == {second.model}


def test_an_upstream_that_writes_past_its_limit_is_cut_off(gateway):
    model = gateway.add(saying(["a"] * 2000, usage=None, pause_s=0.0005)).model
    api = gateway.service.api(model, new_key(gateway.service, model, tokens_per_month=50))
    assert "insufficient_quota" in list(api.lines(CHAT, messages=user("Hi")))[-1]
    assert 50 < sum(eventually(lambda: gateway.usage(api)[0] and gateway.usage(api))[1:]) < 1000


def test_a_budgets_limit_gives_way_to_a_lower_one_of_the_models(gateway):
    def small(request, body):
        return (refusing(400, "max_tokens is too large") if "max_tokens" in body else saying())(request, body)

    model = gateway.add(small).model
    api = gateway.service.api(model, new_key(gateway.service, model, tokens_per_month=10**6))
    assert "x-aviary-warning" not in api.send(CHAT, messages=user("Hi")).raise_for_status().headers
    assert [each.body.get("max_tokens") for each in gateway.seen(api)] == [16384, None]


def test_what_is_written_to_an_upstreams_cache_has_its_price(gateway):
    async def caching(request, body):
        usage = {
            "input_tokens": 1,
            "cache_creation_input_tokens": 100,
            "cache_read_input_tokens": 10,
            "output_tokens": 2,
        }
        return web.json_response({"content": [], "stop_reason": "end_turn", "usage": usage})

    price = {"input": 4, "cached_input": 0.4, "cache_write": 5, "output": 20}
    api = gateway.add(caching, "anthropic", top={"price": price})
    assert api.chat("Hi")["usage"]["prompt_tokens"] == 111
    assert (
        eventually(lambda: ok(gateway.admin.get("/usage", params={"model": api.model}))["data"])[0]["cost"]
        == 548e-6
    )


def test_a_sent_file_reaches_only_the_urls_and_keys_that_were_allowed(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("ONE_KEY", "sk-one"), monkeypatch.setenv("OTHER_KEY", "sk-other")
    one, other = f"{upstream.url}/one", f"{upstream.url}/other"
    with FakeService(tmp_path, admin_allow=[f"ONE_KEY={one}/", other], **WITH_KEY) as service:

        def put(url, variable=None):
            file = {"engine_config": {"model_id": "far", "remote": {"url": url, "api_key_env": variable}}}
            return service.admin().put("/models/far", json=file)

        for refused in [(upstream.url,), (f"{one}/../x", "ONE_KEY"), (one, "OTHER_KEY"), (other, "ONE_KEY")]:
            assert "--admin-allow" in refusal(put(*refused), 403)
        assert not service.status()["models"] and ok(put(one, "ONE_KEY")) and ok(put(one)) and ok(put(other))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"url": "https://ann:secret@example.com/v1"}, "password"),
        ({"url": "https://example.com/v1?key=secret"}, "query"),
        ({"url": "example.com/v1"}, "base URL"),
        ({"url": "https://example.com/v1/chat/completions"}, "remove /chat/completions"),
        ({"api_key_env": "sk-secret"}, "not the key"),
        ({"api_key_env": "AVIARY_API_KEY"}, "own keys"),
        ({"headers": {"X-Api-Key": "secret"}}, "looks like a"),
        ({"extra_body": {"model": "other"}}, "set by each request"),
        ({"engine": {"hf_model_id": "a/b"}}, "hf_model_id: does not apply"),
        ({"engine": {"task": "rerank"}}, "task"),
        ({"engine": {"generation": {"chat_template": "{{ a }}"}}}, "chat_template: does not apply"),
        ({"top": {"scaling_config": {"num_workers": 2}}}, "does not apply"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_no_secret_is_repeated(change, words):
    with pytest.raises(SetupError, match=words) as caught:
        load_models([remote_file("https://example.com", "far", **change)])
    assert "secret" not in str(caught.value).replace("like a secret", "")


def test_a_missing_key_is_named(gateway):
    assert "NO_SUCH_KEY" not in os.environ
    file = remote_file(gateway.upstream.url, "far", api_key_env="NO_SUCH_KEY")
    assert "NO_SUCH_KEY is not set" in refusal(gateway.admin.put("/models/far", json=file))
