import math
from dataclasses import replace

import pytest
import torch

from aviary.errors import SetupError
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import Attention, BatchLimits, Heads, Norm
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.kernels.select import select_kernels
from tests.support.engines import KERNELS, NATIVE
from tests.support.rounding import reference_for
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


@pytest.mark.parametrize("rows", [1, 3, 17, 270])
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 5), (70, 96), (258, 333), (66, 700)])
@pytest.mark.parametrize("finish", ["plain", "norm", "add", "gated"])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_linear_matches_the_reference(native, rows, outputs, inputs, finish, bits):
    torch.manual_seed(0)
    if native.name.startswith("avx"):  # test_fixed_point.py has the other form of their products.
        native = NativeKernels(native.name, 2, compacts=False)
    weight, bias, x = rounded(outputs, inputs) / 16, rounded(outputs), rounded(rows, inputs)
    width = outputs // 2 if finish == "gated" else outputs
    before, norm = rounded(rows, width), Norm(rounded(inputs), 1e-5) if finish == "norm" else None
    results = []
    for kernels in (native, reference_for(native)):
        program = kernels.new_program(BatchLimits(rows, rows, 128))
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
    tolerance = 3e-2 if norm and native.rounds_inputs else 1e-4
    tolerance = tolerance if bits == 16 else 1e-2  # The inputs are rounded to integers.
    torch.testing.assert_close(*results, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_row_of_a_wide_product_is_the_same_among_any_others(native, bits):
    torch.manual_seed(0)
    program = native.new_program(BatchLimits(70, 70, 128))
    source, out = program.buffer(4400), program.buffer(70)
    source[:] = rounded(70, 4400)
    program.linear(source, native.pack(rounded(70, 4400), bits=bits), out)
    results = []
    for rows in (1, 5, 16, 17, 70):
        program.run(make_batch([Chunk([0] * rows, 0, range(rows), 0)]))
        results.append(out[:rows].clone())
    assert all(torch.equal(fewer, results[-1][: len(fewer)]) for fewer in results)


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
    is_fixed = native.name == "avx2" and not int8_cache  # That cache is not rounded to bfloat16.
    for kernels in (native, ReferenceKernels(torch.float32 if is_fixed else torch.bfloat16)):
        program = kernels.new_program(BatchLimits(40, 40, 128))
        qkv, out = program.buffer(width), program.buffer(heads.query * heads.dim)
        program.attention(
            qkv, kernels.new_cache(10, heads), heads, Attention(rotations, heads.dim**-0.5), out
        )
        results.append([])
        for chunks, rows in zip(steps, inputs, strict=True):
            qkv[:] = rows
            program.run(make_batch(chunks))
            results[-1].append(out.clone())
    # Rounding queries and weights costs about 2**-8 of the values. The next test has none of that.
    torch.testing.assert_close(*results, atol=2e-2 if native.rounds_inputs else 2e-3, rtol=1e-3)


def attend(kernels, heads, style, inputs, chunk):
    """Return the last 300 rows' results. The earlier rows only fill the cache, with their keys and values."""
    program, blocks = kernels.new_program(BatchLimits(len(inputs), 1, 128)), range(len(inputs) // 16, -1, -1)
    qkv, out = program.buffer(inputs.shape[1]), program.buffer(heads.query * heads.dim)
    program.attention(qkv, kernels.new_cache(len(blocks), heads), heads, style, out)

    def run(start, count):
        rows = inputs[start : start + count]
        qkv[: len(rows)] = rows
        batch = make_batch([Chunk([0] * len(rows), start, blocks, 0)])
        program.run(batch if start else batch._replace(positions=0 * batch.positions))
        return out[: len(rows)].clone()

    run(0, len(inputs) - 300)
    return torch.cat([run(start, chunk) for start in range(len(inputs) - 300, len(inputs), chunk)])


HEAD_SHAPES = [(40, False), (40, True), (64, False)]  # AMX takes only the last.


@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize(("dim", "int8_cache"), HEAD_SHAPES)
def test_attention_over_8000_tokens_is_exact_where_nothing_needs_rounding(native, window, dim, int8_cache):
    """Whole scores in base 2 give weights that bfloat16 holds."""
    torch.manual_seed(0)
    heads, style = Heads(3, 1, dim, int8_cache), Attention(torch.empty(8000, 0), math.log(2), window)
    inputs = torch.cat(
        [torch.randint(-1, 2, (8000, 4 * dim)), torch.randint(-127, 128, (8000, dim)) / 64], dim=1
    )
    inputs[:, -1] = 127 / 64
    if native.name == "avx2" and not int8_cache:  # Its weights are integers, which span 15 powers of two.
        inputs[:, : 3 * dim] *= torch.rand(8000, 3 * dim) < 6 / dim
    expected = attend(ReferenceKernels(torch.float32), heads, style, inputs, 300)
    torch.testing.assert_close(attend(native, heads, style, inputs, 300), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(("window", "softcap"), [(0, 0), (700, 5)])
@pytest.mark.parametrize(("dim", "int8_cache"), HEAD_SHAPES)
def test_attention_over_8000_tokens_is_the_same_in_any_chunks_and_threads(
    native, window, softcap, dim, int8_cache
):
    torch.manual_seed(0)
    heads, inputs = Heads(3, 1, dim, int8_cache), torch.randn(8000, 5 * dim)
    style = Attention(torch.empty(8000, 0), 0.3, window, softcap)
    whole = attend(NativeKernels(native.name, 1), heads, style, inputs, 300)
    for threads, chunk in [(2, 1), (5, 7), (2, 101)]:
        assert torch.equal(attend(NativeKernels(native.name, threads), heads, style, inputs, chunk), whole)


@pytest.mark.parametrize("dim", [40, 64])
def test_attention_takes_scores_whose_exponentials_no_float_holds(native, dim):
    """Each query has its own gain, so that moderate scores, huge ones and tiny ones meet in one tile."""
    torch.manual_seed(0)
    heads, style, inputs = (
        Heads(1, 1, dim),
        Attention(torch.empty(900, 0), math.log(2)),
        torch.zeros(900, 3 * dim),
    )
    inputs[:, 0] = torch.tensor([0, 1, -1, 8, -8, 16, -16, 64, -64])[torch.arange(900) % 9]
    inputs[:, dim] = torch.cat(
        [torch.randint(low, high, (300,)) for low, high in [(3, 6), (0, 12), (-12, 3)]]
    )
    inputs[:, 2 * dim :] = torch.randint(-127, 128, (900, dim)) / 64
    result = attend(native, heads, style, inputs, 300)
    expected = attend(ReferenceKernels(torch.float32), heads, style, inputs, 300)
    torch.testing.assert_close(result, expected, atol=3e-4, rtol=0)
    assert torch.equal(attend(native, heads, style, inputs, 7), result)


@pytest.mark.parametrize("int8_cache", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_a_blocks_last_owner_left_changes_nothing(native, int8_cache, poison):
    torch.manual_seed(0)
    heads, program = Heads(1, 1, 32, int8_cache), native.new_program(BatchLimits(16, 1, 128))
    qkv, out, inputs = program.buffer(96), program.buffer(32), rounded(3, 96)
    program.attention(qkv, native.new_cache(1, heads), heads, Attention(torch.empty(16, 0), 0.25), out)

    def run(rows):
        qkv[: len(rows)] = rows
        program.run(make_batch([Chunk([0] * len(rows), 0, [0], 0)]))
        return out[: len(rows)].clone()

    clean = run(inputs)
    run(torch.full((16, 96), poison))
    assert torch.equal(run(inputs), clean)


@pytest.mark.parametrize("name", [name for name in [*KERNELS, "amx_emulated"] if name.startswith("amx")])
@pytest.mark.parametrize("rows", [1, 6, 16, 100])
def test_compact_weights_take_12_bits_and_lose_nothing(name, rows):
    torch.manual_seed(0)
    weight, x, results = rounded(200, 1600) * torch.logspace(-20, 3, 200)[:, None], rounded(rows, 1600), []
    weight = weight.bfloat16()
    weight[7, :9], weight[8, -1], weight[9, 5], weight[10] = 0, -1e-38, 0.5, -0.0
    compact, plain = (NativeKernels(name, 2, compacts=compacts) for compacts in (True, False))
    for kernels in (compact, plain):
        program, packed = kernels.new_program(BatchLimits(200, 1, 128)), kernels.pack(weight)
        source, out, embedded = program.buffer(1600), program.buffer(200), program.buffer(1600)
        source[:rows] = x
        program.linear(source, packed, out)
        program.embed(packed, range(200), embedded)
        program.run(make_batch([Chunk(range(7, 7 + rows), 0, range(rows), 0)]))
        assert torch.equal(embedded[:rows], weight[7 : 7 + rows].float())
        results.append(out.clone())
    assert torch.equal(*results)
    assert compact.weight_bytes < 0.78 * plain.weight_bytes
    pruned = weight * (torch.rand(200, 1600) < 0.5)
    assert compact.pack(pruned).bits == 16  # Every zero would be an exception.


@pytest.mark.parametrize("bits", [16, 8])
def test_embeddings_come_from_the_packed_table_and_are_zero_outside_the_shard(native, bits):
    torch.manual_seed(0)
    table, program = rounded(100, 50), native.new_program(BatchLimits(4, 4, 128))
    out = program.buffer(50)
    program.embed(native.pack(table, bits=bits), range(10, 110), out)
    table = reference_for(native).pack(table, bits=bits).weight()
    program.run(make_batch([Chunk([10, 109, 9, 110], 0, [0], 0)]))
    expected = torch.stack([table[0], table[99], torch.zeros(50), torch.zeros(50)])
    rotation_error = 1e-6 if bits == 8 and native.rounds_inputs else 0
    torch.testing.assert_close(out, expected, atol=rotation_error, rtol=0)
