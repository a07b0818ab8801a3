"""The engine on a GPU, with random weights of Llama-3.1-8B's shape, beside a compiled decoder.

python -m benchmarks.gpu
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from triton.testing import do_bench

from aviary.config.schema import ModelConfig
from aviary.engine.loading import load_engine
from aviary.engine.request import Job, Sampling
from aviary.engine.vocabulary import Vocabulary
from aviary.kernels.gpu.kernels import TritonKernels
from aviary.kernels.gpu.products import multiply
from benchmarks.engine import drive
from benchmarks.gpu_baseline import time_steps
from benchmarks.gpu_shapes import shape_config
from tests.support.tensors import random_blocks

CONFIG = shape_config("Llama-3.1-8B", context=32768)
SAMPLING = {"temperature": 0.7, "top_p": 0.95}
# Sequences, and the tokens before their first.
DECODING = [(1, 128), (1, 16384), (16, 512), (64, 512), (256, 512)]
STEPS = 64
PREFILL = (8, 2048)
BANDWIDTH_TARGETS = {(1, 128): 0.8, (256, 512): 0.62}  # In bfloat16.
INT4_TARGET = 1.7  # Times bfloat16's speed, for one sequence.
FORMATS = {"FP4": ("fp4", 4, 16, False), "FP8": ("fp8", 8, 128, False)}
PRECISIONS = ["compiled", "bfloat16", "fp8", "int4"]

_prompts = random.Random(0)


def seconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def memory_bandwidth():
    """In bytes a second, read and written, of a large copy."""
    source, target = torch.randn((2, 1 << 29), device="cuda")
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source)) for _ in range(10))


def prompt(length):
    return tuple(_prompts.choices(range(3, CONFIG.vocab_size), k=length))


def job(length, outputs):
    sampling = Sampling(max_tokens=outputs, seed=_prompts.getrandbits(32), ignore_eos=True, **SAMPLING)
    return Job(prompt=prompt(length), sampling=sampling)


def time_transformers(model):
    """Return the seconds of each decoding step, and of the prefill."""

    torch.backends.cuda.enable_cudnn_sdp(False)  # It makes a new plan for each length, at every step.

    def generate(sequences, length, outputs):
        tokens = torch.tensor([prompt(length) for _ in range(sequences)], device="cuda")
        options = {"max_new_tokens": outputs, "do_sample": True, "top_k": 0, "eos_token_id": None} | SAMPLING
        clock = []  # A stopping criterion is called once for each token.
        never = torch.zeros(sequences, dtype=torch.bool, device="cuda")
        note = [lambda *_, **__: torch.cuda.synchronize() or clock.append(time.perf_counter()) or never]
        start = time.perf_counter()
        model.generate(tokens, attention_mask=torch.ones_like(tokens), stopping_criteria=note, **options)
        return start, clock

    steps = []
    for shape in DECODING:
        _, clock = generate(*shape, STEPS // 2)
        steps.append(statistics.median(after - before for before, after in pairwise(clock)))
    return steps, min(clock[0] - start for start, clock in (generate(*PREFILL, 1) for _ in range(2)))


def time_engine(engine):
    """The same, with all of a step's work: scheduling, sampling and detokenizing."""
    steps = []
    for sequences, length in DECODING:
        for key in range(sequences):
            engine.add(key, engine.prepare(job(length, 1000)))
        while len(engine.step()) < sequences:
            pass
        # Waiting for the GPU after each step would undo the overlap.
        steps.append(seconds(lambda: [engine.step() for _ in range(STEPS)]) / STEPS)
        for key in range(sequences):
            engine.abort(key)
    count, length = PREFILL
    return steps, min(drive(engine, [job(length, 1) for _ in range(count)], count)[0] for _ in range(2))


def open_engine(folder, quantize):
    settings = {"model_id": "random", "model_init_kwargs": {"quantize": quantize}}
    config = ModelConfig(engine_config=settings, deployment_config={"max_ongoing_requests": 256})
    pieces = tuple(b" %d" % token for token in range(CONFIG.vocab_size))
    nothing = frozenset()
    vocabulary = Vocabulary(
        pieces=pieces, special=nothing, end_tokens=nothing, marks_words=False, tokenizer_json=""
    )
    return load_engine(config, folder, vocabulary, threads=1)


