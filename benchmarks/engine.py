"""The engine alone, without Ray or HTTP, on a workload of `aviary bench`.

python benchmarks/engine.py HuggingFaceTB/SmolLM2-360M-Instruct chat
"""

import argparse
import time
from itertools import islice

from aviary.bench.workloads import WORKLOADS
from aviary.config.loader import load_models
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.loading import load_engine
from aviary.engine.request import Job, Sampling
from aviary.machine import usable_cores
from aviary.weights.fetch import fetch


def open_engine(config):
    folder = fetch(config.engine_config, weights=True)
    tokenizer = ModelTokenizer(folder)
    return load_engine(config, folder, tokenizer.vocabulary, threads=usable_cores()), tokenizer


def drive(engine, jobs, clients):
    """Keep `clients` jobs in the engine. Returns the seconds taken and each job's tokens."""
    unsent, outputs, free = enumerate(jobs), [[] for _ in jobs], clients
    start = time.perf_counter()
    while True:
        for key, job in islice(unsent, free):
            engine.add(key, engine.prepare(job))
        if not (engine.load().running or engine.load().queued):
            return time.perf_counter() - start, outputs
        free = 0
        for key, delta in engine.step():
            outputs[key] += delta.tokens
            free += delta.is_last


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    args = parser.parse_args()
    engine, tokenizer = open_engine(load_models([args.model])[0])
    settings = {"temperature": 0.7, "top_p": 0.95, "ignore_eos": True}
    for name in args.workloads:
        jobs = [
            Job(prompt=tokenizer.encode(text), sampling=Sampling(max_tokens=length, seed=seed, **settings))
            for seed, (text, length, _) in enumerate(WORKLOADS[name].prompts(None))
        ]
        seconds, outputs = drive(engine, jobs, WORKLOADS[name].clients)
        output, prompt = sum(map(len, outputs)) / seconds, sum(len(job.prompt) for job in jobs) / seconds
        print(f"{name}: {output:.1f} output tokens/s, {prompt:.1f} prompt tokens/s", flush=True)


if __name__ == "__main__":
    main()
