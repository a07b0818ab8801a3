import pytest

from tests.support.checkpoints import make_tiny
from tests.vllm_runner.support import WIDE_HEADS


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("tiny"), **WIDE_HEADS)
