import pytest

from aviary.kernels.native import NativeKernels
from tests.support.engines import NATIVE


@pytest.fixture(params=[*NATIVE, "avx512_emulated"])
def native(request):
    return NativeKernels(request.param, threads=2)
