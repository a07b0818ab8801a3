from dataclasses import replace

import pytest
import torch

from aviary.errors import SetupError
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import Attention, Capacity, Heads, Norm
from aviary.kernels.quantize import quantize
from aviary.kernels.reference import ReferenceKernels
from aviary.kernels.select import select_kernels
from tests.support.engines import NATIVE
from tests.support.tensors import rounded


def test_the_native_kernels_were_built_and_can_be_forced(monkeypatch):
    assert NATIVE[-1] == "portable"
    assert select_kernels("bfloat16", 1).name == NATIVE[0]
    assert select_kernels("float32", 1).name == "torch"
    for name in [*NATIVE, "torch"]:
        monkeypatch.setenv("AVIARY_KERNELS", name)
        assert select_kernels("bfloat16", 1).name == name
    monkeypatch.setenv("AVIARY_KERNELS", "sse")
    with pytest.raises(SetupError, match="portable"):
        select_kernels("bfloat16", 1)


@pytest.mark.parametrize("rows", [1, 3, 7, 160])
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 5), (70, 96), (258, 333), (66, 700)])
@pytest.mark.parametrize("finish", ["plain", "norm", "add", "gated"])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_linear_matches_the_reference(native, rows, outputs, inputs, finish, bits):
    torch.manual_seed(0)
    weight, bias, x = rounded(outputs, inputs) / 16, rounded(outputs), rounded(rows, inputs)
    width = outputs // 2 if finish == "gated" else outputs
    before, norm = rounded(rows, width), Norm(rounded(inputs), 1e-5) if finish == "norm" else None
    results = []
    for kernels in (native, ReferenceKernels(torch.float32)):
        program = kernels.new_program(Capacity(rows, rows, 128))
        source, out = program.buffer(inputs), program.buffer(width)
        source[:], out[:] = x, before
        program.linear(
            source,
            kernels.pack(weight, bias, gated=finish == "gated", bits=bits),
            out,
            norm=norm,
            activation="silu" if finish == "gated" else None,
            add=finish == "add",
        )
        program.run(make_batch([Chunk([0] * rows, 0, range(rows), 0)]))
        results.append(out.clone())
    # AVX-512 rounds the normalised inputs to bfloat16.
    tolerance = 3e-2 if norm and native.name.startswith("avx512") else 1e-4
    tolerance = tolerance if bits == 16 else 1e-2  # The inputs are rounded to 16-bit integers.
    torch.testing.assert_close(*results, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize(
    "heads", [Heads(1, 1, 8), Heads(9, 3, 64), Heads(4, 4, 80), Heads(14, 2, 128)], ids=str
)
@pytest.mark.parametrize("int8_cache", [False, True])
def test_paged_attention_matches_the_reference(native, heads, int8_cache):
    heads = replace(heads, int8_cache=int8_cache)
    torch.manual_seed(0)
    width, angles = (heads.query + 2 * heads.kv) * heads.dim, torch.randn(100, heads.dim // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    first, second = [7, 2, 9, 4, 0], [7, 2, 5]  # They share two blocks.
    steps = [
        [Chunk([0] * 37, 0, first, 0), Chunk([0] * 3, 32, second, 0)],
        [Chunk([0] * 30, 37, first, 0), Chunk([0], 35, second, 0)],
    ]
    inputs = rounded(len(steps), 40, width)
    results = []
    for kernels in (native, ReferenceKernels(torch.bfloat16)):
        program = kernels.new_program(Capacity(40, 40, 128))
        qkv, out = program.buffer(width), program.buffer(heads.query * heads.dim)
        program.attention(
            qkv, kernels.new_cache(10, heads), heads, Attention(rotations, heads.dim**-0.5), out
        )
        results.append([])
        for chunks, rows in zip(steps, inputs, strict=True):
            qkv[:] = rows
            program.run(make_batch(chunks))
            results[-1].append(out.clone())
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("bits", [16, 8])
def test_embeddings_come_from_the_packed_table_and_are_zero_outside_the_shard(native, bits):
    table, program = rounded(100, 50), native.new_program(Capacity(4, 4, 128))
    out = program.buffer(50)
    program.embed(native.pack(table, bits=bits), range(10, 110), out)
    table = table if bits == 16 else quantize(table, bits).restore()[:, :50]
    program.run(make_batch([Chunk([10, 109, 9, 110], 0, [0], 0)]))
    assert torch.equal(out, torch.stack([table[0], table[99], torch.zeros(50), torch.zeros(50)]))
