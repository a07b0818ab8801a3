"""Ollama's API, through its own client and LangChain's."""

import base64
import json
import threading

import numpy as np
import ollama
import pydantic
import pytest
from langchain_ollama import ChatOllama, OllamaEmbeddings

from tests.service.conftest import KEY
from tests.support.checkpoints import MINILM, download
from tests.support.engines import model_file
from tests.support.script import Script, call
from tests.support.seeing import picture, saved
from tests.support.service import Service, eventually
from tests.support.upstream import USAGE, WORDS, openai_events, remote_file, streaming
from tests.support.wire import user

AUTHORIZED = {"headers": {"authorization": f"Bearer {KEY}"}}
GREEDY = {"temperature": 0, "num_predict": 8}


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def weather(city: str) -> str:
    """Say how warm a city is."""
    return f"7 degrees in {city}"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def service(tmp_path_factory, script, tiny, upstream):
    on_demand = {"on_demand": True, "autoscaling_config": {"downscale_delay_s": 300}}
    models = [
        script.model() | {"aliases": ["bird:7b"]},
        model_file(tiny, "sleeper", deployment=on_demand, policy={"max_total_tokens": 200}),
        model_file(download(MINILM), "embedder"),
        remote_file(upstream.url, "far"),
    ]
    with Service(tmp_path_factory.mktemp("ollama"), {"AVIARY_API_KEY": KEY}) as service:
        yield service.start(*models, flags=["--embedded", "--keep-alive-s", "0.2"])


@pytest.fixture(scope="module")
def client(service):
    return ollama.Client(service.url, **AUTHORIZED)


