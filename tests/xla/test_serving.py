"""The JAX runner behind the API: on one device, on four, and on two processes."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file, reference_greedy, reference_logits, tokenizer_of
from tests.support.families import TOKENS
from tests.support.paths import ROOT
from tests.support.service import Service, eventually, free_port

pytestmark = pytest.mark.slow

SMALL = {"max_batch_prefill_tokens": 32, "max_total_tokens": 512}


def on_jax(folder, name, devices=1, **scaling):
    variables = {"env_vars": {"JAX_NUM_CPU_DEVICES": str(devices)}}
    return model_file(
        folder,
        name,
        runner="jax",
        init={"dtype": "float32"},
        policy=SMALL,
        scaling=scaling,
        runtime_env=variables,
        deployment={"max_ongoing_requests": 4, "health_check_timeout_s": 60},
    )


def assert_matches_transformers(service, model, folder, prompt):
    asked = {"model": model, "prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 0}
    [choice] = service.client().completions.create(**asked, extra_body={"ignore_eos": True}).choices
    tokens = reference_greedy(folder, prompt, 12)
    expected = reference_logits(folder, prompt + tokens).log_softmax(1)[len(prompt) - 1 : -1]
    assert choice.logprobs.token_logprobs == pytest.approx(
        expected[torch.arange(12), tokens].tolist(), abs=1e-3
    )


def test_four_devices_two_processes_and_prefill_apart_match_transformers(tmp_path, tiny):
    even = make_tiny(
        tmp_path / "even",
        model_type="mixtral",
        num_attention_heads=8,
        num_key_value_heads=4,
        num_local_experts=4,
    )
    cases = {
        "four": (even, 4, {}),
        "two": (even, 2, {"num_workers": 2}),
        "apart": (tiny, 1, {"prefill": {"min_tokens": 32}}),
    }
    with Service(tmp_path) as service:
        service.start(
            *(on_jax(folder, name, devices, **scaling) for name, (folder, devices, scaling) in cases.items()),
            flags=["--embedded"],
        )
        for name, (folder, _, _) in cases.items():
            assert_matches_transformers(service, name, folder, TOKENS)
        eventually(lambda: service.model("apart")["moved_blocks"] == 4)


@pytest.mark.timeout(900)
def test_smollm2_is_served_through_ray(tmp_path, smol):
    port, prompt = free_port(), list(tokenizer_of(smol).encode("The capital of France is a city that " * 4))
    with Service(tmp_path) as service:
        service.start(on_jax(smol, "smol"), flags=["--grpc-port", str(port)])
        assert service.model("smol")["replicas"][0]["workers"][0]["kernels"] == "jax"
        assert_matches_transformers(service, "smol", smol, prompt)
        asked = {
            "model": "smol",
            "messages": [{"role": "user", "content": "Is a heron a bird? Answer in JSON."}],
            "temperature": 0,
        }
        schema = {
            "type": "object",
            "properties": {"is_bird": {"type": "boolean"}},
            "required": ["is_bird"],
            "additionalProperties": False,
        }
        asked["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema},
        }
        chunks = list(service.client().chat.completions.create(**asked, stream=True))
        whole = service.client().chat.completions.create(**asked)
        assert (
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            == whole.choices[0].message.content
        )
        assert list(json.loads(whole.choices[0].message.content)) == ["is_bird"]
        assert whole.usage.prompt_tokens_details.cached_tokens >= 32
        calls = [({"text_content": {"text": "The capital of France is"}, "max_tokens": 8}, {})]
        client = [
            sys.executable,
            "-P",
            ROOT / "tests/support/jetstream_client.py",
            f"127.0.0.1:{port}",
            json.dumps(calls),
        ]
        assert "Paris" in json.loads(subprocess.check_output(client, timeout=240))["answers"][0]["text"]
