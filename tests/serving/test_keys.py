import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.engines import model_file
from tests.support.service import Service, eventually, with_faults
from tests.support.wire import raw_post

HUB_TOKEN, AWS_SECRET, PROMPT = "hf_madeUpToken123", "madeUpAwsSecret456", "a-very-private-prompt"
FILES_TOKEN = "hf_inTheModelFile789"
KEYS = """
keys:
  - sk-second-key
  - {key: sk-narrow-key, models: [other]}
  - {key: sk-rare-key, requests_per_minute: 4}
  - {key: sk-terse-key, tokens_per_minute: 30}
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "keys.yaml").write_text(KEYS)
    env = {"AVIARY_API_KEY": "sk-first-key", "HF_TOKEN": HUB_TOKEN, "AWS_SECRET_ACCESS_KEY": AWS_SECRET}
    flags = ["--api-keys", str(folder / "keys.yaml"), "--routers", "2", "--cors-origin", "http://app.test"]
    runtime_env = with_faults()
    runtime_env["env_vars"]["HF_TOKEN"] = FILES_TOKEN
    model = model_file(
        tiny, runtime_env=runtime_env, deployment={"max_ongoing_requests": 2, "max_queued_requests": 6}
    )
    with Service(folder, env) as service:
        yield service.start(model, flags=flags)


def test_every_route_but_the_probes_needs_a_key(service):
    paths = service.api(key="sk-first-key").http.get("/openapi.json").json()["paths"]
    routes = [
        (method, path.replace("{model}", "tiny")) for path, methods in paths.items() for method in methods
    ]
    assert len(routes) >= 10
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/unknown"), ("post", "/health")]:
        statuses = [
            service.api(key=key).http.request(method, path, json={}).status_code
            for key in (None, "sk-wrong", "sk-first-key")
        ]
        is_probe = method == "get" and ("/health" in path or path.endswith("/ping"))
        assert statuses[:2] == ([200, 200] if is_probe else [401, 401]), path
        assert statuses[2] != 401


def test_a_key_sees_only_its_models(service):
    api = service.api("tiny", "sk-narrow-key")
    assert api.get("/v1/models")["data"] == []
    assert api.complete("owl", 404)["error"]["code"] == "model_not_found"


def test_rate_limits_hold_across_routers(service):
    assert service.status()["routers"] == 2
    with ThreadPoolExecutor(6) as pool:  # At once, so that both routers get some.
        answers = list(
            pool.map(
                lambda _: service.api("tiny", "sk-rare-key").send("/v1/completions", prompt="owl"), range(6)
            )
        )
    assert sorted(answer.status_code for answer in answers) == [200] * 4 + [429] * 2
    assert sorted(answer.headers["x-ratelimit-remaining-requests"] for answer in answers) == list("000123")
    assert all("retry-after" in answer.headers for answer in answers if answer.status_code == 429)

    terse = service.api("tiny", "sk-terse-key")
    assert (
        terse.send("/v1/completions", prompt=[11] * 20, max_tokens=40, ignore_eos=True).headers[
            "x-ratelimit-limit-tokens"
        ]
        == "30"
    )
    eventually(lambda: terse.send("/tokenize", prompt="owl").status_code == 429, 15)


def test_keys_do_not_share_cached_prefixes(service):
    def cached(key):
        return service.api("tiny", key).complete([12] * 40, max_tokens=1)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(key) for key in ("sk-first-key", "sk-second-key", "sk-first-key")] == [0, 0, 32]


def test_a_key_is_served_while_another_fills_the_queue(service):
    flood, body = (
        service.api("tiny", "sk-first-key"),
        {"prompt": "owl", "max_tokens": 2000, "ignore_eos": True},
    )
    streams = ExitStack()
    for _ in range(8):
        streams.enter_context(
            flood.http.stream("POST", "/v1/completions", json=body | {"model": "tiny", "stream": True})
        )
    assert flood.post("/v1/completions", 429, **body)["error"]["code"] == "queue_full"
    assert (
        service.api("tiny", "sk-second-key").complete("wren", ignore_eos=True)["usage"]["completion_tokens"]
        == 16
    )
    assert eventually(lambda: service.model("tiny")["load"]["queued"] >= 6)  # The flood has barely begun.
    streams.close()


def test_dropped_connections_are_freed_with_keys_on(service):
    body = {"model": "tiny", "prompt": "owl", "max_tokens": 2000, "ignore_eos": True}
    eventually(lambda: not service.model("tiny")["load"]["running"], 15)
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(raw_post(body, "sk-second-key"))
        eventually(lambda: service.model("tiny")["load"]["running"], 15)
    eventually(lambda: not service.model("tiny")["load"]["kv_tokens_in_use"], 15)


def test_cors_allows_only_the_configured_origin(service):
    def allowed(origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return (
            service.api()
            .http.options("/v1/completions", headers=headers)
            .headers.get("access-control-allow-origin")
        )

    assert (allowed("http://app.test"), allowed("http://other.test")) == ("http://app.test", None)


def test_secrets_and_prompts_stay_out_of_logs_status_and_errors(service):
    api = service.api("tiny", "sk-first-key")
    api.complete(PROMPT)
    api.complete(PROMPT * 500, 400)
    shown = service.api("tiny", "sk-wrong-key").send("/v1/completions").text
    shown += service.logs() + service.command("status", "--json")
    assert len(shown) > 10_000
    for secret in (
        "sk-first-key",
        "sk-second-key",
        "sk-wrong-key",
        HUB_TOKEN,
        FILES_TOKEN,
        AWS_SECRET,
        PROMPT,
    ):
        assert secret not in shown
