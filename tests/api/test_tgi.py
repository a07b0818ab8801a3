import json
import re
from dataclasses import replace

import httpx
import huggingface_hub
import pytest
import torch
from transformers import WatermarkDetector, WatermarkingConfig

from aviary.config.service import ApiKey, digest_key
from aviary.errors import AviaryError, Overloaded
from tests.support.adapters import make_adapter
from tests.support.checkpoints import END_TOKENS
from tests.support.engines import model_file, reference_logits, reference_model, tokenizer_of
from tests.support.foreign import import_client
from tests.support.local import ThreadBackend, serving

PROMPT = "The heron stood"


@pytest.fixture(scope="module")
def backend(tiny, heron):
    return ThreadBackend(model_file(tiny, "acme/tiny"), model_file(heron, "heron"))


@pytest.fixture(scope="module")
def url(backend):
    with serving(backend) as url:
        yield url


@pytest.fixture(scope="module")
def base(url):
    return f"{url}/tgi/acme/tiny"


@pytest.fixture(scope="module")
def tgi():
    return import_client("text_generation")


def generate(base, inputs=PROMPT, status=200, route="/generate", **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 12, "details": True} | parameters}
    response = httpx.post(base + route, json=body, timeout=60)
    assert response.status_code == status, response.text
    if response.headers["content-type"].startswith("text/event-stream"):
        return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]
    return response.json()


def completion(url, model="acme/tiny", **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0} | fields
    return httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["choices"][0]["text"]


@pytest.mark.parametrize("model", ["acme/tiny", "heron"])
def test_the_text_generation_client(tgi, url, model):
    client = tgi.Client(f"{url}/tgi/{model}", timeout=60)
    whole = client.generate(PROMPT, max_new_tokens=12, decoder_input_details=True, top_n_tokens=2)
    assert whole.generated_text == completion(url, model)
    assert (whole.details.finish_reason, whole.details.generated_tokens) == ("length", 12)
    assert whole.details.seed is None
    events = list(client.generate_stream(PROMPT, max_new_tokens=12, top_n_tokens=2))
    assert [event.token for event in events] == whole.details.tokens
    assert [event.top_tokens for event in events] == whole.details.top_tokens
    assert [event.generated_text for event in events] == [None] * 11 + [whole.generated_text]
    assert "".join(event.token.text for event in events if not event.token.special) == whole.generated_text
    assert events[-1].details.generated_tokens == 12
    with pytest.raises(tgi.errors.ValidationError, match="leaves room for"):
        list(client.generate_stream(PROMPT, max_new_tokens=5000))


