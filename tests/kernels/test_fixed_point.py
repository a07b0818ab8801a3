"""AVX2 and AVX-512 multiply bfloat16 weights as 16-bit integers, and AVX2 its cache too."""

import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import Attention, BatchLimits, Heads, Norm
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.kernels.test_operations import attend
from tests.support.engines import KERNELS, NATIVE
from tests.support.tensors import rounded

OUTPUTS, INPUTS = 300, 1100


@pytest.fixture(params=[name for name in KERNELS if name.startswith("avx")])
def fixed(request):
    torch.manual_seed(0)
    return NativeKernels(request.param, threads=2)


def multiply(kernels, weight, x, *, bias=None, gated=False, **options):
    program, packed = (
        kernels.new_program(BatchLimits(len(x), 1, 128)),
        kernels.pack(weight, bias, gated=gated),
    )
    source, out = program.buffer(x.shape[1]), program.buffer(len(weight) >> gated)
    source[:], out[:] = x, 1
    program.linear(source, packed, out, activation="silu" if gated else None, **options)
    program.run(make_batch([Chunk([0] * len(x), 0, range(len(x)), 0)]))
    return out.clone()


def error_of(actual, exact, dim=None):
    return ((actual - exact).norm(dim=dim) / exact.norm(dim=dim)).max()


@pytest.mark.parametrize("rows", [1, 2, 5, 8, 17, 270])
@pytest.mark.parametrize("finish", ["plain", "norm", "add", "gated"])
def test_a_product_is_ten_times_as_precise_as_bfloat16(fixed, rows, finish):
    weight, x = rounded(OUTPUTS, INPUTS) / 32, torch.randn(rows, INPUTS)
    options = {"bias": rounded(OUTPUTS), "gated": finish == "gated", "add": finish == "add"}
    options["norm"] = Norm(rounded(INPUTS), 1e-5) if finish == "norm" else None
    exact = multiply(ReferenceKernels(torch.float32), weight, x, **options)
    assert fixed.pack(weight).bits == 12
    assert error_of(multiply(fixed, weight, x, **options), exact) < error_of(exact.bfloat16(), exact) / 10


def test_a_ranks_narrow_share_of_a_matrix_takes_12_bits_too(fixed):
    weight, x = rounded(576, 192) / 16, torch.randn(7, 192)
    exact = x @ weight.float().T
    assert fixed.pack(weight).bits == 12
    assert error_of(multiply(fixed, weight, x), exact) < error_of(exact.bfloat16(), exact) / 10


def test_each_row_and_column_has_a_unit_of_its_own(fixed):
    weight = (rounded(OUTPUTS, INPUTS) * torch.logspace(-20, 3, OUTPUTS)[:, None]).bfloat16()
    gains, x = torch.logspace(-8, 8, 40)[:, None], torch.randn(40, INPUTS)
    x[:, 300], weight[:, 300] = 100, 0  # An outlier, which coarsens only its own stretch.
    actual, exact = multiply(fixed, weight, x * gains).double() / gains, x.double() @ weight.double().T
    assert error_of(actual, exact, dim=0) < (1e-3 if fixed.name == "avx2" else 2e-3)  # One bit less.


@pytest.mark.parametrize("size", [1, 1.02, 1.3, 1.99])
@pytest.mark.parametrize("width", [1, 2, 4, 5, 16, 256, INPUTS])
def test_the_largest_sums_do_not_overflow(fixed, size, width):
    signs = torch.randn(INPUTS).sign() * (torch.arange(INPUTS) < width)
    weight, x = (size * signs).bfloat16().expand(OUTPUTS, -1), torch.stack([signs, -signs, 3 * signs] * 5)
    assert fixed.pack(weight).bits == 12
    torch.testing.assert_close(multiply(fixed, weight, x), x @ weight.float().T, atol=0, rtol=2e-4)


def test_a_row_is_the_same_among_any_others_and_a_nan_stays_in_its_row(fixed):
    weight, x = rounded(OUTPUTS, INPUTS), torch.randn(70, INPUTS)
    x[20, 5], x[21, 900], x[22] = torch.nan, torch.inf, 0
    whole = multiply(fixed, weight, x)
    assert all(torch.equal(multiply(fixed, weight, x[:rows]), whole[:rows]) for rows in range(1, 21))
    assert whole[20:22].isnan().all() and not whole[22].any() and whole[23:].isfinite().all()


@pytest.mark.parametrize("gain", [1e-19, 1e-21, 1e-25, 1e-40])
def test_inputs_too_small_to_square_give_no_overflow(fixed, gain):
    weight, x = torch.full((OUTPUTS, INPUTS), 1.99).bfloat16(), torch.full((12, INPUTS), gain)
    torch.testing.assert_close(multiply(fixed, weight, x), x @ weight.float().T, atol=INPUTS * 1e-20, rtol=0)


def test_only_the_smallest_weights_are_rounded(fixed):
    table, program = rounded(OUTPUTS, INPUTS), fixed.new_program(BatchLimits(OUTPUTS, 1, 128))
    table[7], table[8, ::2] = 0, 0
    program.embed(packed := fixed.pack(table), range(OUTPUTS), out := program.buffer(INPUTS))
    program.run(make_batch([Chunk(range(OUTPUTS), 0, range(OUTPUTS), 0)]))
    assert packed.bits == 12 and fixed.weight_bytes == 320 * 1120 * 12 / 8
    assert torch.equal(out[table.abs() > 1 / 8], table[table.abs() > 1 / 8])
    assert (out - table).abs().max() <= 2**-11


@pytest.mark.parametrize("outlier", [3000, 1e38, torch.inf, torch.nan])
def test_a_matrix_that_would_lose_too_much_stays_as_it_is(fixed, outlier):
    weight = rounded(OUTPUTS, INPUTS)
    weight[250, 1000] = outlier
    assert fixed.pack(weight).bits == 16


@pytest.mark.skipif("avx2" not in NATIVE, reason="needs AVX2")
@pytest.mark.parametrize("scale", [0.02, 0.125, 0.5])
@pytest.mark.parametrize("window", [0, 700])
def test_attention_over_8000_tokens_is_closer_to_float32_than_with_a_bfloat16_cache(scale, window):
    torch.manual_seed(0)
    fixed = NativeKernels("avx2", threads=2)
    heads, style = Heads(3, 1, 64), Attention(torch.empty(8000, 0), scale, window)
    inputs = torch.randn(8000, 5 * 64)
    inputs[:, 3 * 64] += 30  # Keys have outliers, and values have means and sizes of their own.
    inputs[:, 4 * 64 :] = (inputs[:, 4 * 64 :] + torch.randn(64)) * torch.randn(8000, 1).exp()
    exact, plain, actual = (
        attend(kernels, heads, style, inputs, 300)
        for kernels in (ReferenceKernels(torch.float32), NativeKernels("portable", 2), fixed)
    )
    assert error_of(actual, exact) < error_of(plain, exact) / 2
