"""Starts Aviary and its peers.

Each starter takes an ExitStack that will stop it, the Setup and a Model, and returns its Contenders.
"""

import json
import os
import sys
from ctypes.util import find_library
from functools import partial

from benchmarks.features import models
from benchmarks.features.clients import ask_batch, ask_server, is_healthy, post
from benchmarks.features.contest import AVIARY, BATCH, HTTP, LLM, Contender, absent
from benchmarks.features.hosted.batches import RUN_BATCH
from benchmarks.features.hosted.replies import count_reply
from benchmarks.features.processes import Process
from benchmarks.features.run_setup import CORES, Unavailable
from tests.support.paths import ROOT
from tests.support.service import AVIARY as AVIARY_COMMAND
from tests.support.service import free_port

VLLM, LLAMA = "vLLM", "llama.cpp"


def _serve(running, setup, name, command, env=None):
    """Start a server on loopback, wait until it is healthy, and return its Process and its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [*command, "--host", "127.0.0.1", "--port", port]
    process = running.enter_context(Process(setup, name, command, env))
    process.wait_until(partial(is_healthy, f"{url}/health"))
    return process, url


def _host(running, setup, model, loader, *arguments, python=sys.executable, env=None):
    """Run a loader of the package `hosted` in a child, and return its Process and its functions' names."""
    command = [python, "-m", "benchmarks.features.hosted", loader, json.dumps(arguments, default=str)]
    name = f"{loader.partition('.')[2]}-{model.asked_as}"
    process = running.enter_context(Process(setup, name, command, env, is_piped=True))
    return process, process.receive()


def _calling(process, function):
    return lambda work: process.call(function, *work)


def serve_aviary(running, setup, *served):
    """Start the embedded server with these models, and return its Process and its URL."""
    command = [AVIARY_COMMAND, "run", "--embedded", "--state", setup.folder / "state"]
    command += [f"--model={models.model_file(setup, model)}" for model in served]
    process, url = _serve(running, setup, f"aviary-{served[0].asked_as}", command)
    process.wait_until(lambda: all(is_healthy(f"{url}/health/{model.name}") for model in served))
    return process, url


def aviary_server(running, setup, model):
    process, url = serve_aviary(running, setup, model)
    return [Contender(AVIARY, (HTTP,), partial(ask_server, url, model), process.turn)]


def aviary_llm(running, setup, model):
    adapter = models.ADAPTER if model.has_adapter else None
    process, _ = _host(running, setup, model, "llms.aviary_llm", models.model_file(setup, model), adapter)
    return [Contender(AVIARY, (LLM,), _calling(process, "answer"), process.turn)]


def aviary_batch(running, setup, model):
    process, _ = _host(running, setup, model, "batches.aviary_batch", models.model_file(setup, model))
    answer = partial(ask_batch, setup, partial(process.call, "run"), model)
    return [Contender(AVIARY, (BATCH,), answer, process.turn)]


