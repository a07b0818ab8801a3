"""The operations and the weight formats of recent families."""

import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.gpu.conftest import assert_near, triton_kernels
from tests.support.mixing import CASES, run_case
from tests.support.tensors import BLOCK_KINDS, random_blocks


@pytest.mark.parametrize("name", CASES)
def test_every_row_matches_the_reference(dtype, name):
    expected = run_case(ReferenceKernels(torch.float32), name)
    assert_near(run_case(triton_kernels(dtype), name), expected, dtype, slack=10 if "int8" in name else 3)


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
