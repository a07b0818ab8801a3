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

# These mostly wait for processes and timers, so they run beside the rest.
WAITING = ("test_autoscaling.py", "test_cluster.py", "test_failover.py", "test_rollover.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group("waiting" if item.path.name in WAITING else "working"))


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