def test_a_chat_streams_by_default_and_ends_with_its_counts(service, client, script):
    script.says("<think>Owls?</think>At night.")
    whole = client.chat("wren:latest", user("When?"), think=True, logprobs=True, top_logprobs=2)
    assert (whole.model, whole.message.thinking, whole.message.content) == (
        "wren:latest",
        "Owls?",
        "At night.",
    )
    assert whole.done_reason == "stop" and whole.total_duration > whole.eval_duration > 0
    assert len(whole.logprobs[0].top_logprobs) == 2
    answer = service.api("bird:7b", KEY).send("/api/chat", messages=user("When?"))
    assert answer.headers["content-type"] == "application/x-ndjson"
    chunks = list(map(json.loads, answer.text.splitlines()))
    assert [chunk["done"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert "".join(chunk["message"]["content"] for chunk in chunks) == "At night."
    assert (chunks[-1]["prompt_eval_count"], chunks[-1]["eval_count"]) == (
        whole.prompt_eval_count,
        whole.eval_count,
    )
    client.chat("wren", user("When?"), think=False)
    assert script.last_prompt.endswith("<think></think>")


@pytest.mark.parametrize("stream", [False, True])
def test_tools_are_called_and_their_results_read(client, script, stream):
    script.says(call("weather", city="Oslo") + call("weather", city="Rome"), after_result="Cold.")
    answer = client.chat("wren", user("Oslo?"), tools=[weather], stream=stream)
    calls = [each for chunk in (answer if stream else [answer]) for each in chunk.message.tool_calls or ()]
    assert [each.function.arguments for each in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [{"role": "tool", "content": weather(**each.function.arguments)} for each in calls]
    history = [*user("Oslo?"), ollama.Message(role="assistant", tool_calls=calls), *results]
    assert client.chat("wren", history, tools=[weather]).message.content == "Cold."
    assert "7 degrees in Rome" in script.last_prompt


def test_langchain_streams_calls_tools_and_gets_structured_output(service, script):
    model = ChatOllama(
        model="wren", base_url=service.url, client_kwargs=AUTHORIZED, validate_model_on_init=True
    )
    script.says("At night.")
    assert "".join(chunk.content for chunk in model.stream("When?")) == "At night."
    script.says(call("weather", city="Oslo"), after_result="Cold.")
    [made] = (said := model.bind_tools([weather]).invoke("Oslo?")).tool_calls
    assert made["args"] == {"city": "Oslo"} and said.usage_metadata["output_tokens"] > 3
    assert (
        model.invoke(["Oslo?", said, {"role": "tool", "content": "7", "tool_call_id": made["id"]}]).content
        == "Cold."
    )
    script.says('{"city": "Oslo", "degrees": 7}')
    assert model.with_structured_output(Report).invoke("Oslo?") == Report(city="Oslo", degrees=7)


def test_generate_is_a_chat_of_one_turn_or_a_raw_completion(service, client, script):
    api, greedy = service.api("sleeper", KEY), {"temperature": 0, "max_tokens": 8}
    chatted = api.message([{"role": "system", "content": "Hoot."}, *user("Owls")], **greedy)["content"]
    assert client.generate("sleeper", "Owls", system="Hoot.", options=GREEDY).response == chatted
    chunks = list(client.generate("sleeper", "Owls", raw=True, options=GREEDY, stream=True))
    assert "".join(chunk.response for chunk in chunks) == api.text("Owls", **greedy)
    assert (chunks[-1].done_reason, chunks[-1].eval_count) == ("length", 8)
    assert client.generate("sleeper", "Owls", format={"enum": ["owl"]}).response.strip() == '"owl"'
    script.says("x")
    client.generate("wren", "before", suffix="after")
    assert "<|fim_suffix|>after" in script.last_prompt


def test_options_and_images_reach_the_model_and_the_rest_are_named(service, client, upstream):
    options = {
        "num_predict": 5,
        "repeat_penalty": 1.1,
        "seed": -1,
        "stop": ["x"],
        "num_ctx": 9,
        "mirostat": 0,
    }
    image = saved(picture(0))
    said = client.chat(
        "far", [{"role": "user", "content": "What?", "images": [image]}], options=options, format="json"
    )
    sent = upstream.seen["far"][-1].body
    assert said.message.content == "".join(WORDS) and base64.b64encode(image).decode() in str(
        sent["messages"]
    )
    assert {name: sent[name] for name in sent.keys() - {"model", "messages"}} == {
        "max_tokens": 5,
        "repetition_penalty": 1.1,
        "stop": ["x"],
        "response_format": {"type": "json_object"},
    }
    answer = service.api("far", KEY).send("/api/generate", prompt="Hi", options=options, keep_alive="1h30m")
    assert set(answer.headers["x-aviary-ignored"].split(", ")) == {"options.num_ctx", "keep_alive"}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "heron"}, 404, "does not exist"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat is not supported"),
        ({"options": {"repeat_penalty": "high"}}, 400, "options.repeat_penalty: "),
        ({"options": {"stop": [1]}}, 400, "options.stop: "),
        ({"keep_alive": "soon"}, 400, "keep_alive"),
        ({"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ({"context": [1, 2]}, 400, "/api/chat"),
        ({"images": ["AAAA"]}, 400, "cannot see images"),
        ({"prompt": "owl " * 300}, 400, "maximum context length"),
    ],
)
def test_a_refusal_has_ollamas_shape(service, body, status, words):
    assert (
        words in service.api("sleeper", KEY).post("/api/generate", status, **{"prompt": "Hi"} | body)["error"]
    )


def test_embeddings_have_length_one_and_long_texts_are_cut_unless_it_says_not(service, client):
    texts = ["Owls hunt.", "heron " * 2000]
    vectors = np.array(client.embed("embedder", texts).embeddings)
    [expected] = service.api("embedder", KEY).post("/v1/embeddings", input=texts[0])["data"]
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1) and np.allclose(
        vectors[0], expected["embedding"], atol=1e-3
    )
    assert client.embeddings("embedder", texts[0]).embedding == expected["embedding"]
    langchain = OllamaEmbeddings(model="embedder:latest", base_url=service.url, client_kwargs=AUTHORIZED)
    assert np.allclose(langchain.embed_query(texts[0]), vectors[0], atol=1e-3)
    with pytest.raises(ollama.ResponseError, match="context length"):
        client.embed("embedder", texts, truncate=False)


def test_models_are_listed_and_shown(service, client):
    listed = {model.model: model for model in client.list().models}
    assert listed.keys() == {"wren:latest", "sleeper:latest", "embedder:latest", "far:latest", "bird:7b"}
    assert listed["wren:latest"].size > 0 and listed["embedder:latest"].details.family == "bert"
    assert client.show("bird:7b").capabilities == ["completion", "tools", "thinking"]
    assert client.show("embedder").capabilities == ["embedding"]
    assert client.show("sleeper:latest").modelinfo["llama.context_length"] == 200
    assert (
        service.api(key=KEY).get("/api/version")["version"]
        and "API key" in service.api().get("/api/tags", 401)["error"]
    )


def test_keep_alive_loads_and_unloads_only_a_model_on_demand(client):
    def loaded():
        return {model.model for model in client.ps().models}

    assert client.generate("sleeper", keep_alive=-1).done_reason == "load" and "sleeper:latest" in loaded()
    assert [client.chat(name, keep_alive=0).done_reason for name in ("wren", "sleeper")] == ["unload"] * 2
    eventually(lambda: loaded() == {"wren:latest", "embedder:latest"}, 20)
    client.generate("sleeper", keep_alive="0s")
    assert "sleeper:latest" not in loaded()
    client.generate("sleeper", "Owls", options=GREEDY, keep_alive="1s")
    eventually(lambda: "sleeper:latest" not in loaded(), 20)


def test_routes_that_would_change_models_name_the_command(client, tmp_path):
    (blob := tmp_path / "blob").write_bytes(b"GGUF")
    for change, command in [
        (lambda: client.pull("llama3"), "aviary apply"),
        (lambda: client.create("mine", from_="wren"), "Modelfile"),
        (lambda: client.create_blob(blob), "Modelfile"),
        (lambda: client.copy("wren", "other"), "aviary alias"),
        (lambda: client.delete("wren"), "aviary remove"),
    ]:
        with pytest.raises(ollama.ResponseError, match=command):
            change()


def test_a_waiting_stream_is_kept_alive_with_empty_chunks(service, upstream):
    upstream.scripts["far"] = streaming(go_on := threading.Event(), *openai_events(["Hoot"], USAGE))
    chunks = ollama.Client(service.url, timeout=60, **AUTHORIZED).chat("far", user("Hi"), stream=True)
    first = next(chunks)
    go_on.set()
    del upstream.scripts["far"]
    assert first.message.content == "" and "".join(chunk.message.content for chunk in chunks) == "Hoot"
