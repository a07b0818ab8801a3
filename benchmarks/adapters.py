"""Adapters on demand from a real S3 server: whether each answers as PEFT does, and what a cold one costs.

PYTHONPATH=. python benchmarks/adapters.py [answers] [cold]

`answers` asks each of 1,000 adapters of a tiny model once, among 2,000 more requests of Zipf popularity, with
room for 16. `cold` times first tokens of SmolLM2-135M with adapters of rank 8, alone and beside a stream.
It needs SeaweedFS's `weed` on the PATH.
"""

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file, save

from tests.support import s3
from tests.support.adapters import make_adapter
from tests.support.checkpoints import SMOL, download, make_tiny
from tests.support.engines import model_file, reference_model
from tests.support.service import Service

ADAPTERS, POPULAR_REQUESTS, CLIENTS, COLD_ADAPTERS = 1000, 2000, 24, 16
PROMPT = list(range(20, 60))


def upload_variants(client, prefix, template, count):
    """Upload adapters with the template's shapes and weights of their own, and yield each one's tensors."""
    shapes = {name: each.shape for name, each in load_file(template / "adapter_model.safetensors").items()}
    for number in range(count):
        torch.manual_seed(number)
        tensors = {name: torch.randn(shape) * 0.03 for name, shape in shapes.items()}
        files = {"adapter_config.json": (template / "adapter_config.json").read_bytes()}
        for name, content in (files | {"adapter_model.safetensors": save(tensors)}).items():
            client.put_object(Bucket="private", Key=f"{prefix}/a{number}/{name}", Body=content)
        yield tensors


def check_answers(folder, client, env):
    base = make_tiny(folder / "tiny")
    template = make_adapter(folder / "tiny-adapter", base, r=8)
    peft, expected = PeftModel.from_pretrained(reference_model(base), template), []
    for tensors in upload_variants(client, "tiny", template, ADAPTERS):
        own = {name.replace(".weight", ".default.weight"): tensor for name, tensor in tensors.items()}
        assert not peft.load_state_dict(own, strict=False).unexpected_keys
        with torch.no_grad():
            logprobs = peft(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
        expected.append(logprobs[range(len(PROMPT) - 1), PROMPT[1:]])
    chance = random.Random(0)
    order = chance.choices(range(ADAPTERS), [1 / (rank + 1) for rank in range(ADAPTERS)], k=POPULAR_REQUESTS)
    chance.shuffle(order := [*order, *range(ADAPTERS)])
    model = model_file(base, "owl", init={"dtype": "float32"}, lora_source="s3://private/tiny", max_loras=16)
    with (
        Service(folder, env).start(model, flags=["--embedded"]) as service,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        api = service.api()

        def error_of(number):
            [choice] = api.complete(PROMPT, model=f"owl:a{number}", max_tokens=0, echo=True, logprobs=0)[
                "choices"
            ]
            return float(
                (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected[number]).abs().max()
            )

        began, errors = time.monotonic(), list(threads.map(error_of, order))
        seconds, restarts = time.monotonic() - began, service.replicas("owl")[0]["restarts"]
    distances = torch.cdist(torch.stack(expected), torch.stack(expected), p=torch.inf).fill_diagonal_(
        torch.inf
    )
    print(f"{len(order)} requests to {len(set(order))} adapters in {seconds:.0f} s, with {restarts} restarts")
    print(f"largest error of a logprob {max(errors):.1e}; the closest two differ by {distances.min():.2f}")


def first_token_s(api, model):
    body, began = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": str(time.time())}, time.monotonic()
    api.post("/v1/completions", model=model, **body)
    return time.monotonic() - began


def gaps_beside(api, model, work):
    """Return what `work` does, and the times between a stream's tokens meanwhile."""
    times, is_over = [], threading.Event()

    def listen():
        body = {"model": model, "prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True, "logprobs": 0}
        for line in api.lines("/v1/completions", **body):
            assert "error" not in json.loads(line.removeprefix("data: "))
            times.append(time.monotonic())
            if is_over.is_set():
                return

    (thread := threading.Thread(target=listen)).start()
    time.sleep(0.5)
    result = work()
    is_over.set()
    thread.join()
    return result, [later - earlier for earlier, later in pairwise(times)]


def describe(seconds):
    return f"{statistics.median(seconds):.3f} s, at worst {max(seconds):.3f} s"


def time_cold(folder, client, env):
    template = make_adapter(folder / "smol-adapter", smol := download(SMOL), r=8)
    for _ in upload_variants(client, "smol", template, COLD_ADAPTERS + 1):
        pass
    with Service(folder, env).start(
        model_file(smol, "smol", lora_source="s3://private/smol"), flags=["--embedded"]
    ) as service:
        api, half = service.api(), COLD_ADAPTERS // 2
        print(f"the replica's first adapter: {first_token_s(api, f'smol:a{COLD_ADAPTERS}'):.3f} s")

        def first_tokens(numbers):
            return [first_token_s(api, f"smol:a{number}") for number in numbers]

        for state in ("cold", "warm"):
            waits = first_tokens(range(half))
            print(f"{state}, alone: first token {describe(waits)}")
        for state in ("cold", "warm"):
            waits, gaps = gaps_beside(api, "smol:a0", lambda: first_tokens(range(half, 2 * half)))
            print(f"{state}, beside a stream: first token {describe(waits)}; its gaps {describe(gaps)}")


if __name__ == "__main__":
    parts = {"answers": check_answers, "cold": time_cold}
    port, client = s3.shared_s3()
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as name:
            parts[part](Path(name), client, s3.CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"})
