"""Products with matrices that checkpoints bring quantized."""

import gguf
import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.blocks import Blocks, stack
from aviary.kernels.interface import BatchLimits
from aviary.modeling.formats.gguf import decode
from tests.support.rounding import reference_for
from tests.support.tensors import BLOCK_KINDS, random_blocks


def multiply(kernels, weight, x, *, gated=False, bias=None, extra=None):
    program = kernels.new_program(BatchLimits(len(x), 1, 1))
    given, out = program.buffer(x.shape[1]).copy_(x), program.buffer(weight.shape[0] >> gated)
    extra = None if extra is None else program.buffer(extra.shape[1]).copy_(extra)
    packed = kernels.pack(weight, bias, gated=gated)
    program.linear(given, packed, out, extra=extra, activation="relu2" if gated else None)
    program.run(make_batch([Chunk([0] * len(x), 0, range(9), 0)]))
    return out.clone()


def read_back(kernels, weight):
    outputs, inputs = weight.shape
    program = kernels.new_program(BatchLimits(outputs, 1, outputs))
    program.embed(kernels.pack(weight), range(outputs), out := program.buffer(inputs))
    program.run(make_batch([Chunk(range(outputs), 0, range(outputs), 0)]))
    return out


def random_k_quant(kind, outputs, inputs):
    """Return a matrix of random GGML blocks, and its weights as the gguf package reads them."""
    torch.manual_seed(0)
    ggml_type = gguf.GGMLQuantizationType[kind]
    raw = torch.randint(256, (outputs, inputs // 256, gguf.GGML_QUANT_SIZES[ggml_type][1]), dtype=torch.uint8)
    units = (raw[..., :4] if kind in ("Q4_K", "Q5_K") else raw[..., -2:]).view(torch.float16)
    units.copy_(torch.randn(units.shape) / 1000)
    return decode(kind, raw), torch.from_numpy(gguf.dequantize(raw.flatten(1).numpy(), ggml_type))


@pytest.mark.parametrize("how", BLOCK_KINDS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 200), (6, 1280)])
def test_products_match_and_ignore_their_neighbours(native, how, outputs, inputs):
    weight, x = random_blocks(outputs, inputs, *how), torch.randn(61, inputs)
    x[:, 5] *= 300
    expected, every = multiply(reference_for(native), weight, x), multiply(native, weight, x)
    bound = 1e-2 if native.rounds_inputs and how[0] == "fp8" else 1e-3
    assert (
        (every - expected).norm(dim=1) / (x.norm(dim=1) * weight.restore().std() * outputs**0.5)
    ).max() < bound
    for rows in (1, 2, 3, 4, 5, 6, 7, 16):
        assert torch.equal(multiply(native, weight, x[:rows]), every[:rows])
    gate, up = every.chunk(2, dim=1)
    torch.testing.assert_close(multiply(native, weight, x, gated=True), gate.relu().square() * up)


@pytest.mark.parametrize("how", BLOCK_KINDS, ids=str)
def test_a_table_is_read_back_and_takes_about_its_stored_size(native, how):
    weight = random_blocks(128, 256, *how)
    assert (read_back(native, weight) - weight.restore()).abs().max() < 1e-3 * weight.restore().abs().max()
    kind, bits, group, has_offsets = how
    header_bits = 8 / group + 16 / 256 if kind == "fp4" else (16 << has_offsets) / group
    assert native.weight_bytes == 128 * 256 * (bits + header_bits) / 8


@pytest.mark.parametrize(
    ("kind", "bits"), [("Q3_K", 4.5625), ("Q4_K", 4.625), ("Q5_K", 5.625), ("Q6_K", 6.5625)]
)
def test_a_k_quant_keeps_its_exact_weights_and_its_small_headers(native, kind, bits):
    (weight, exact), x = random_k_quant(kind, 64, 1280), torch.randn(61, 1280)
    torch.testing.assert_close(read_back(native, weight), exact, atol=1e-6, rtol=1e-6)
    assert native.weight_bytes == exact.numel() * bits / 8
    for held in (range(1280), range(128, 768), range(96, 608), range(32, 80)):
        cut, inputs = weight.columns(held), x[:, held]
        every, expected = multiply(native, cut, inputs), inputs @ exact[:, held].T
        assert (every - expected).norm() < (1e-2 if native.rounds_inputs else 1e-3) * expected.norm()
        assert torch.equal(multiply(native, cut, inputs[:1]), every[:1])


@pytest.mark.parametrize("seam", [128, 100])
def test_a_stack_of_two_formats_is_widened_only_if_they_meet_inside_a_panel(native, seam):
    (narrow, top), (wide, bottom) = random_k_quant("Q4_K", seam, 256), random_k_quant("Q6_K", 64, 256)
    x, bias, extra = torch.randn(9, 256), torch.randn(seam + 64) * 10, torch.randn(9, seam + 64) * 10
    weight = stack([narrow.rows(slice(40)), narrow.rows(slice(40, None)), wide])
    expected = x @ torch.cat([top, bottom]).T + bias + extra
    assert (multiply(native, weight, x, bias=bias, extra=extra) - expected).norm() < 1e-2 * expected.norm()
    apart = (top.numel() * 4.625 + bottom.numel() * 6.5625) / 8
    assert native.weight_bytes == apart if seam == 128 else native.weight_bytes > apart


def test_a_large_input_costs_only_its_own_32_their_precision_and_a_nan_stays_one(native):
    weight, x = random_blocks(64, 256, "integer", 4, 128, False), torch.randn(3, 256)
    weight.codes[:, :32] = 8  # The code for zero.
    x[0, 5], x[1, 70], x[2] = 1e4, torch.nan, 0
    out, expected = multiply(native, weight, x), x[0] @ weight.restore().T
    assert (out[0] - expected).norm() < (2e-2 if native.rounds_inputs else 0.1) * expected.norm()
    assert out[1].isnan().all() and not out[2].any()


def test_cutting_and_stacking_keep_every_weight():
    narrow, wide = (
        random_blocks(4, 256, "integer", 4, 32, True),
        random_blocks(6, 256, "integer", 6, 16, False),
    )
    both = stack([narrow, wide])
    assert torch.equal(both.restore(), torch.cat([narrow.restore(), wide.restore()]))
    assert isinstance(cut := narrow.columns(range(48, 200)), Blocks)
    assert torch.equal(cut.restore(), narrow.restore()[:, 48:200])
    assert torch.equal(narrow.columns(range(5, 200)), narrow.restore()[:, 5:200])
