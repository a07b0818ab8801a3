"""CPU time outside the worker, with a tiny model on Ray.

PYTHONPATH=. python benchmarks/front_door.py [OTHER_PYTHON]

With the Python of another installation, the two services take turns, and the ratios are printed.
"""

import asyncio
import json
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import aiohttp
import psutil

from tests.support import service as services
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file

ROUNDS, CHATS, STREAMS, TOKENS, IDLE_S = 3, 600, 256, 200, 8
OWN_CODE = {
    "PYTHONPATH": ""
}  # Or the other installation would import this one, as it would from this folder.
UNITS = {
    "chat": "ms a one-token chat",
    "stream": "ms for 1,000 tokens",
    "idle": "cores",
}


def cpu_seconds(service):
    seconds = Counter()
    for process in service.processes():
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            title = "ray::Worker" if "launchers.forker" in title else title
            kind = next(
                (
                    each
                    for each in ("Worker", "router", "model", "Proxy", "Controller", "Coordinator")
                    if title.startswith("ray::") and each in title
                ),
                process.name(),
            )
            seconds[kind] += sum(process.cpu_times()[:2])
    del seconds["Worker"]
    return seconds


async def ask(url, clients, requests, **body):
    body = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Name a bird."}],
        "ignore_eos": True,
    } | body
    left = list(range(requests))

    async def client(http):
        while left:
            left.pop()
            async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
                content = await response.read()
                assert b'"finish_reason":"length"' in content, content

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))


def measure_service(python, model):
    services.AVIARY = str(Path(python).absolute().with_name("aviary"))
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        services.Service(Path(folder), OWN_CODE) as service,
    ):
        url = service.start(model).url
        asyncio.run(ask(url, 4, 40, max_tokens=4))
        work = {
            "chat": (lambda: ask(url, 8, CHATS, max_tokens=1), 1000 / CHATS),
            "stream": (
                lambda: ask(url, STREAMS, STREAMS, max_tokens=TOKENS, stream=True),
                1e6 / STREAMS / TOKENS,
            ),
            "idle": (lambda: asyncio.sleep(IDLE_S), 1 / IDLE_S),
        }
        figures = {}
        for name, (start, scale) in work.items():
            rounds = []
            for _ in range(ROUNDS):
                before = cpu_seconds(service)
                asyncio.run(start())
                rounds.append(cpu_seconds(service) - before)
            figures[name] = statistics.median(each.total() for each in rounds) * scale
            parts = {
                kind: round(seconds * scale / ROUNDS, 3)
                for kind, seconds in sum(rounds, Counter()).most_common()
            }
            print(python, name, json.dumps(parts), file=sys.stderr)
    return figures


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = model_file(make_tiny(Path(folder)), deployment={"max_ongoing_requests": STREAMS})
        ours, *others = [measure_service(python, model) for python in [sys.executable, *sys.argv[1:2]]]
    for name, unit in UNITS.items():
        beside = "".join(f", against {other[name]:.3g}: {ours[name] / other[name]:.3f}" for other in others)
        print(f"{name}: {ours[name]:.3g} {unit}{beside}")


if __name__ == "__main__":
    main()
