import codecs
import json
import re

import pytest
import schemathesis
from hypothesis import given, settings

from aviary.api.openai.chat import ChatBody
from aviary.api.openai.completions import LegacyBody
from aviary.api.openai.embeddings import EmbeddingBody
from aviary.api.responses.body import ResponsesBody
from tests.support.checkpoints import MINILM, SMOL
from tests.support.paths import ROOT
from tests.support.wire import user

SEEDED = {"seed": 1, "max_tokens": 8}


def test_models_and_health(api):
    assert {model["id"] for model in api.get("/v1/models")["data"]} == {SMOL, MINILM, "tiny", "heron", "slow"}
    assert api.get(f"/v1/models/{SMOL}")["context_length"] == 8192
    assert api.get("/v1/models/heron")["context_length"] == 256
    assert api.get("/v1/models/dodo", 404)["error"]["code"] == "model_not_found"
    assert api.get("/health") == {"status": "ok"}
    assert api.get(f"/health/{SMOL}") == {"status": "ready"}
    assert "/openapi.json" in api.get("/v1/nothing", 404)["error"]["message"]
    assert len(api.http.get("/health").headers.get_list("x-request-id")) == 1
    assert (
        "access-control-allow-origin"
        not in api.http.get("/v1/models", headers={"origin": "http://a.test"}).headers
    )


@pytest.mark.parametrize(
    "name",
    ["temperature", "top_p", "stop", "seed", "n", "max_tokens", "logit_bias", "tools", "stream_options"],
)
def test_null_is_the_same_as_left_out(api, name):
    body = {"model": "heron", "top_k": 1}
    assert api.chat("owl", **body, **{name: None})["choices"] == api.chat("owl", **body)["choices"]


def test_content_parts_and_the_developer_role(api):
    def parts(role, *texts):
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    plain = [{"role": "system", "content": "Be brief"}, *user("owl")]
    assert api.message([parts("developer", "Be brief"), parts("user", "owl")], **SEEDED) == api.message(
        plain, **SEEDED
    )
    assert api.message([parts("user", "wren", "lark")], **SEEDED) == api.message("wren\nlark", **SEEDED)
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    error = api.chat([image], 400)["error"]
    assert (error["param"], "cannot see images" in error["message"]) == ("messages", True)
    error = api.chat([{"role": "user", "content": [{"type": "input_audio"}]}], 400)["error"]
    assert (error["param"], "input_audio" in error["message"]) == ("messages[0].content[0]", True)


def test_max_completion_tokens(api):
    answer = api.chat("owl", max_completion_tokens=3, ignore_eos=True)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (3, "length")


def test_an_overlong_prompt_is_refused_in_words_that_litellm_knows(service, api):
    import litellm

    assert api.complete([11] * 255, model="heron", max_tokens=1)["usage"]["total_tokens"] == 256
    error = api.complete([11] * 257, 400, model="heron", max_tokens=1)["error"]
    assert error["code"] == "context_length_exceeded"
    assert {"256", "257"} <= set(re.findall(r"\d+", error["message"]))
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/heron", user("owl " * 300), api_base=f"{service.url}/v1", api_key="none")


def test_a_huge_max_tokens_is_a_ceiling(api):
    answer = api.complete([11] * 200, model="heron", max_tokens=9000, ignore_eos=True)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (56, "length")


def test_a_missing_or_unknown_model(api):
    assert api.complete("owl", 400, model=None)["error"]["param"] == "model"
    error = api.complete("owl", 404, model="acme/dodo")["error"]
    assert error["code"] == "model_not_found"
    assert "heron" in error["message"]


@pytest.mark.parametrize(
    "body", [{"prompt": "", "model": SMOL}, {"prompt": []}, {"prompt": [[]]}, {"prompt": "tern \ud83e"}]
)
def test_empty_and_broken_prompts(api, body):
    assert api.post("/v1/completions", 400, **body)["error"]["type"] == "invalid_request_error"
    assert api.chat([], 400)["error"]["param"] == "messages"
    assert api.complete("", max_tokens=1)["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize(
    "content_type", ["application/x-www-form-urlencoded", "text/plain", "application/json"]
)
@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8])
def test_json_is_read_whatever_the_content_type_says(api, content_type, prefix):
    body = prefix + json.dumps({"model": "tiny", "prompt": "owl"} | SEEDED).encode()
    response = api.http.post("/v1/completions", content=body, headers={"content-type": content_type})
    assert response.json()["choices"][0]["text"] == api.text("owl", **SEEDED)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b"[1]", 400, "must be a JSON object"),
        (b'{"model": "tiny", "prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"a": ' + b"[" * 100_000, 400, "nested deeper than 200"),
        (b" " * 16_000_001, 413, "16,000,000 bytes"),
        (json.dumps({"model": "tiny", "prompt": "owl " * 1_500_000}).encode(), 400, "maximum context length"),
        (json.dumps({"model": "tiny", "prompt": [300] * 999_999}).encode(), 400, "maximum context length"),
    ],
    ids=["empty", "list", "nan", "deep", "large", "6-MB-text", "many-ids"],
)
def test_bodies_past_a_limit_are_refused(api, body, status, words):
    response = api.http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("top_p", 2),
        ("n", 0),
        ("max_tokens", "many"),
        ("tempreature", 1),
        ("audio", {"voice": "x"}),
    ],
)
def test_a_parameter_is_honoured_or_refused_by_name(api, name, value):
    error = api.chat("owl", 400, **{name: value})["error"]
    assert error["param"] == name
    assert name in error["message"]


def test_fields_that_cannot_change_an_answer_are_accepted(api):
    harmless = {"user": "a", "metadata": {"b": "c"}, "store": False, "modalities": ["text"]}
    assert api.message("owl", **SEEDED, **harmless) == api.message("owl", **SEEDED)


def test_the_manual_has_every_parameter():
    manual = (ROOT / "docs/reference/http.md").read_text()
    bodies = (ChatBody, LegacyBody, ResponsesBody, EmbeddingBody)
    names = {name for body in bodies for name in (*body.model_fields, *body.IGNORED, *body.REFUSED)}
    assert {name for name in names if f"`{name}`" not in manual} == set()


def test_generated_requests_never_get_a_5xx(api):
    schema = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json())
    statuses = []
    for operation in (result.ok() for result in schema.get_all_operations()):
        for mode in schemathesis.GenerationMode:

            @settings(max_examples=15)
            @given(case=operation.as_strategy(generation_mode=mode))
            def send(case):
                if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                    case.body["model"] = MINILM if "embed" in case.path else "heron"
                statuses.append(case.call(base_url=str(api.http.base_url), timeout=120).status_code)
                assert statuses[-1] < 500

            if mode.is_positive or operation.body:  # Without a body, there is nothing to get wrong.
                send()
    assert statuses.count(200) > 10
