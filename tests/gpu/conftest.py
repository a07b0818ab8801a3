import pytest
import torch

pytest.importorskip("triton")

from aviary.kernels.gpu.kernels import TritonKernels

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def triton_kernels(dtype):
    return TritonKernels(dtype) if HAS_GPU else TritonKernels(dtype, "cpu", processors=4)


# The interpreter has no bfloat16.
@pytest.fixture(params=["float16", "bfloat16", "float32"] if HAS_GPU else ["float16"])
def dtype(request):
    return getattr(torch, request.param)


def assert_near(actual, expected, dtype, slack=1):
    """Each row's error, relative to its size."""
    errors = (actual.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    assert errors.max() < slack * {torch.float32: 1e-3, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
