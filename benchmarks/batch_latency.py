"""A live request's time to first token, with no batch and while /v1/batches keeps the engine full.

PYTHONPATH=. python benchmarks/batch_latency.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from aviary.bench.workloads import WORKLOADS
from tests.support.batches import jsonl, submit
from tests.support.service import Service, eventually


def chat_requests(model, count):
    """Yield a batch's rows, with the prompts and lengths of the `chat` workload."""
    settings = {"model": model, "temperature": 0.7, "top_p": 0.95, "ignore_eos": True}
    for seed, (text, length, _) in enumerate(replace(WORKLOADS["chat"], requests=count).prompts(0)):
        body = {"prompt": text, "max_tokens": length, "seed": seed, **settings}
        yield {"custom_id": str(seed), "method": "POST", "url": "/v1/completions", "body": body}


def first_token_ms(client, model, count, seed):
    """One request at a time, each at a random moment and with a prompt that no cache has."""
    times = []
    for text, *_ in replace(WORKLOADS["chat"], requests=count).prompts(seed):
        time.sleep(random.uniform(0.1, 0.5))
        began = time.perf_counter()
        with client.completions.create(model=model, prompt=text, max_tokens=4, stream=True) as stream:
            next(stream)
            times.append((time.perf_counter() - began) * 1e3)
            list(stream)
    return statistics.median(times), statistics.quantiles(times, n=10)[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder)) as service:
        client = service.start(args.model, flags=["--state", folder]).client()
        model = client.models.list().data[0].id
        first_token_ms(client, model, 3, seed=1)
        idle = first_token_ms(client, model, args.requests, seed=2)
        batch = submit(client, jsonl(chat_requests(model, 20_000)))
        before = eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed, 300)
        busy = first_token_ms(client, model, args.requests, seed=3)
        batch = client.batches.retrieve(batch.id)
    assert batch.status == "in_progress", "The batch ended too soon. Use a larger model."
    print(f"The batch finished {batch.request_counts.completed - before} rows meanwhile.")
    for name, alone, beside in zip(("median", "90th percentile"), idle, busy, strict=True):
        print(f"{name}: {alone:.0f} ms with no batch, {beside:.0f} ms beside one: {beside / alone:.2f}x")


if __name__ == "__main__":
    main()
