"""Compiles the kernels ahead of time, as real models' shapes launch them. It needs no GPU."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest

from tests.support.paths import ROOT

_SHARED_BYTES = {80: 101_376, 90: 232_448}  # sm_86 and sm_89 run sm_80's plan, with less than its memory.


@pytest.mark.slow
@pytest.mark.parametrize("capability", _SHARED_BYTES)
def test_every_kernel_compiles_and_fits_shared_memory(capability, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.test_compilation", str(capability)]
    shared, instructions = json.loads(subprocess.check_output(command, env=env, cwd=ROOT))
    sources = "".join(path.read_text() for path in (ROOT / "aviary/kernels/gpu").glob("*.py"))
    assert len(shared) == len(set(re.findall(r"^\s+(_\w+)\[", sources, re.MULTILINE))) == 18
    assert max(shared.values()) <= _SHARED_BYTES[capability], shared
    # An H100 has time for about 9 instructions on each byte that it reads.
    assert max(instructions.values()) < 7, instructions


def compile_all(capability):
    """Return the most shared memory that each kernel takes, and the instructions for an FP4 or FP8 weight."""
    from types import SimpleNamespace

    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from aviary.kernels.batch import Chunk, make_batch
    from aviary.kernels.gpu import fp8
    from aviary.kernels.gpu.kernels import TritonKernels
    from aviary.kernels.interface import Attention, BatchLimits, Draw, Heads, Norm, Routing
    from aviary.kernels.quantize import Grouped

    shared, instructions, launch = {}, {}, triton.JITFunction.run

    def only_compile(kernel, *arguments, **options):
        compiled, name = launch(kernel, *arguments, **options | {"warmup": True}), kernel.fn.__name__
        assert compiled.asm["cubin"]
        shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
        if name == "_multiply" and (kind := arguments[-6]) and arguments[-3] == 16:  # With the fewest rows.
            threads, weights = 32 * options["num_warps"], arguments[-2] * arguments[-1]
            instructions[kind] = _inner_loop_length(compiled.asm["cubin"]) * threads / weights

    triton.JITFunction.run = only_compile
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    weight, norm = torch.ones(256, 256), Norm(torch.ones(256), 1e-5)
    awq = Grouped(weight.byte(), torch.ones(256, 2), torch.ones(256, 2))
    for dtype, heads in (
        (torch.bfloat16, Heads(8, 2, 128)),
        (torch.float16, Heads(4, 2, 256, int8_cache=True)),
    ):
        kernels = TritonKernels(dtype, "cpu", processors=108)
        program = kernels.new_program(BatchLimits(256, 256, 64))
        x, scores, logits = program.buffer(256), program.buffer(2), program.buffer(256, logits=True)
        qkv, out = (
            program.buffer((heads.query + 2 * heads.kv) * heads.dim),
            program.buffer(heads.query * heads.dim),
        )
        style = Attention(torch.ones(64, heads.dim), 0.1)
        if heads.int8_cache:
            style = style._replace(softcap=50, norms=(norm, norm), sees_ahead=True)
            program.linear(x, kernels.pack(weight, bits=8), x, activation="gelu")
            program.linear(x, kernels.pack(weight, bits=4), x, add=True)
        else:
            program.embed(plain := kernels.pack(weight), range(256), x)
            program.linear(x, plain, logits, norm=norm)
            program.linear(x, kernels.pack(awq), x, add=True)
            program.mixture(x, [(plain, plain)] * 2, x, activation="silu", routing=Routing(scores, 1, True))
        program.attention(qkv, kernels.new_cache(4, heads), heads, style, out)
        program.compile()
        for rows in (1, 64, 128, 256):
            program.run(make_batch([Chunk([0], 0, [0], 0)] * rows))
    kernels = TritonKernels(torch.bfloat16, "cpu", processors=108)
    program = kernels.new_program(BatchLimits(256, 256, 64))
    _record_recent_families(kernels, program)
    program.compile()
    for rows in (1, 256):
        program.run(make_batch([Chunk([0], 0, [0], 0)] * rows))
    fp8.product(torch.ones(16, 14336).bfloat16(), kernels.pack_fp8(torch.ones(16, 14336)))
    kernels.sample(torch.ones(1, 32000), [Draw(0, 1, 0, 1, 0, 1, 0)])
    return shared, instructions


def _inner_loop_length(cubin):
    """Count the instructions of the shortest loop that uses tensor cores."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.check_output(command, text=True)
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    jumps = [
        (int(found[1], 16), at) for at, text in code.items() if (found := re.search(r"BRA.*0x(\w+)", text))
    ]
    loops = [[text for at, text in code.items() if start <= at <= end] for start, end in jumps]
    return min(len(loop) for loop in loops if any("MMA" in text for text in loop))


def _record_recent_families(kernels, program):
    """At the sizes of Gemma 4, DeepSeek-V3.2, Qwen3.5 and Nemotron-H."""
    import torch

    from aviary.kernels.interface import Attention, Heads, Latents, Recurrence, Routing, Swiglu
    from tests.support.tensors import random_blocks

    buffer, heads, ones = program.buffer, Heads(16, 2, 512), torch.ones
    style = Attention(ones(64, 512), 1, window=8, chunked=True, sinks=ones(16), gains=ones(64))
    program.attention(buffer(20 * 512), kernels.new_cache(4, heads), heads, style, buffer(16 * 512))
    keys, latents = (kernels.reserve(4, kernels.latent_bytes(width)) for width in (128, 576))
    program.select(buffer(64 * 128), buffer(128), buffer(64, precise=True), keys, 2048, 0)
    queries = buffer(16 * 512)
    program.latent_attention(
        queries, buffer(16 * 64), buffer(576), latents, Latents(16, 0.1, sparse=True), queries
    )
    for skips in (None, ones(4)):
        how = Recurrence(2, 4, 128, 128, ones(5, 1024), ones(4), ones(4), skips)
        program.recur(
            buffer(1024), buffer(8, precise=True), kernels.reserve(1, 4 * how.state_floats), how, buffer(512)
        )
    x, routing = buffer(256), Routing(buffer(2, precise=True), 1, True)
    fp8, fp4 = random_blocks(256, 256, "fp8", 8, 128, False), random_blocks(256, 256, "fp4", 4, 16, False)
    program.embed(packed := kernels.pack(fp8), range(256), x)
    program.linear(x, packed, x)
    program.mixture(
        x, [(kernels.pack(fp4, ones(256)),) * 2] * 2, x, activation=Swiglu(1.7, 7), routing=routing
    )


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
