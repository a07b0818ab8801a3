import json
import os
import pickle

import pytest
import yaml

import aviary
from aviary import sdk
from tests.support.engines import model_file
from tests.support.service import Service, eventually, free_port

WREN = "birds/wren"


def test_models_and_metadata():
    assert sdk.models() == aviary.models() == [WREN, "lark"]
    card = sdk.metadata(WREN)
    assert card == sdk.metadata("birds--wren") == pickle.loads(pickle.dumps(card))
    assert card["aviary_metadata"]["engine_config"]["model_description"] == "Small and loud."
    assert card.aviary_metadata.engine_config.generation.generate_kwargs.max_tokens == 20
    with pytest.raises(sdk.ResponseError, match="The models are: birds/wren, lark") as refusal:
        sdk.metadata("dodo?x#y")
    assert refusal.value.status_code == 404


def test_a_stream_is_the_whole_answer_on_both_routes():
    whole, chunks = sdk.completions(WREN, "Hi"), list(sdk.stream(WREN, "Hi"))
    assert isinstance(whole, sdk.ChatCompletion)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == whole.choices[0].message.content != ""
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 20)

    whole, chunks = sdk.completions(WREN, "Hi", False), list(sdk.stream(WREN, "Hi", False))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != text
    assert whole.usage.completion_tokens == 20
    with pytest.deprecated_call():
        assert sdk.query(WREN, "Hi", max_tokens=3, top_k=None).usage.completion_tokens == 3
    with pytest.raises(sdk.ResponseError, match="Did you mean temperature"):
        sdk.completions(WREN, "Hi", temprature=1)


def test_leaving_a_stream_stops_its_answer(endless_runs):
    for _ in sdk.stream(WREN, "Hi"):
        assert endless_runs
        break
    eventually(lambda: not endless_runs)


@pytest.mark.parametrize(
    ("variables", "root", "bearer"),
    [
        ({}, "http://127.0.0.1:8000/v1", ""),
        ({"AVIARY_URL": " localhost:9/ ", "AVIARY_TOKEN": "a\r\n"}, "http://localhost:9/v1", "Bearer a"),
        (
            {"OPENAI_API_BASE": "https://a.test/x/v1/", "OPENAI_API_KEY": "b", "AVIARY_TOKEN": "ours"},
            "https://a.test/x/v1",
            "Bearer b",
        ),
        ({"AVIARY_URL": "a", "OPENAI_API_BASE": "b", "AVIARY_API_KEY": "c"}, "http://a/v1", "Bearer c"),
    ],
)
def test_the_variables(monkeypatch, variables, root, bearer):
    for name, value in ({"AVIARY_URL": "", "AVIARY_TOKEN": ""} | variables).items():
        monkeypatch.setenv(name, value)
    backend = sdk.get_aviary_backend()
    assert (backend.backend_url, backend.bearer) == (root, bearer)
    assert "token" not in repr(backend)


@pytest.mark.parametrize(
    "address", ["file:///x", "http://", "http://a:port", "http://[", "http://me:secret@a"]
)
def test_an_unusable_url_is_named(monkeypatch, address):
    monkeypatch.setenv("AVIARY_URL", address)
    with pytest.raises(sdk.URLNotSetException, match=r"^AVIARY_URL must look like") as refusal:
        sdk.get_aviary_backend()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("status", "text", "words"),
    [
        (200, 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n', "ended before its answer did"),
        (200, 'data: {"error": {"message": "The worker died."}}\n\n', "The worker died."),
        (200, "data: <html>\n\n", "OpenAI's format"),
        (502, "<h1>Bad\ngateway</h1>", "answered 502: <h1>Bad gateway"),
    ],
)
def test_a_broken_stream_raises(monkeypatch, stranger, status, text, words):
    monkeypatch.setenv("AVIARY_URL", stranger.url)
    stranger.reply = lambda _: (status, text)
    with pytest.raises(sdk.ResponseError, match=words):
        list(sdk.stream("any", "Hi"))


def test_a_stream_is_asked_for_again_after_a_proxys_error_but_not_after_the_services(monkeypatch, stranger):
    monkeypatch.setenv("AVIARY_URL", stranger.url)
    whole = 'data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: [DONE]\n\n'
    replies = iter(
        [(500, "Internal Server Error"), (200, whole), (500, '{"error": {"message": "It failed."}}')]
    )
    stranger.reply = lambda _: next(replies)
    assert [chunk.choices[0].delta.content for chunk in sdk.stream("any", "Hi")] == ["a"]
    with pytest.raises(sdk.ResponseError, match="It failed"):
        list(sdk.stream("any", "Hi"))
    assert len(stranger.heard) == 3


def test_an_openai_model_gives_its_text_and_never_sees_our_key(monkeypatch, stranger):
    monkeypatch.setenv("OPENAI_BASE_URL", stranger.url)
    with pytest.raises(sdk.ResponseError, match="Set OPENAI_API_KEY"):
        sdk.completions("openai://big", "Hi")
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    stranger.reply = lambda _: stranger.says("Hello")
    assert sdk.completions("openai://big", "Hi") == "Hello"
    body = {"model": "big", "messages": [{"role": "user", "content": "Hi"}]}
    assert stranger.heard == [("/v1/chat/completions", "Bearer theirs", body)]


def test_a_proxy_is_used_except_for_loopback(monkeypatch, stranger):
    stranger.reply = lambda _: (200, json.dumps({"data": [{"id": "far"}]}))
    monkeypatch.setenv("http_proxy", stranger.url)
    monkeypatch.setenv("no_proxy", "")
    assert sdk.models() == [WREN, "lark"]
    monkeypatch.setenv("AVIARY_URL", f"far.invalid:{free_port()}")
    assert sdk.models() == ["far"]


@pytest.mark.slow
def test_run_and_shutdown(monkeypatch, tmp_path_factory, tiny):
    service = Service(tmp_path_factory.mktemp("sdk"))
    for name, value in (service.env.items() - os.environ.items()) | {("AVIARY_URL", service.url)}:
        monkeypatch.setenv(name, value)
    with pytest.raises(sdk.AviaryError, match=r"missing\.yaml"):
        sdk.run("./missing.yaml", port=service.port)
    (path := service.folder / "tiny.yaml").write_text(yaml.safe_dump(model_file(tiny)))
    try:
        sdk.run(str(path), port=service.port)
        assert sdk.completions("tiny", "Hi", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
    finally:
        sdk.shutdown()
    with pytest.raises(sdk.NoService):
        sdk.models()
