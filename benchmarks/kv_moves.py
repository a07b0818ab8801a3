"""What moving KV blocks gains: streams' gaps with prefill apart, and a first token from the disk tier.

PYTHONPATH=. python benchmarks/kv_moves.py HuggingFaceTB/SmolLM2-360M-Instruct [apart] [disk]
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from tests.support.engines import model_file
from tests.support.service import Service

PROMPT_TOKENS, STREAMS, PROMPTS = 4000, 4, 4


def prompt(seed, length=PROMPT_TOKENS):
    return random.Random(seed).choices(range(100, 30_000), k=length)


def ask(service, tokens, count, **options):
    return service.client().completions.create(
        model="m", prompt=tokens, max_tokens=count, seed=1, extra_body={"ignore_eos": True}, **options
    )


def gaps_beside_long_prompts(service):
    is_over = threading.Event()

    def stream(seed):
        times = []
        with ask(service, prompt(seed, 16), 7000, stream=True) as chunks:
            for _ in chunks:
                times.append(time.perf_counter())
                if is_over.is_set():
                    break
        return times

    ask(service, prompt(99, 300), 1)
    with ThreadPoolExecutor(STREAMS) as threads:
        streams = [threads.submit(stream, seed) for seed in range(STREAMS)]
        time.sleep(2)
        began = time.perf_counter()
        for seed in range(PROMPTS):
            ask(service, prompt(10 + seed), 1)
        seconds = time.perf_counter() - began
        is_over.set()
    gaps = [b - a for each in streams for a, b in pairwise(each.result()) if b > began]
    return statistics.quantiles(gaps, n=100)[98], len(gaps) / seconds, PROMPTS * PROMPT_TOKENS / seconds


def compare_prefill(model, folder):
    one_core = {"num_cpus_per_worker": 1}
    cases = {
        "together, one core": one_core,
        "together, two cores": {},
        "apart, one core each": one_core | {"prefill": {}},
    }
    for name, scaling in cases.items():
        with Service(folder) as service:
            service.start(model_file(model, "m", scaling=scaling), flags=["--embedded"])
            gap, chunks, prompt_tokens = gaps_beside_long_prompts(service)
        print(
            f"{name}: p99 gap {gap * 1e3:.0f} ms, {chunks:.0f} chunks/s, {prompt_tokens:.0f} prompt tokens/s",
            flush=True,
        )


def compare_disk(model, folder):
    def first_token(seed):
        began = time.perf_counter()
        chunks = ask(service, prompt(seed), 16, stream=True)
        first, seconds = next(chunks), time.perf_counter() - began
        return seconds, "".join(chunk.choices[0].text for chunk in (first, *chunks))

    file = model_file(
        model, "m", policy={"max_batch_total_tokens": 4096}, scheduler={"cache_tiers": {"disk_gb": 4}}
    )
    with Service(folder) as service:
        service.start(file, flags=["--embedded"])
        computed = [first_token(seed) for seed in range(3)]  # Each evicts the one before.
        restored = [first_token(seed) for seed in range(3)]
    slow, quick = (statistics.median(seconds for seconds, _ in each) for each in (computed, restored))
    is_same = [text for _, text in computed] == [text for _, text in restored]
    print(
        f"prefill {slow:.2f} s, disk {quick:.2f} s: {slow / quick:.1f} times sooner. The same text: {is_same}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", default=["apart", "disk"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            {"apart": compare_prefill, "disk": compare_disk}[part](args.model, Path(folder))
