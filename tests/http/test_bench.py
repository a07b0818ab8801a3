import gzip
import json

import pytest

from aviary.bench.traces import read_traces
from aviary.bench.workloads import WORKLOADS
from aviary.errors import InvalidRequest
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


def test_recorded_conversations_are_replayed_with_their_shared_prefixes(service, tmp_path):
    hashed = [{"hash_ids": ids, "out": 16, "think_time": 900} for ids in ([1, 2, 3], [1, 2, 3, 4], [1, 2, 5])]
    (tmp_path / "a.json.gz").write_bytes(
        gzip.compress(json.dumps({"block_size": 64, "requests": hashed}).encode())
    )
    said = ["The heron stood in the water. " * 5, "Go on."]
    rows = [{"timestamp": at, "input": "".join(said[: at + 1]), "output": "It waited."} for at in (1, 0)]
    (tmp_path / "b.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-16")
    options = "--url", service.url, "--model", "tiny", "--trace", str(tmp_path), "--longest-pause-s", "0.01"
    [run] = service.report("bench", *options, "--shrink", "4")["runs"]
    assert (run["clients"], run["requests"], run["failed"]) == (2, 5, 0)
    assert 0.4 < run["cached_tokens"] / run["prompt_tokens"] < 0.6


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", b'{"requests": []}', "not a trace.*block_size"),
        ("a.json", b'{"block_size": 64, "requests": []}', "has no requests"),
        ("a.jsonl", b'{"input": 1}', "not a trace"),
        ("a.json.gz", gzip.compress(b"{}")[:-9], "cannot be read"),
        ("a.txt", b"", "has no files"),
    ],
    ids=["no-size", "empty", "wrong-type", "cut-short", "no-files"],
)
def test_a_bad_trace_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=f"{tmp_path.name}.* {words}"):
        read_traces([tmp_path])
