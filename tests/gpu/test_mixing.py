"""The operations and the weight formats of recent families."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.gpu import attention, latent, staging
from aviary.kernels.gpu.blocks import decode
from aviary.kernels.interface import Attention, BatchLimits, Heads
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.gpu.conftest import HAS_GPU, assert_near, triton_kernels
from tests.support.mixing import CASES, run_case
from tests.support.tensors import BLOCK_KINDS, random_blocks, rounded


@pytest.mark.parametrize("name", CASES)
def test_every_row_matches_the_reference(dtype, name):
    expected = run_case(ReferenceKernels(torch.float32), name)
    assert_near(run_case(triton_kernels(dtype), name), expected, dtype, slack=10 if "int8" in name else 3)


@pytest.mark.parametrize("name", ["latents", "selected latents"])
def test_one_rows_latents_are_split_among_programs(dtype, name, monkeypatch):
    splits, merge = [], latent.merge_pieces

    def count_splits(partials, batch, shape, *others):
        splits.append(batch.planned(shape, "pieces")[1][:1].clone())
        merge(partials, batch, shape, *others)

    monkeypatch.setattr(staging, "_LEAST_PIECE_TOKENS", 8)
    monkeypatch.setattr(latent, "merge_pieces", count_splits)
    expected = run_case(ReferenceKernels(torch.float32), name)
    assert_near(run_case(triton_kernels(dtype), name), expected, dtype, slack=3)
    assert HAS_GPU or splits[-1] == 4  # On a GPU, graphs replay the launches.


def test_layers_with_other_heads_have_tiles_of_their_own(dtype):
    def run(kernels):
        torch.manual_seed(0)
        program, outs = kernels.new_program(BatchLimits(40, 1, 48)), []
        for heads in layers:
            qkv = program.buffer((heads.query + 2 * heads.kv) * heads.dim)
            outs.append(program.buffer(heads.query * heads.dim))
            style = Attention(torch.empty(48, 0), 0.25)
            program.attention(qkv, kernels.new_cache(3, heads), heads, style, outs[-1])
            qkv.copy_(rounded(*qkv.shape))
        program.compile()
        program.run(make_batch([Chunk([0] * 40, 0, [2, 0, 1], 0)]))
        return torch.cat(outs, 1), program

    layers = Heads(2, 1, 16), Heads(8, 1, 16)
    (actual, program), (expected, _) = run(triton_kernels(dtype)), run(ReferenceKernels(torch.float32))
    assert_near(actual, expected, dtype, slack=3)
    shapes = [attention.shape_work(heads, dtype.itemsize, program._processors) for heads in layers]
    assert [program._batch.planned(shape, "tiles")[1][0] for shape in shapes] == [1, 3]


@triton.jit
def _decode_tile(
    data,
    headers,
    out,
    stride,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELDS: tl.constexpr,
):
    rows = tl.arange(0, 16)
    weights = decode(data, headers, rows, rows < 16, 0, stride, tl.bfloat16, KIND, BITS, GROUP, FIELDS, 128)
    tl.store(out + rows[:, None] * 128 + tl.arange(0, 128)[None, :], weights.to(tl.float32))


@pytest.fixture
def bfloat16_arithmetic(monkeypatch):
    """Have torch do the interpreter's sums, products and conversions, for it holds bfloat16 as integers."""

    def unwrap(handle):
        values = torch.from_numpy(handle.data.copy())
        return values.view(torch.bfloat16) if handle.dtype.scalar == tl.bfloat16 else values

    def wrap(values, kind):
        values = values.bfloat16().view(torch.uint16) if kind == tl.bfloat16 else values.float()
        return interpreter.TensorHandle(values.numpy(), kind)

    def replace(name, in_bfloat16):
        usual = getattr(interpreter.InterpreterBuilder, name)

        def operation(builder, first, second):
            kinds = first.dtype.scalar, getattr(second, "dtype", second).scalar
            if tl.bfloat16 not in kinds:
                return usual(builder, first, second)
            return wrap(in_bfloat16(unwrap(first), second), kinds[1])

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, operation)

    replace("create_fmul", lambda values, other: values * unwrap(other))
    replace("create_fadd", lambda values, other: values + unwrap(other))
    replace("cast_impl", lambda values, _: values)


@pytest.mark.parametrize("how", BLOCK_KINDS, ids=str)
def test_codes_become_the_nearest_bfloat16s(how, bfloat16_arithmetic):
    kernels, weight = triton_kernels(torch.bfloat16), random_blocks(16, 128, *how)
    matrix, out = kernels.pack(weight), torch.zeros(16, 128, device=kernels.device)
    kind, bits, fields = matrix.blocks
    _decode_tile[(1,)](
        matrix.data, matrix.scales, out, matrix.data.stride(0), kind, bits, matrix.group, fields
    )
    actual, expected = (out * matrix.units[:, None]).cpu(), weight.restore()
    slack = 1e-3 * expected.abs().max().item() if weight.offsets is not None else 0
    torch.testing.assert_close(actual, expected, rtol=1e-6 if kind == "fp4" else 2**-7, atol=slack)


@pytest.mark.parametrize("how", BLOCK_KINDS, ids=str)
@pytest.mark.parametrize("rows", [3, 200])
def test_quantized_matrices_are_looked_up_and_multiplied(dtype, how, rows):
    kernels, weight = triton_kernels(dtype), random_blocks(70, 200, *how)
    program, tokens = kernels.new_program(BatchLimits(rows, 1, 256)), torch.randint(70, (rows,))
    program.embed(packed := kernels.pack(weight), range(70), x := program.buffer(200))
    program.linear(x, packed, out := program.buffer(70))
    program.compile()
    program.run(make_batch([Chunk(tokens.tolist(), 0, range(16), 0)]))
    assert_near(x, weight.restore()[tokens], dtype)
    assert_near(out, weight.restore()[tokens] @ weight.restore().T, dtype, slack=2)
