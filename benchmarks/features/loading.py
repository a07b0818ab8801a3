"""Times a model's loading: from a program's start to its first token, with its files in the page cache."""

import time
from contextlib import ExitStack, suppress
from functools import partial

from benchmarks.features import contenders, models
from benchmarks.features.catalog import SAMPLED, completions
from benchmarks.features.clients import ask_batch
from benchmarks.features.contenders import AVIARY_COMMAND, LLAMA, VLLM
from benchmarks.features.contest import AVIARY, BATCH, HTTP, LLM, Contender, make_rows, take_turns
from benchmarks.features.processes import run_command
from benchmarks.features.run_setup import Unavailable

_PACKING_S = 3  # After a first start, Aviary writes its packed weights in the background.


def _starting(name, interface, start, setup, model):
    """Return a contender that starts anew for each answer. Stopping it is not timed."""
    running = ExitStack()
    return Contender(
        name, (interface,), lambda work: start(running, setup, model)[0].answer(work), lambda: running
    )


def _aviary_batch(setup, model, source, target):
    command = [
        AVIARY_COMMAND,
        "batch",
        "--model",
        models.model_file(setup, model),
        "--restart",
        "--overwrite",
    ]
    run_command(setup, "aviary-batch", [*command, "--input", source, "--output", target])


def _vllm_batch(setup, model, source, target):
    command = [*contenders.vllm_command(setup, model, "run-batch", is_eager=True), "-i", source, "-o", target]
    run_command(setup, "vllm-batch", command, contenders.vllm_environment(setup, model))


def _convert_weights(setup, model):
    """Give Aviary its packed weights and llama.cpp its GGUF file, as any start but the first finds them."""
    with ExitStack() as running:
        contenders.serve_aviary(running, setup, model)
        time.sleep(_PACKING_S)
    with suppress(Unavailable):  # Its row will say why.
        models.gguf(setup, model).read_bytes()


def measure(setup, inputs):
    for model in [models.SMOL] if setup.is_quick else [models.SMOL, models.LARGER]:
        _convert_weights(setup, model)
        # vLLM starts soonest if it compiles nothing. Even so, its server is no match for llama.cpp's.
        starts = [
            _starting(AVIARY, HTTP, contenders.aviary_server, setup, model),
            _starting(LLAMA, HTTP, contenders.llama_server, setup, model),
            _starting(AVIARY, LLM, contenders.aviary_llm, setup, model),
            _starting(VLLM, LLM, partial(contenders.vllm_llm, is_eager=True), setup, model),
            Contender(
                AVIARY, (BATCH,), partial(ask_batch, setup, partial(_aviary_batch, setup, model), model)
            ),
            Contender(VLLM, (BATCH,), partial(ask_batch, setup, partial(_vllm_batch, setup, model), model)),
        ]
        entries = take_turns(starts, partial(completions, inputs, 1, 32, 1, **SAMPLED), setup.seconds)
        yield from make_rows("loading", model.repo.partition("/")[2], entries)
