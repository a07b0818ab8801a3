"""`aviary batch` against the bare engine, on the same rows: the prompts and lengths of the `chat` workload.

python benchmarks/batch.py HuggingFaceTB/SmolLM2-135M-Instruct --seconds 150
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

SETTINGS = {"temperature": 0.7, "top_p": 0.95, "ignore_eos": True}


def chat_requests(model, count):
    from aviary.bench.workloads import WORKLOADS

    for seed, (text, length, _) in enumerate(replace(WORKLOADS["chat"], requests=count).prompts(0)):
        body = {"model": model, "prompt": text, "max_tokens": length, "seed": seed, **SETTINGS}
        yield {"custom_id": str(seed), "method": "POST", "url": "/v1/completions", "body": body}


def batch_command(model, folder, requests):
    (folder / "in.jsonl").write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    files = ["--input", folder / "in.jsonl", "--output", folder / "out.jsonl"]
    return [sys.executable, "-m", "aviary.cli", "batch", "--model", model, *files, "--restart", "--json"]


def run_bare(model, seconds):
    """Take rows for so long, and finish them. Tokenizing is not timed."""
    began = time.perf_counter()
    from engine import open_engine

    from aviary.config.loader import load_models
    from aviary.engine.request import Job, Sampling

    config = load_models([model])[0]
    engine, tokenizer = open_engine(config)
    loading_s, generating_s, taken, tokens = time.perf_counter() - began, 0, [], 0
    requests = chat_requests(config.model_id, 20_000)
    while True:
        room = 2 * engine.limits.max_sequences - engine.load().running - engine.load().queued
        for request in islice(requests, room if generating_s < seconds else 0):
            body = request["body"]
            sampling = Sampling(max_tokens=body["max_tokens"], seed=body["seed"], **SETTINGS)
            engine.add(
                len(taken), engine.prepare(Job(prompt=tokenizer.encode(body["prompt"]), sampling=sampling))
            )
            taken.append(request)
        if not (engine.load().running or engine.load().queued):
            return taken, tokens, loading_s, generating_s
        began = time.perf_counter()
        tokens += sum(len(delta.tokens) for _, delta in engine.step())
        generating_s += time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=150, help="about how long the bare engine runs")
    args = parser.parse_args()
    requests, tokens, loading_s, bare_s = run_bare(args.model, args.seconds)
    with tempfile.TemporaryDirectory() as folder:
        command, began = batch_command(args.model, Path(folder), requests), time.perf_counter()
        summary = json.loads(subprocess.check_output(command))
        whole_s = time.perf_counter() - began
    assert (summary["output_tokens"], summary["failed_rows"]) == (tokens, 0), summary
    print(f"{len(requests):,} rows, {tokens:,} output tokens")
    for name, bare, batch in [
        ("while generating", bare_s, summary["generating_seconds"]),
        ("from start to end", loading_s + bare_s, whole_s),
    ]:
        rates = (
            f"bare {tokens / bare:.1f} tokens/s ({bare:.0f} s), batch {tokens / batch:.1f} ({batch:.0f} s)"
        )
        print(f"{name}: {rates}: {bare / batch:.1%}")


if __name__ == "__main__":
    main()
