"""The engine on a GPU, with random weights of Llama-3.1-8B's shape, beside a compiled decoder.

python -m benchmarks.gpu
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from aviary.config.schema import ModelConfig
from aviary.engine.loading import load_engine
from aviary.engine.request import Job, Sampling
from aviary.engine.vocabulary import Vocabulary
from benchmarks.engine import drive
from benchmarks.gpu_baseline import time_steps

CONFIG = LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=32768
)
SAMPLING = {"temperature": 0.7, "top_p": 0.95}
# Sequences, and the tokens before their first.
DECODING = [(1, 128), (1, 16384), (16, 512), (64, 512), (256, 512)]
STEPS = 64
PREFILL = (8, 2048)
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


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=PRECISIONS, help="also: transformers, int8")
    precisions, bandwidth = parser.parse_args().precisions, memory_bandwidth()
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e12:.2f} TB/s")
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
            report(name, *time_engine(engine), [size / bandwidth for size in read])
            jobs = [job(_prompts.randint(64, 1024), _prompts.randint(32, 256)) for _ in range(512)]
            elapsed, outputs = drive(engine, jobs, 128)
            rate = sum(map(len, outputs)) / elapsed
            print(f"  512 mixed requests, 128 at a time: {rate:,.0f} output tokens/s")
            del engine


if __name__ == "__main__":
    main()
