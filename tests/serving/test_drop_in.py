"""Old model files, TGI and JetStream on a real cluster."""

import json
import os
import signal
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from aviary.api.jetstream import stubs
from tests.support.engines import model_file, tokenizer_of
from tests.support.foreign import HAS_OLD_FILES, import_client, needs_old_files, old_llama
from tests.support.paths import ROOT
from tests.support.service import Service, eventually, free_port, with_faults

pytestmark = pytest.mark.slow

PROMPT, PRIVATE = "The heron stood", "a-very-private-name"
KEYS = "keys: [sk-all, {key: sk-rare, requests_per_minute: 1}]"
TINY = {"model": "tiny", "authorization": "Bearer sk-all"}


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, smol, port):
    folder = tmp_path_factory.mktemp("drop-in")
    (folder / "keys.yaml").write_text(KEYS)
    endless = {"generate_kwargs": {"ignore_eos": True}}
    models = [model_file(tiny, runtime_env=with_faults(0.05), generation=endless)]
    models += [old_llama("aviary-0.2-models", smol)] if HAS_OLD_FILES else []
    with Service(folder) as service:
        yield service.start(
            *models, flags=["--api-keys", str(folder / "keys.yaml"), "--grpc-port", str(port)]
        )


@pytest.fixture
def channel(service, port):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def decode(channel, max_tokens, **metadata):
    call = channel.unary_stream(f"/{stubs.SERVICE}/Decode", None, stubs.DecodeResponse.FromString)
    request = stubs.DecodeRequest(text_content={"text": PROMPT}, max_tokens=max_tokens)
    return call(request.SerializeToString(), metadata=list((TINY | metadata).items()), timeout=200)


@needs_old_files
def test_an_old_llama_2_file_serves_a_chat(service):
    model, question = "meta-llama/Llama-2-7b-chat-hf", [{"role": "user", "content": "What is a heron?"}]
    answer = service.client("sk-all").chat.completions.create(
        model=model.replace("/", "--"), messages=question, max_tokens=16, seed=1
    )
    assert answer.choices[0].message.content.strip()
    http = service.api(key="sk-all").http
    tokens = http.post("/tokenize", json={"model": model, "messages": question}).json()["tokens"]
    prompt = http.post("/detokenize", json={"model": model, "tokens": tokens}).json()["prompt"]
    assert answer.usage.prompt_tokens == len(tokens)
    assert prompt.startswith("[INST] <<SYS>>\nYou are a helpful")
    assert prompt.endswith("\n<</SYS>>\n\nWhat is a heron? [/INST] ")


def test_jetstreams_own_stubs_under_keys_and_limits(service, port, tiny):
    text = {"text_content": {"text": PROMPT}, "max_tokens": 8, "priority": 1, "session_cache": "a"}
    ids = {"token_content": {"token_ids": tokenizer_of(tiny).encode(PROMPT)[1:]}, "max_tokens": 8}
    rare = TINY | {"authorization": "Bearer sk-rare"}
    calls = [
        (text, TINY),
        (ids, TINY),
        (text, {}),
        (text, TINY | {"model": PRIVATE}),
        (text, rare),
        (text, rare),
    ]
    program = ROOT / "tests/support/jetstream_client.py"
    command = [sys.executable, "-P", program, f"127.0.0.1:{port}", json.dumps(calls)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=240).stdout)
    assert result["is_live"]
    codes = [answer["code"] for answer in result["answers"]]
    assert codes == ["OK", "OK", "UNAUTHENTICATED", "NOT_FOUND", "OK", "RESOURCE_EXHAUSTED"]
    expected = service.client("sk-all").completions.create(
        model="tiny", prompt=PROMPT, max_tokens=8, temperature=0
    )
    from_text, from_ids = result["answers"][:2]
    assert (from_text["text"], len(from_text["tokens"])) == (expected.choices[0].text, 8)
    assert (from_ids["text"], from_ids["tokens"]) == ("", from_text["tokens"])
    limited = service.api(key="sk-rare").http.post("/tgi/tiny/generate", json={"inputs": PROMPT})
    assert (limited.status_code, limited.json()["error_type"]) == (429, "overloaded")
    assert "retry-after" in limited.headers
    logs = service.logs()
    assert not [secret for secret in (PROMPT, PRIVATE, "sk-all") if secret in logs]


def test_grpc_listens_on_loopback_and_describes_itself(service, channel, port):
    hosts = {each.laddr.ip for each in psutil.net_connections() if each.laddr.port == port and not each.raddr}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert stubs.SERVICE in reflection.get_services()
    [described] = reflection.FindFileContainingSymbol(stubs.SERVICE).service
    assert [method.name for method in described.method] == ["Decode", "HealthCheck"]


def test_a_cancelled_call_frees_its_place(service, channel):
    responses = decode(channel, 2000)  # It would take 100 s.
    next(responses)
    eventually(lambda: service.replicas("tiny")[0]["load"]["running"])
    responses.cancel()
    eventually(lambda: not service.replicas("tiny")[0]["load"]["running"], 30)


def test_tgi_tokenizes(service, tiny):
    tokens = service.api(key="sk-all").http.post("/tgi/tiny/tokenize", json={"inputs": PROMPT}).json()
    assert tuple(token["id"] for token in tokens) == tokenizer_of(tiny).encode(PROMPT)
    assert "".join(token["text"] for token in tokens) == PROMPT


def test_streams_of_both_protocols_outlive_their_worker(service, channel):
    client = import_client("text_generation").Client(f"{service.url}/tgi/tiny", TINY, timeout=200)
    expected = client.generate(PROMPT, max_new_tokens=120)
    [replica] = service.replicas("tiny")
    responses, events = decode(channel, 120), client.generate_stream(PROMPT, max_new_tokens=120)
    first_response, first_event = next(responses), next(events)
    os.kill(replica["workers"][0]["pid"], signal.SIGKILL)
    assert [event.token for event in (first_event, *events)] == expected.details.tokens
    samples = [response.stream_content.samples[0] for response in (first_response, *responses)]
    assert "".join(sample.text for sample in samples) == expected.generated_text
    assert service.replicas("tiny")[0]["restarts"] == replica["restarts"] + 1
