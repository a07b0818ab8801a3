import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.quantize import quantize


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.08)])
def test_rounding_loses_little(bits, error):
    weight = torch.randn(300, 640, generator=torch.Generator().manual_seed(0))
    assert (quantize(weight, bits).restore() - weight).norm() < error * weight.norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_odd_rows_stay_close(bits):
    weight = torch.zeros(5, 64)
    weight[1], weight[2], weight[3, 7], weight[4, :32] = 3.0, -1e-12, 1e4, torch.linspace(5, 6, 32)
    errors = (quantize(weight, bits).restore() - weight).abs().amax(1)
    assert (errors <= 0.02 * weight.abs().amax(1)).all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 8])
def test_the_largest_sums_do_not_overflow(native, bits, rows):
    weight, program = torch.ones(4, 32768), native.new_program(BatchLimits(rows, rows, 128))
    weight[1] = -1
    x, out = program.buffer(32768), program.buffer(4)
    x[:] = 1e3
    program.linear(x, native.pack(weight, bits=bits), out)
    program.run(make_batch([Chunk([0] * rows, 0, [0], 0)]))
    torch.testing.assert_close(out, x @ weight.T, rtol=0.02, atol=0)
