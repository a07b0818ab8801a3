"""Serves seeded checkpoints over HTTP with `--embedded`, on each runner, beside the bare engine.

python -m benchmarks.gpu_serving [SHAPE...]

Without a GPU it runs on CPUs, where the shape `tiny` shows that the script works.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from aviary.bench.measure import connect
from aviary.bench.workloads import Workload
from aviary.config.schema import ModelConfig
from aviary.engine.request import Job, Sampling
from aviary.engine.vllm.installation import VllmMissing, find_vllm
from benchmarks.engine import drive, open_engine
from benchmarks.gpu_shapes import CONTEXT, SHAPES, write_checkpoint

HAS_GPU = torch.cuda.is_available()
LOADS = [Workload(1, 3, (128, 128), (256, 256)), Workload(128, 384, (64, 512), (32, 256))]
WARM_UP = Workload(128, 128, (16, 256), (4, 16))
HTTP_TARGET = 0.9  # Of the bare engine's speed.


def model_file(folder, runner):
    policy = {"max_total_tokens": CONTEXT}
    return {
        "engine_config": {
            "model_id": "seeded",
            "hf_model_id": str(folder),
            "runner": runner,
            "scheduler": {"policy": policy},
        },
        "scaling_config": {"num_gpus_per_worker": int(HAS_GPU)},
        "deployment_config": {"max_ongoing_requests": 128},
    }


def in_own_process(function, *arguments):
    """Run it where its GPU memory is certain to be given back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def write_and_time_bare(name, folder):
    """Return the engine's output tokens a second, for each load."""
    write_checkpoint(name, folder, "cuda" if HAS_GPU else "cpu")
    torch.cuda.empty_cache()
    engine, tokenizer = open_engine(ModelConfig(**model_file(folder, "torch")))
    rates = []
    for seed, load in enumerate([WARM_UP, *LOADS]):
        settings = {"temperature": 0.7, "top_p": 0.95, "ignore_eos": True}
        jobs = [
            Job(prompt=tokenizer.encode(text), sampling=Sampling(max_tokens=length, seed=number, **settings))
            for number, (text, length) in enumerate(load.prompts(seed))
        ]
        seconds, outputs = drive(engine, jobs, load.clients)
        rates.append(sum(map(len, outputs)) / seconds)
    return rates[1:]


@contextmanager
def serving(folder, runner):
    """Yield the URL of a service that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", "from aviary.cli.main import app; app()", "run", "--embedded"]
    command += ["--model", json.dumps(model_file(folder, runner)), "--port", str(port)]
    with tempfile.TemporaryDirectory() as home:
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("AVIARY_API_KEY")
        }
        environment = inherited | {"AVIARY_CACHE": home, "XDG_DATA_HOME": home, "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as service:
            try:
                if not any("Aviary is ready" in line for line in service.stdout):
                    raise RuntimeError("The service did not start.")
                yield f"http://127.0.0.1:{port}"
            finally:
                service.terminate()
                service.communicate()


async def time_http(url):
    async with connect(url, None) as target:
        results = [await target.measure("seeded", load, seed) for seed, load in enumerate([WARM_UP, *LOADS])]
    if failure := next(filter(None, (result["first_failure"] for result in results)), None):
        raise RuntimeError(failure)
    return results[1:]


def measure(name, runners):
    with tempfile.TemporaryDirectory() as folder:
        bare = in_own_process(write_and_time_bare, name, Path(folder))
        for runner in runners:
            with serving(folder, runner) as url:
                results = asyncio.run(time_http(url))
            for result, own in zip(results, bare, strict=True):
                rate, target = (
                    result["output_tokens_per_s"],
                    f" (target {HTTP_TARGET:.0%})" * (runner == "torch"),
                )
                print(
                    f"{name} on {runner}, {result['clients']} at a time: {rate:,.0f} tokens/s, "
                    f"{rate / own:.0%} of our bare engine{target}, "
                    f"first token in {result['first_token_ms']['p50']:.0f} ms",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=[*SHAPES][:-1], help=", ".join(SHAPES))
    shapes, runners, failed = parser.parse_args().shapes, ["torch", "vllm"], []
    try:
        find_vllm()
    except VllmMissing as missing:
        print(f"Only Aviary's own engine is measured. {missing}", flush=True)
        runners.remove("vllm")
    for name in shapes:
        try:
            measure(name, runners)
        except Exception:  # The other shapes still have something to show.
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
