"""A gateway's CPU time for a request and for a streamed token, beside LiteLLM's proxy.

PYTHONPATH=. python benchmarks/gateway.py [LITELLM]

LITELLM is the `litellm` command of an environment with `litellm[proxy]`. Both read the same config.yaml,
check a key, and take turns in front of one scripted upstream, which sends each token by itself.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import httpx
import psutil
import yaml

from tests.support.local import entered
from tests.support.service import AVIARY, eventually, free_port
from tests.support.upstream import WORDS, Upstream, chunk, saying, streaming

ROUNDS, CLIENTS, REQUESTS, TOKENS, PAUSE_S = 3, 8, 240, 400, 0.01
KEY = "sk-benchmark-4f9c1d7e2b6a"
ENVELOPE = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "long"}
HELLO = [{"role": "user", "content": "When do owls hunt?"}]
HISTORY = [
    {"role": role, "content": "Owls hunt at night. " * 50} for role in ("user", "assistant") * 50
] + HELLO
# The requests, what each is counted as, and their body.
WORK = {
    "a short chat": (REQUESTS, 1, {"model": "short", "messages": HELLO}),
    "a chat of 100 kB": (REQUESTS // 4, 1, {"model": "short", "messages": HISTORY}),
    "a streamed token": (CLIENTS, TOKENS, {"model": "long", "messages": HELLO, "stream": True}),
}


def write_config(path, upstream):
    parameters = {"api_base": f"{upstream.url}/v1", "api_key": "sk-upstream"}
    parameters |= {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6}
    models = [
        {"model_name": name, "litellm_params": {"model": f"openai/{name}"} | parameters}
        for name in ("short", "long")
    ]
    path.write_text(yaml.safe_dump({"model_list": models, "general_settings": {"master_key": KEY}}))


def start(command, folder, cleanup):
    """Return a gateway's process, its URL, and the seconds until it answered."""
    env = os.environ | {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "AVIARY_CACHE": folder,
        "XDG_DATA_HOME": folder,
    }
    url, began = f"http://127.0.0.1:{(port := free_port())}", time.monotonic()
    flags = ["--config", f"{folder}/config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    process = cleanup.enter_context(subprocess.Popen([*command, *flags], env=env, stdout=subprocess.DEVNULL))
    cleanup.callback(process.terminate)

    def answers():
        with suppress(httpx.TransportError):
            return http.post(f"{url}/v1/chat/completions", json=WORK["a short chat"][2]).is_success

    with httpx.Client(headers={"authorization": f"Bearer {KEY}"}, trust_env=False) as http:
        eventually(answers, 120, 0.02)
    return psutil.Process(process.pid), url, time.monotonic() - began


async def ask(url, requests, body):
    left = list(range(requests))

    async def client(http):
        while left:
            left.pop()
            async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
                content = await response.text()
                assert content.count(" owl") == TOKENS if body.get("stream") else "".join(WORDS) in content

    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {KEY}"}) as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))


def measure(process, url, requests, units, body):
    """Return the CPU's milliseconds for each unit, with the bookkeeping that follows the answers."""

    def cpu_seconds():
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))

    before = cpu_seconds()
    asyncio.run(ask(url, requests, body))
    time.sleep(0.5)
    return (cpu_seconds() - before) * 1000 / requests / units


def main():
    commands = {"Aviary": [AVIARY, "run", "--embedded"]} | ({"LiteLLM": sys.argv[1:]} if sys.argv[1:] else {})
    with (
        tempfile.TemporaryDirectory() as folder,
        entered(Upstream().listening()) as upstream,
        ExitStack() as cleanup,
    ):
        usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": TOKENS}}
        words = [chunk(content=f" owl{number}") for number in range(TOKENS)]  # LiteLLM stops at repeats.
        events = [chunk(role="assistant"), *words, chunk("stop"), usage]
        upstream.scripts["short"] = saying()
        upstream.scripts["long"] = streaming(*(ENVELOPE | each for each in events), "[DONE]", pause_s=PAUSE_S)
        write_config(Path(folder, "config.yaml"), upstream)
        gateways = {name: start(command, folder, cleanup) for name, command in commands.items()}
        print(
            "start to first answer:", ", ".join(f"{name} {each[2]:.1f} s" for name, each in gateways.items())
        )
        for what, work in WORK.items():
            rounds = [[measure(*each[:2], *work) for each in gateways.values()] for _ in range(ROUNDS)]
            medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
            figures = ", ".join(f"{name} {ms:.3f} ms" for name, ms in zip(gateways, medians, strict=True))
            print(
                f"{what}: {figures}" + (f", ratio {medians[0] / medians[1]:.2f}" if medians[1:] else ""),
                flush=True,
            )


if __name__ == "__main__":
    main()
