"""The HTTP tests of the native engine, run on vLLM, and then what is particular to vLLM."""

import asyncio
import json
import re
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from aviary.engine.vllm.client import VllmClient
from aviary.engine.vllm.requests import adapter_name
from tests.http import test_clients as clients
from tests.http import test_embeddings as embeddings
from tests.http import test_responses as responses
from tests.http import test_sampling as sampling
from tests.http import test_structured_output as structured_output
from tests.http import test_text_and_streams as text_and_streams
from tests.support.adapters import assert_answers_as_peft, make_adapter
from tests.support.checkpoints import END_TOKENS, MINILM, SMOL, download
from tests.support.engines import model_file, reference_greedy, reference_logits, tokenizer_of
from tests.support.service import Service, eventually, with_faults
from tests.support.streams import stream
from tests.vllm_runner.support import (
    VARIABLES,
    family_of,
    needs_vllm,
    on_vllm,
    socket_of,
    take_tests,
    through_loss,
)

pytestmark = [needs_vllm, pytest.mark.slow]

expected, tokens = embeddings.expected, text_and_streams.tokens  # Their fixtures.
take_tests(
    globals(),
    *(clients, embeddings, responses, sampling, structured_output, text_and_streams),
    but=(
        "test_beam_search_returns_the_best_beams_first_and_is_not_streamed",  # Refused by name.
        "test_status_shows_the_models_and_workers",  # It weighs the native kernels' packing.
        "test_ids_out_of_range_harm_no_neighbour",  # It compares seeded draws with the native engine's.
    ),
)

PROMPT = list(range(20, 50))


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny):
    return make_adapter(tmp_path_factory.mktemp("adapter"), tiny, r=8)


@pytest.fixture(scope="module")
def lora_source(tmp_path_factory):
    return tmp_path_factory.mktemp("lora-source")


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, heron, smol, adapter, lora_source):
    exact, quick = {"dtype": "float32"}, {"health_check_timeout_s": 3, "max_ongoing_requests": 16}
    models = [
        on_vllm(smol, SMOL, policy={"max_total_tokens": 2048, "max_batch_total_tokens": 4096}),
        on_vllm(download(MINILM), MINILM, init=exact, policy={}),
        on_vllm(tiny, init=exact, deployment=quick, policy={"max_batch_total_tokens": 32768}),
        on_vllm(
            tiny,
            "base",
            init=exact,
            lora_adapters=[{"model_id": "tuned", "hf_model_id": str(adapter)}],
            lora_source=str(lora_source),
            max_loras=1,
        ),
        model_file(heron, "heron"),
        model_file(tiny, "slow", runtime_env=with_faults(0.02)),
    ]
    with Service(tmp_path_factory.mktemp("service"), VARIABLES) as service:
        yield service.start(*models, flags=["--embedded", "--keep-alive-s", "1"])


@pytest.fixture(scope="module")
def api(service):
    return service.api("tiny")


def load_of(service):
    return service.model("tiny")["load"]


def test_greedy_tokens_and_their_logprobs_are_transformers(api, tiny):
    wanted = reference_greedy(tiny, PROMPT, 40)
    [choice] = api.complete(PROMPT, max_tokens=40, temperature=0, ignore_eos=True, logprobs=3)["choices"]
    assert choice["text"] == tokenizer_of(tiny).vocabulary.decode(wanted)
    logprobs = reference_logits(tiny, PROMPT + wanted).log_softmax(1)[len(PROMPT) - 1 : -1]
    torch.testing.assert_close(
        torch.tensor(choice["logprobs"]["token_logprobs"]), logprobs.amax(1), atol=1e-3, rtol=0
    )


def test_an_adapter_answers_as_peft_does_and_can_be_swapped_while_vllm_runs(service, api, tiny, adapter):
    assert_answers_as_peft(service.api("tuned"), tiny, adapter, tolerance=2e-3)

    async def swap():
        client = VllmClient(socket_of(service.replicas("base")[0]["workers"][0]["pid"]))
        await client.unload_adapter(adapter_name("tuned"))
        assert api.send("/v1/completions", model="tuned", prompt="owl").status_code == 500
        await client.load_adapter(adapter_name("tuned"), adapter)
        await client.close()

    asyncio.run(swap())
    assert_answers_as_peft(service.api("tuned"), tiny, adapter, tolerance=2e-3)


@pytest.mark.parametrize("model", ["base", "tuned"])
def test_scoring_a_prompt_is_refused_beside_adapters_since_it_would_end_vllm(service, model):
    error = service.api(model).complete([PROMPT] * 4, 400, max_tokens=0, echo=True, logprobs=0)["error"]
    assert (error["param"], error["code"]) == ("prompt_logprobs", "unsupported_parameter")


def test_adapters_on_demand_take_turns_and_a_bad_one_harms_no_other(service, tiny, lora_source):
    def check(name):
        assert_answers_as_peft(service.api(f"base:{name}"), tiny, lora_source / name, tolerance=2e-3)

    workers = service.replicas("base")[0]["workers"]
    make_adapter(lora_source / "wren", tiny, seed=1)
    make_adapter(lora_source / "lark", tiny, seed=2, r=16, target_modules=["v_proj"], use_rslora=True)
    for name, change in {
        "narrow": lambda a: a[:, 1:],
        "wide": lambda a: a.repeat(1, 2),
        "nan": lambda a: a / 0,
    }.items():
        path = shutil.copytree(lora_source / "wren", lora_source / name) / "adapter_model.safetensors"
        tensors = {key: each.clone() for key, each in load_file(path).items()}
        save_file(tensors | {min(tensors): change(tensors[min(tensors)]).contiguous()}, path)
        assert "cannot be served" in service.api(f"base:{name}").complete("owl", 400)["error"]["message"]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, ["wren", "lark"] * 6))
    assert_answers_as_peft(service.api("base"), tiny, None, tolerance=2e-3)
    assert service.replicas("base")[0]["workers"] == workers