def test_the_hubs_inference_client(url, base, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # It refuses loopback too.
    client = huggingface_hub.InferenceClient(base, provider="hf-inference", token="none")
    text = completion(url)
    assert client.text_generation(PROMPT, max_new_tokens=12, return_full_text=False) == text
    assert huggingface_hub.InferenceClient(base).text_generation(PROMPT, max_new_tokens=12) == PROMPT + text
    *_, last = client.text_generation(PROMPT, max_new_tokens=12, stream=True, details=True)
    assert (last.index, last.details.finish_reason) == (12, "length")
    grammar = {"type": "regex", "value": "(owl|wren)"}
    assert client.text_generation(PROMPT, grammar=grammar, return_full_text=False) in ("owl", "wren")
    assert client.get_endpoint_info()["max_total_tokens"] == 2048
    assert client.health_check()
    chat = client.chat_completion([{"role": "user", "content": "Hi"}], max_tokens=3)
    assert chat.model == "acme/tiny"
    with pytest.raises(huggingface_hub.errors.ValidationError, match="top_p"):
        client.text_generation(PROMPT, top_p=3)


def test_details_agree_with_transformers(base, tiny):
    details = generate(base, decoder_input_details=True, top_n_tokens=20)["details"]
    tokens = details["prefill"] + details["tokens"]
    ids = [token["id"] for token in tokens]
    assert tuple(ids[:-12]) == tokenizer_of(tiny).encode(PROMPT)
    assert "".join(token["text"] for token in details["prefill"]) == f"<s>{PROMPT}"
    expected = reference_logits(tiny, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert [token["logprob"] for token in tokens] == [
        None,
        *(pytest.approx(x, abs=0.1) for x in expected.tolist()),
    ]
    alternatives = [token for top in details["top_tokens"] for token in top]
    assert len(alternatives) == 12 * 20
    assert {token["special"] for token in alternatives} == {True, False}
    assert all(token["special"] == (token["id"] < 10) for token in alternatives)


def test_sampling_is_on_only_when_asked_for_and_its_seed_repeats_it(base):
    assert generate(base, seed=1) == generate(base, seed=2)
    assert generate(base, seed=1, do_sample=False, temperature=1.0, top_p=1.0) == generate(base, seed=2)
    for way in ({"do_sample": True}, {"top_k": 50}, {"temperature": 1.5}):
        first = generate(base, **way)
        assert generate(base, **way, seed=first["details"]["seed"]) == first
    bare = {httpx.post(f"{base}/generate", json={"inputs": "owl " * 1000}, timeout=60).text for _ in range(3)}
    assert len(bare) > 1


def test_best_of_returns_the_likeliest_and_lists_the_rest(base):
    # It takes no seed. Without the grammar, two of the four might end at once, and so be alike.
    sampled = {"do_sample": True, "grammar": {"type": "regex", "value": "[a-z ]{200}"}}
    answer = generate(base, best_of=4, **sampled)
    others = answer["details"]["best_of_sequences"]
    means = [
        sum(token["logprob"] for token in each["tokens"]) / each["generated_tokens"]
        for each in (answer["details"], *others)
    ]
    assert len(set(means)) == 4
    assert means[0] == max(means)
    assert generate(base, **sampled, seed=others[0]["seed"])["details"]["tokens"] == others[0]["tokens"]


def test_a_stop_sequence_stays_in_the_text(base):
    settings = {
        "grammar": {"type": "regex", "value": "one, two, three"},
        "stop": ["two,"],
        "max_new_tokens": 20,
    }
    answer = generate(base, **settings)
    assert answer["generated_text"].rstrip() == "one, two,"
    assert answer["details"]["finish_reason"] == "stop_sequence"
    assert generate(base, **settings, details=False) == {"generated_text": answer["generated_text"]}


def test_an_end_token_is_listed_but_is_no_part_of_the_text(base):
    answer = generate(base, do_sample=True, seed=3, temperature=50, max_new_tokens=None)
    last = answer["details"]["tokens"][-1]
    assert answer["details"]["finish_reason"] == "eos_token"
    assert last["id"] in END_TOKENS
    assert last["special"]
    assert not answer["generated_text"].endswith(last["text"])


def test_a_character_of_several_tokens_arrives_whole(base):
    events = generate(base, route="/generate_stream", grammar={"type": "regex", "value": "🦉é"})
    assert [event["token"]["text"] for event in events] == ["", "", "", "🦉", "", "é"]
    assert events[-1]["details"]["finish_reason"] == "eos_token"


SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [7]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("kind", "value"),
    [("json", SCHEMA), ("json", json.dumps(SCHEMA)), ("json_schema", {"name": "a", "schema": SCHEMA})],
)
def test_json_grammars(base, kind, value):
    assert json.loads(generate(base, grammar={"type": kind, "value": value})["generated_text"]) == {"a": 7}


def test_truncate_keeps_the_prompts_end(base, tiny):
    long = "owl " * 5000 + PROMPT
    assert "Shorten" in generate(base, long, 422)["error"]
    prefill = generate(base, long, truncate=5, decoder_input_details=True)["details"]["prefill"]
    assert tuple(token["id"] for token in prefill) == tokenizer_of(tiny).encode(long)[-5:]


def test_tokenize_gives_places_in_characters(base, tiny):
    text = "é heron"
    tokens = generate(base, text, route="/tokenize")
    assert tuple(token["id"] for token in tokens) == tokenizer_of(tiny).encode(text)
    assert all(token["text"] == text[token["start"] : token["stop"]] for token in tokens)
    assert [token["text"] for token in tokens[:3]] == ["", "é", "é"]
    assert tokens[-1]["stop"] == len(text)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"inputs": ""}, "inputs"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 2048}, r"room for 20\d\d more"),
        ({"num_beams": 2}, "num_beams is not known"),
        ({"best_of": 2}, "needs sampling"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "seed"),
        ({"best_of": 2, "do_sample": True, "route": "/generate_stream"}, "cannot be streamed"),
        ({"decoder_input_details": True, "route": "/generate_stream"}, "cannot be streamed"),
        ({"inputs": "é" * 500_001, "route": "/tokenize"}, "1,000,000 bytes"),
        ({"truncate": 2048}, "at most 2047"),
        ({"stop": ["a"] * 33}, "at most 32"),
        ({"grammar": {"type": "json", "value": "{"}}, "not valid JSON"),
        ({"grammar": {"type": "json", "value": "[]"}}, "Schema object"),
        ({"grammar": {"type": "regex", "value": {}}}, "regular expression"),
        ({"grammar": {"type": "regex", "value": "("}}, "cannot be enforced"),
    ],
)
def test_mistakes_are_named_in_tgis_envelope(base, parameters, words):
    error = generate(base, status=422, **parameters)
    assert error["error_type"] == "validation"
    assert re.search(words, error["error"])


