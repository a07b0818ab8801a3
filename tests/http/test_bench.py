import pytest

from aviary.bench.workloads import WORKLOADS
from tests.support.engines import tokenizer_of
from tests.support.service import free_port


def test_a_sweep_is_reported_as_json_and_as_a_table(service):
    options = [
        "bench",
        "--url",
        f"{service.url}/v1/",
        "--model",
        "slow",
        "--output-tokens",
        "10",
        "--prompt-tokens",
        "4-8",
    ]
    runs = service.report(*options, "--concurrency", "1,2")["runs"]
    assert [(run["clients"], run["requests"], run["failed"]) for run in runs] == [(1, 4, 0), (2, 4, 0)]
    for run in runs:
        assert run["output_tokens_per_s"] * run["seconds"] == pytest.approx(40, rel=0.05)
        assert run["first_token_ms"]["p99"] >= run["first_token_ms"]["p50"] >= 20  # A step takes that long.
    assert "Between chunks" in service.command(*options, "--concurrency", "1")
    assert "429" in service.command(*options, "--concurrency", "20", status=1)


def test_mistakes_are_one_message(service):
    assert "No server answers" in service.command("bench", "--url", f"127.0.0.1:{free_port()}", status=1)
    assert "Choose a model" in service.command("bench", "--url", service.url, status=1)
    assert "--concurrency takes numbers" in service.command("bench", "--concurrency", "1;4", status=1)


def test_prompts_have_the_lengths_that_a_workload_states(smol):
    lengths = [len(tokenizer_of(smol).encode(prompt.text)) for prompt in WORKLOADS["prefix"].prompts(0)]
    assert 768 + 16 <= min(lengths) < max(lengths) <= 768 + 32
