"""Kernels that are used only when asked for, until they have been measured on a GPU."""

import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.gpu import fp8
from aviary.kernels.interface import BatchLimits
from benchmarks.gpu_baseline import StaticDecoder
from tests.gpu.conftest import HAS_GPU, assert_near, triton_kernels
from tests.support.checkpoints import make_tiny
from tests.support.engines import all_logits, reference_logits, reference_model
from tests.support.families import TOKENS

needs_fp8 = pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")


def in_fp8(rows):
    scales = rows.abs().amax(1, keepdim=True) / 448
    return (rows / scales).to(fp8.FP8).float() * scales


@needs_fp8
@pytest.mark.parametrize("rows", [1, 16])
def test_an_fp8_product_is_that_of_its_rounded_operands(dtype, rows):
    torch.manual_seed(0)
    kernels, weight, bias = triton_kernels(dtype), torch.randn(64, 112) / 9, torch.randn(64).to(dtype)
    program = kernels.new_program(BatchLimits(rows, rows, 16))
    x, out = program.buffer(112), program.buffer(32)
    x[:] = torch.randn(rows, 112) * torch.logspace(-3, 0, 112)
    program.linear(x, matrix := kernels.pack_fp8(weight, bias, gated=True), out, activation="silu")
    program.compile()
    program.run(make_batch([Chunk([0] * rows, 0, [0], 0)]))
    gate, up = (in_fp8(x.float().cpu()) @ in_fp8(weight).T + bias).chunk(2, 1)
    assert matrix.data.dtype == fp8.FP8
    assert_near(out, torch.nn.functional.silu(gate) * up, torch.bfloat16, slack=0.5)


@needs_fp8
def test_a_model_in_fp8_is_near_its_wide_self(tmp_path, dtype):
    folder, kernels = make_tiny(tmp_path, num_hidden_layers=1, intermediate_size=192), triton_kernels(dtype)
    logits, expected = (
        all_logits(folder, kernels, TOKENS[:5], quantize="fp8"),
        reference_logits(folder, TOKENS[:5]),
    )
    assert 0.02 < ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.15


@torch.no_grad()
def test_the_benchmarks_baseline_is_a_true_decoder(tiny):
    decoder = StaticDecoder(reference_model(tiny), 1, 8)
    logits = [decoder(torch.tensor([token]), torch.tensor([at])) for at, token in enumerate(TOKENS[:6])]
    torch.testing.assert_close(torch.cat(logits), reference_logits(tiny, TOKENS[:6]), atol=2e-4, rtol=0)