def test_a_failure_reaches_the_client_as_its_own_exception(tgi, backend, base, monkeypatch):
    start, client = backend.start, tgi.Client(base, timeout=60)

    async def break_midway(model, request):
        run = await start(model, request)
        deltas = run.deltas()

        async def first_only():
            yield await anext(deltas)
            raise AviaryError("The workers are gone.")

        run.deltas = first_only
        return run

    async def refuse(*_):
        raise Overloaded("The queue is full.")

    monkeypatch.setattr(backend, "start", break_midway)
    for ask in (client.generate, lambda prompt: list(client.generate_stream(prompt))):
        with pytest.raises(tgi.errors.GenerationError, match="gone"):
            ask(PROMPT)
    monkeypatch.setattr(backend, "start", refuse)
    with pytest.raises(tgi.errors.OverloadedError):
        client.generate(PROMPT)


def test_health_follows_the_model(backend, url, base, monkeypatch):
    assert [httpx.get(base + path).status_code for path in ("", "/", "/health", "/ping")] == [200] * 4
    assert httpx.get(f"{url}/tgi/dodo/health").status_code == 404
    cards = dict(backend.models()) | {"acme/tiny": replace(backend.models()["acme/tiny"], healthy=False)}
    monkeypatch.setattr(backend, "models", lambda: cards)
    response = httpx.get(f"{base}/health")
    assert (response.status_code, response.json()["error_type"]) == (503, "healthcheck")
    assert httpx.get(f"{url}/tgi/heron/health").status_code == 200


def test_the_root_answers_for_a_key_with_one_model(tgi, backend, url):
    assert "as /tgi/ID. The models are: acme/tiny, heron." in generate(url, status=404)["error"]
    assert "no adapter 'heron'" in generate(f"{url}/tgi/acme/tiny", status=404, adapter_id="heron")["error"]
    key, headers = ApiKey(digest=digest_key(b"sk-a"), models=("heron",)), {"authorization": "Bearer sk-a"}
    with serving(backend, keys=(key,)) as guarded, httpx.Client(base_url=guarded, timeout=60) as http:
        answer = tgi.Client(guarded, headers, timeout=60).generate(PROMPT, max_new_tokens=12)
        assert answer.generated_text == completion(url, "heron")
        assert http.get("/info", headers=headers).json()["model_id"] == "heron"
        body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3}}
        assert http.post("/generate", json=body, headers=headers).headers["x-generated-tokens"] == "3"
        assert http.post("/generate_stream", json=body, headers=headers).text.count("data:") == 3
        assert http.post("/tgi/acme/tiny", json=body, headers=headers).status_code == 404
        for refusal in (
            http.get("/info"),
            http.get("/tgi/heron/info"),
            http.post("/tgi/heron/health", json=body),
        ):
            assert (refusal.status_code, refusal.json()["error_type"]) == (401, "invalid_api_key")
        assert [http.get(path).status_code for path in ("/ping", "/tgi/heron/health")] == [200, 200]