def report(name, steps, prefill, limits=None):
    print(
        f"\n{name}\n  prefill, {PREFILL[0]} x {PREFILL[1]}: {PREFILL[0] * PREFILL[1] / prefill:,.0f} tokens/s"
    )
    for index, ((sequences, length), step) in enumerate(zip(DECODING, steps, strict=True)):
        share = f", {limits[index] / step:.0%} of memory's limit" if limits else ""
        print(
            f"  decode, {sequences} x {length}: {step * 1e3:.2f} ms, {sequences / step:,.0f} tokens/s{share}",
            flush=True,
        )


def report_formats(bandwidth):
    """Time one row's product with a matrix in each format that checkpoints bring. It is too large for L2."""
    kernels, shape = TritonKernels(torch.bfloat16), (8 * CONFIG.intermediate_size, CONFIG.hidden_size)
    x, out = (torch.ones(1, size, dtype=torch.bfloat16, device="cuda") for size in shape[::-1])
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    for name, how in FORMATS.items():
        matrix = kernels.pack(random_blocks(*shape, *how))
        taken = do_bench(partial(multiply, x, matrix, out, processors)) / 1e3
        share = (matrix.data.nbytes + matrix.scales.nbytes) / taken / bandwidth
        print(f"A product with {name} weights: {share:.0%} of memory's limit", flush=True)


def report_targets(steps, limits):
    """Both have the seconds of each of DECODING's steps, by precision."""
    if not (plain := steps.get("bfloat16")):
        return
    print("\nTargets")
    for shape, target in BANDWIDTH_TARGETS.items():
        at = DECODING.index(shape)
        share = limits["bfloat16"][at] / plain[at]
        print(f"  {shape[0]} at a time: {share:.0%} of memory's limit, for {target:.0%}")
    if "int4" in steps:
        print(f"  int4: {plain[0] / steps['int4'][0]:.2f} times bfloat16's speed, for {INT4_TARGET}")


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=PRECISIONS, help="also: transformers, int8")
    precisions, bandwidth = parser.parse_args().precisions, memory_bandwidth()
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e12:.2f} TB/s")
    report_formats(bandwidth)
    steps, limits = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
        model.save_pretrained(folder, max_shard_size="4GB")
        if "transformers" in precisions:
            report("transformers, bfloat16", *time_transformers(model))
        for sequences, length in (DECODING[0], DECODING[-1]) if "compiled" in precisions else ():
            step = time_steps(model, sequences, length, STEPS)
            print(
                f"torch.compile, {sequences} x {length}: {step * 1e3:.2f} ms a step",
                flush=True,
            )
        torch.compiler.reset()
        del model
        token_bytes = 4 * CONFIG.num_hidden_layers * CONFIG.num_key_value_heads * CONFIG.head_dim
        for precision in (each for each in precisions if each not in ("transformers", "compiled")):
            if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
                continue
            free_memory()
            start = time.perf_counter()
            engine = open_engine(Path(folder), None if precision == "bfloat16" else precision)
            name = f"Aviary, {precision}: ready in {time.perf_counter() - start:.0f} s"
            # A step reads the cache and every weight, but for the embeddings.
            unread = CONFIG.vocab_size * CONFIG.hidden_size * (2 if precision == "bfloat16" else 1)
            read = [
                engine.weight_bytes - unread + count * (length + STEPS // 2) * token_bytes
                for count, length in DECODING
            ]
            weights, cache = engine.weight_bytes / 1e9, engine.limits.kv_tokens
            name += f", {weights:.1f} GB of weights, {cache:,} tokens of cache"
            (steps[precision], prefill), limits[precision] = (
                time_engine(engine),
                [size / bandwidth for size in read],
            )
            report(name, steps[precision], prefill, limits[precision])
            jobs = [job(_prompts.randint(64, 1024), _prompts.randint(32, 256)) for _ in range(512)]
            elapsed, outputs = drive(engine, jobs, 128)
            rate = sum(map(len, outputs)) / elapsed
            print(f"  512 mixed requests, 128 at a time: {rate:,.0f} output tokens/s")
            del engine
    report_targets(steps, limits)


if __name__ == "__main__":
    main()
