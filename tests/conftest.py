import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OMP_WAIT_POLICY": "PASSIVE",  # Spinning threads would starve the tests that run beside them.
}
for name in ("RAY_ADDRESS", "AVIARY_API_KEY", "AVIARY_API_KEYS", "AVIARY_API_KEYS_FILE", "AVIARY_KERNELS"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share their fixtures, and all of tests/http shares one service."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(folder if folder == "http" else f"{folder}-{item.path.stem}"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.make_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    """The same shape as `tiny`, with other weights."""
    return checkpoints.make_tiny(tmp_path_factory.mktemp("other-tiny"), seed=1)


@pytest.fixture(scope="session")
def heron(tmp_path_factory):
    """A 256-token model with a tokenizer like Llama 2's."""
    folder = tmp_path_factory.mktemp("heron")
    return checkpoints.make_tiny(folder, sentencepiece=True, max_position_embeddings=256)


@pytest.fixture(scope="session")
def smol():
    return checkpoints.download(checkpoints.SMOL)