def test_the_alternatives_are_the_likeliest_whichever_token_is_drawn(api, tiny):
    [choice] = api.chat("owl", max_tokens=1, temperature=2, seed=1, logprobs=True, top_logprobs=4)["choices"]
    [entry], prompt = (
        choice["logprobs"]["content"],
        api.post("/tokenize", messages=[{"role": "user", "content": "owl"}]),
    )
    best = reference_logits(tiny, prompt["tokens"])[-1].log_softmax(0).topk(4).values
    assert [each["logprob"] for each in entry["top_logprobs"]] == pytest.approx(best.tolist(), abs=1e-3)
    assert entry["logprob"] < best[-1]


@pytest.mark.parametrize(
    "ending",
    [{"max_tokens": 3}, {"stop": "a", "logit_bias": {74: 100}}, {"structured_outputs": {"choice": ["owl"]}}],
)
def test_cached_tokens_are_counted_however_the_answer_ends_and_only_within_a_salt(api, ending):
    def cached(salt):
        usage = api.complete(list(range(10, 310)), cache_salt=f"{salt} {ending}", **ending)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("wren"), cached("wren"), cached("lark")] == [0, 256, 0]


@pytest.mark.parametrize("token", END_TOKENS)
def test_any_end_token_may_end_a_grammar(api, token):
    answer = api.complete("owl", structured_outputs={"regex": "a+"}, logit_bias={token: 100})
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == ("a", "stop")


@pytest.mark.parametrize(
    "body",
    [
        {"beam_width": 2},
        {"typical_p": 0.5},
        {"watermark": True},
        {"temperature": 2.5},
        {"stop_token_ids": list(range(200)), "min_tokens": 1},
    ],
    ids=lambda body: next(iter(body)),
)
def test_what_vllm_lacks_is_refused_by_name_before_a_stream_starts(api, body):
    error = api.complete("owl", 400, stream="beam_width" not in body, **body)["error"]
    assert (error["param"], error["code"]) == (next(iter(body)), "unsupported_parameter")


def test_status_logs_and_metrics_show_vllm_and_nothing_listens_beyond_its_owner(service, api):
    [worker] = service.replicas("tiny")[0]["workers"]
    assert worker["kernels"] == "vllm" and "serve" in psutil.Process(worker["pid"]).cmdline()
    assert stat.S_IMODE(socket_of(worker["pid"]).parent.stat().st_mode) == 0o700
    ports = [
        each
        for process in family_of(worker["pid"])
        for each in process.net_connections()
        if each.status == "LISTEN"
    ]
    assert {each.laddr.ip for each in ports} <= {"127.0.0.1"}
    assert "ready" in service.command("logs", "tiny", "--lines", "1000")
    capacity = re.search(r'aviary_kv_tokens_capacity{model_id="tiny"} (\d+)', api.http.get("/metrics").text)
    assert int(capacity[1]) == pytest.approx(32768, rel=0.1) and int(capacity[1]) >= 32768


def test_a_client_that_leaves_stops_its_work_and_a_late_request_overtakes_a_large_one(service, api):
    body = {"prompt": "owl", "max_tokens": 2000, "ignore_eos": True}
    with closing(api.lines("/v1/completions", n=32, **body)) as lines:
        next(lines)
        eventually(lambda: (load_of(service)["running"], load_of(service)["queued"]) == (16, 16))
        assert api.complete("wren", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        # A heartbeat from while the late request ran has 17 in the queue.
        eventually(lambda: (load := load_of(service))["preemptions"] and load["queued"] == 16)
    eventually(lambda: not load_of(service)["running"])


def test_a_stream_outlives_a_killed_vllm_and_so_does_one_under_a_grammar(service, api):
    greedy = {"temperature": 0, "max_tokens": 300, "frequency_penalty": 0.5}
    names = {"type": "array", "items": {"enum": ["wren", "lark", "owl"]}, "minItems": 60, "maxItems": 60}
    bound = {"prompt": "owl", "max_tokens": 1000, "structured_outputs": {"json": names}}
    undisturbed = stream(service.client(), **greedy)
    with closing(api.lines("/v1/completions", **bound)) as lines:
        first = next(line for line in lines if line.startswith("data: "))
        assert through_loss(service, signal.SIGKILL, **greedy).same_answer(undisturbed)
        chunks = [
            json.loads(line[6:])["choices"][0] for line in (first, *lines) if line.startswith("data: {")
        ]
    assert len(json.loads("".join(chunk["text"] for chunk in chunks))) == 60
    assert 'aviary_failovers_total{model_id="tiny"} 2' in api.http.get("/metrics").text


def test_a_stream_outlives_a_frozen_vllm(service):
    greedy = {"temperature": 0, "max_tokens": 300}
    assert through_loss(service, signal.SIGSTOP, **greedy).same_answer(stream(service.client(), **greedy))
