"""Products with matrices that checkpoints bring quantized."""

import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.blocks import Blocks, stack
from aviary.kernels.interface import BatchLimits
from tests.support.tensors import BLOCK_KINDS, random_blocks


def multiply(kernels, weight, x, *, gated=False):
    program = kernels.new_program(BatchLimits(len(x), 1, 1))
    given, out = program.buffer(x.shape[1]).copy_(x), program.buffer(weight.shape[0] >> gated)
    program.linear(given, kernels.pack(weight, gated=gated), out, activation="relu2" if gated else None)
    program.run(make_batch([Chunk([0] * len(x), 0, range(9), 0)]))
    return out.clone()


@pytest.mark.parametrize("how", BLOCK_KINDS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 200), (6, 1280)])
def test_products_match_and_ignore_their_neighbours(native, how, outputs, inputs):
    weight, x = random_blocks(outputs, inputs, *how), torch.randn(61, inputs)
    x[:, 5] *= 300
    expected, every = x @ weight.restore().T, multiply(native, weight, x)
    bound = 1e-2 if native.rounds_inputs and how[0] == "fp8" else 1e-3
    assert (
        (every - expected).norm(dim=1) / (x.norm(dim=1) * weight.restore().std() * outputs**0.5)
    ).max() < bound
    for rows in (1, 2, 3, 6, 7):
        assert torch.equal(multiply(native, weight, x[:rows]), every[:rows])
    gate, up = every.chunk(2, dim=1)
    torch.testing.assert_close(multiply(native, weight, x, gated=True), gate.relu().square() * up)


@pytest.mark.parametrize("how", BLOCK_KINDS, ids=str)
def test_a_table_is_read_back_and_takes_about_its_stored_size(native, how):
    weight, program = random_blocks(128, 256, *how), native.new_program(BatchLimits(128, 1, 128))
    program.embed(native.pack(weight), range(128), out := program.buffer(256))
    program.run(make_batch([Chunk(range(128), 0, range(8), 0)]))
    assert (out - weight.restore()).abs().max() < 1e-3 * weight.restore().abs().max()
    kind, bits, group, has_offsets = how
    assert native.weight_bytes == 128 * 256 * (bits + (8 if kind == "fp4" else 16 << has_offsets) / group) / 8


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