def test_the_files_sampling_settings_apply_and_the_checkpoints_do_not(tiny, base, tmp_path):
    for file in tiny.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 9}')
    models = [
        model_file(tmp_path, "a"),
        model_file(tiny, "b", generation={"generate_kwargs": {"top_k": 1, "min_tokens": 50}}),
    ]
    sampled = {"do_sample": True, "seed": 1, "details": False}
    with serving(ThreadBackend(*models)) as url:
        assert generate(f"{url}/tgi/a", **sampled) == generate(base, **sampled)
        assert (
            generate(f"{url}/tgi/b", **sampled) == generate(base, details=False) != generate(base, **sampled)
        )


def test_an_adapter_is_chosen_by_parameter_or_by_url(tiny, base, tmp_path):
    adapters = [{"model_id": "wren", "hf_model_id": str(make_adapter(tmp_path, tiny))}]
    with serving(ThreadBackend(model_file(tiny, lora_adapters=adapters))) as url:
        assert generate(url, adapter_id="wren") == generate(f"{url}/tgi/wren") != generate(url)
        assert generate(url)["generated_text"] == generate(base)["generated_text"]
        below = f"{url}/tgi/tiny"
        assert completion(below, "wren") == completion(url, "wren") != completion(below, "tgi")
        assert [each["id"] for each in httpx.get(f"{below}/v1/models").json()["data"]] == ["tiny", "wren"]


@pytest.mark.parametrize("kind", ["json", "json_object", "regex"])
def test_a_response_format_may_be_tgis_grammar(base, kind):
    grammar = {"type": kind, "value": r"\[7\]" if kind == "regex" else {"const": [7]}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": grammar, "max_tokens": 30}
    [choice] = httpx.post(f"{base}/v1/chat/completions", json=body).json()["choices"]
    assert json.loads(choice["message"]["content"]) == [7]
    assert json.loads(generate(base, grammar=grammar, max_new_tokens=30)["generated_text"]) == [7]


def test_tgis_clients_chat(tgi, base):
    messages = [{"role": "user", "content": "Hi"}]
    client = tgi.Client(base)
    whole = client.chat(messages, max_tokens=5, seed=1).choices[0].message.content
    chunks = huggingface_hub.InferenceClient(base).chat_completion(
        messages, max_tokens=5, seed=1, stream=True
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    shape = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": [7]}}}
    answer = huggingface_hub.InferenceClient(base).chat_completion(messages, response_format=shape)
    assert json.loads(answer.choices[0].message.content) == [7]


def test_a_completion_with_no_limit_goes_on_to_the_contexts_end(base):
    body = {"prompt": [11] * 2000, "ignore_eos": True}
    assert httpx.post(f"{base}/v1/completions", json=body, timeout=60).json()["usage"]["total_tokens"] == 2048


def test_transformers_detects_the_watermark(tiny):
    endless = model_file(tiny, generation={"generate_kwargs": {"ignore_eos": True}})
    with serving(ThreadBackend(endless)) as url:
        answers = [
            generate(url, do_sample=True, seed=1, max_new_tokens=300, watermark=on) for on in (True, False)
        ]
    tokens = torch.tensor([[token["id"] for token in answer["details"]["tokens"]] for answer in answers])
    detector = WatermarkDetector(reference_model(tiny).config, "cpu", WatermarkingConfig())
    assert detector(tokens).tolist() == [True, False]
