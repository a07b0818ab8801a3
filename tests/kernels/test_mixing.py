import pytest
import torch

from aviary.kernels.reference.kernels import ReferenceKernels
from tests.support.mixing import CASES, run_case


@pytest.mark.parametrize("name", CASES)
def test_every_row_matches_the_reference(native, name):
    actual, expected = run_case(native, name), run_case(ReferenceKernels(torch.float32), name)
    rounds = native.rounds_inputs or "int8" in name
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max() < (
        2e-2 if rounds else 1e-4
    )