def vllm_environment(setup, model):
    """Give vLLM every core, Intel's OpenMP, any tcmalloc, and zentorch, which it takes only on AMD."""
    home, cores = setup.peer_file("vllm"), sorted(os.sched_getaffinity(0))[:CORES]
    share = len(cores) // model.ranks
    by_rank = (",".join(map(str, cores[rank * share :][:share])) for rank in range(model.ranks))
    return {
        "PATH": f"{home}/bin:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}:{setup.peers / 'zentorch'}",
        "LD_PRELOAD": f"{home}/lib/libiomp5.so {find_library('tcmalloc_minimal') or ''}",
        "VLLM_CPU_OMP_THREADS_BIND": "|".join(by_rank),
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def vllm_settings(setup, model, is_eager):
    """Return vLLM's engine arguments. They are the same for each interface, which so share compiled code."""
    settings = {"model": models.checkpoint(setup, model), "served_model_name": model.name}
    settings |= {"dtype": "bfloat16", "tensor_parallel_size": model.ranks, "max_model_len": 2048}
    settings |= {"max_num_batched_tokens": 2048, "max_num_seqs": 128}
    if model.has_adapter:
        settings |= {"enable_lora": True, "max_lora_rank": models.ADAPTER_RANK}
    return settings | ({"enforce_eager": True} if is_eager or setup.is_quick else {})


def vllm_command(setup, model, command, is_eager=False):
    settings = vllm_settings(setup, model, is_eager)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
    if model.has_adapter:
        flags += ["--lora-modules", f"{models.ADAPTER}={models.adapter(setup, model)}"]
    return [setup.peer_file("vllm/bin/vllm"), command, *flags]


def _for_vllm(body):
    if "beam_width" not in body:
        return body
    others = {name: value for name, value in body.items() if name != "beam_width"}
    return others | {"use_beam_search": True, "n": body["beam_width"], "temperature": 0}


def vllm_server(running, setup, model):
    command = [*vllm_command(setup, model, "serve"), "--disable-uvicorn-access-log"]
    command += ["--middleware", "benchmarks.features.hosted.batches.VllmBatchRoute"]
    process, url = _serve(running, setup, f"vllm-{model.asked_as}", command, vllm_environment(setup, model))
    over_http = partial(ask_server, url, model, translate=_for_vllm)
    in_batch = partial(
        ask_batch, setup, lambda *files: post(url + RUN_BATCH, files), model, translate=_for_vllm
    )
    return [
        Contender(VLLM, (HTTP,), over_http, process.turn),
        Contender(VLLM, (BATCH,), in_batch, process.turn),
    ]


def vllm_llm(running, setup, model, is_eager=False):
    # With its engine in the same process, it starts sooner, and no second process polls for messages.
    env = vllm_environment(setup, model) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    adapter = models.adapter(setup, model) if model.has_adapter else None
    arguments, python = (vllm_settings(setup, model, is_eager), adapter), setup.peer_file("vllm/bin/python")
    process, _ = _host(running, setup, model, "llms.vllm_llm", *arguments, python=python, env=env)
    return [Contender(VLLM, (LLM,), _calling(process, "answer"), process.turn)]


def _for_llama(body):
    if "beam_width" in body:
        raise Unavailable("has no beam search")
    schema = {"json_schema": body["structured_outputs"]["json"]} if "structured_outputs" in body else {}
    return body | schema | {"top_k": 0, "top_p": 1, "min_p": 0}  # The others' defaults.


def _count_llama_reply(url, reply):
    """Count every choice's tokens. llama.cpp's usage has only the first's, and all are equally long."""
    counts = count_reply(url, reply)
    counts["output tokens"] *= len(reply["choices"])
    return counts


def llama_server(running, setup, model):
    command = [setup.peer_file("llama.cpp/build/bin/llama-server"), "--model", models.gguf(setup, model)]
    command += ["--threads", CORES, "--parallel", 16, "--ctx-size", 4096, "--flash-attn", "on"]
    command += ["--cache-ram", 0, "--ctx-checkpoints", 0]  # No prompt comes twice, so saving them only costs.
    if model.has_adapter:
        command += ["--lora", models.adapter_gguf(setup, model)]
    process, url = _serve(running, setup, f"llama-{model.asked_as}", command)
    answer = partial(ask_server, url, model, translate=_for_llama, count=_count_llama_reply)
    return [Contender(LLAMA, (HTTP,), answer, process.turn)]


def libraries(running, setup, model):
    python, arguments = setup.peer_file("libraries/bin/python"), (models.checkpoint(setup, model), CORES)
    process, names = _host(running, setup, model, f"libraries.{model.library}", *arguments, python=python)
    return [Contender(name, (HTTP, LLM, BATCH), _calling(process, name), process.turn) for name in names]


def start_all(running, setup, model):
    """Start Aviary's interfaces and the model's peers, and return them paused."""
    starters = [(AVIARY, (HTTP,), aviary_server), (AVIARY, (LLM,), aviary_llm)]
    if model != models.WHISPER:  # Batch jobs take no recordings.
        starters.append((AVIARY, (BATCH,), aviary_batch))
    if model.library:
        starters.append(("The libraries", (HTTP, LLM, BATCH), libraries))
    else:
        starters += [(VLLM, (HTTP, BATCH), vllm_server), (VLLM, (LLM,), vllm_llm)]
        if model.ranks == 1:
            starters.append((LLAMA, (HTTP,), llama_server))
    contenders = []
    for name, interfaces, start in starters:
        try:
            contenders += start(running, setup, model)
        except Exception as error:
            contenders.append(absent(name, interfaces, error))
        with contenders[-1].turn():
            pass  # It is paused after each turn.
    return contenders
