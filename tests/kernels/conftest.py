import pytest

from aviary.kernels.native import NativeKernels
from tests.support.engines import KERNELS


@pytest.fixture(params=[*KERNELS, "amx_emulated"])
def native(request):
    return NativeKernels(request.param, threads=2)
