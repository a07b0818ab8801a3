"""Starts, wakes and failover with SmolLM2-360M, and a crowd over 30 tiny models with room for five.

PYTHONPATH=. python benchmarks/on_demand.py [--embedded] [starts] [crowd]
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.checkpoints import make_tiny
from tests.support.engines import job, make_engine, model_file, run
from tests.support.service import Service
from tests.support.streams import stream

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = [word for word in sys.argv[1:] if word.startswith("--")]
PROMPT, REQUESTS, MODELS, CLIENTS = list(range(20, 30)), 2000, 30, 4
BARE_IMPORTS = "import torch, fastapi, uvicorn; from transformers import AutoTokenizer"
BARE_SERVE = """
from aviary.cluster.connection import PrivateCluster
cluster = PrivateCluster()
with cluster.running(None, {"CPU": 2, "memory": 1e9}):
    from ray import serve
    serve.start("Disabled")
    serve.run(serve.deployment(name="bare")(lambda: 0).bind(), route_prefix=None)
    print("ready", flush=True)
    cluster.close()
"""


@contextmanager
def running(folder, *models, flags=()):
    """Yields the service, and the seconds until it was ready."""
    with Service(Path(folder)) as service:
        began = time.monotonic()
        yield service.start(*models, flags=[*FLAGS, *flags]), time.monotonic() - began


def gigabytes(service):
    """A page that several processes share counts once."""
    total = 0
    for process in service.processes():
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9


def first_token(api, model):
    began, text, seconds = time.monotonic(), "", None
    for line in api.lines(
        "/v1/completions", model=model, prompt=PROMPT, max_tokens=6, temperature=0, ignore_eos=True
    ):
        if line.startswith("data: {"):
            seconds, text = (
                seconds or time.monotonic() - began,
                text + json.loads(line[6:])["choices"][0]["text"],
            )
    return seconds, text


def bare_seconds():
    began, code = time.monotonic(), f"{BARE_IMPORTS}; print()" if "--embedded" in FLAGS else BARE_SERVE
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as bare:
        assert bare.stdout.readline()
        return time.monotonic() - began


def starts(folder):
    figures, files = {}, [model_file(MODEL, f"m{number}") for number in range(100)]
    with running(folder, files[0]) as (service, figures["first_run_s"]):
        time.sleep(3)  # The packed weights are being written.
    with running(folder, files[0]) as (service, figures["second_run_s"]):
        pauses = []
        for _ in range(3):
            pid = service.replicas("m0")[0]["workers"][0]["pid"]
            killed = stream(
                service.client(), "m0", max_tokens=30, disturb=lambda pid=pid: os.kill(pid, signal.SIGKILL)
            )
            pauses.append(killed.pause_s)
        figures["failover_pause_s"] = statistics.median(pauses)
    figures["bare_s"] = bare_seconds()
    with running(folder, files[0], flags=["--on-demand"]) as (service, figures["one_on_demand_s"]):
        pass
    with running(folder, *files, flags=["--on-demand", "--on-demand-gb", "1.5"]) as (
        service,
        figures["hundred_s"],
    ):
        time.sleep(6)
        figures["idle_gb"], api = gigabytes(service), service.api()
        figures["wake_s"] = statistics.median(first_token(api, f"m{number}")[0] for number in range(7))
    return figures


def crowd(folder):
    folders = {f"m{seed}": make_tiny(Path(folder) / str(seed), seed=seed) for seed in range(MODELS)}
    expected = {
        name: run(make_engine(each), job(PROMPT, 6, temperature=0))[0].text for name, each in folders.items()
    }
    names = random.Random(0).choices(list(folders), [1 / rank for rank in range(1, MODELS + 1)], k=REQUESTS)
    files, peaks, ended = [model_file(each, name) for name, each in folders.items()], [], threading.Event()
    with running(folder, *files, flags=["--on-demand", "--on-demand-gb", "1.6"]) as (service, _):

        def watch():
            while not ended.wait(2):
                with suppress(psutil.Error):
                    forks = sum("launchers.forker" in str(each.cmdline()) for each in service.processes())
                    peaks.append((forks - 1, gigabytes(service)))

        time.sleep(5)
        idle, api, began = gigabytes(service), service.api(), time.monotonic()
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            pool.submit(watch)
            try:
                answers = list(pool.map(lambda name: first_token(api, name), names))
            finally:
                ended.set()
    cuts = statistics.quantiles([seconds for seconds, _ in answers], n=100)
    return {
        "seconds": time.monotonic() - began,
        "wrong": sum(text != expected[name] for name, (_, text) in zip(names, answers, strict=True)),
        "distinct_answers": len(set(expected.values())),
        "first_token_p50_s": cuts[49],
        "first_token_p90_s": cuts[89],
        "first_token_p99_s": cuts[98],
        "most_workers": max(workers for workers, _ in peaks),
        "most_gb_above_idle": max(size for _, size in peaks) - idle,
    }


if __name__ == "__main__":
    for measure in [each for each in (starts, crowd) if each.__name__ in sys.argv] or (starts, crowd):
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({name: round(value, 2) for name, value in measure(scratch).items()}), flush=True)
