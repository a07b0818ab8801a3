import gc
import os
import secrets
from collections import Counter
from functools import cache
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support import checkpoints, families, s3
from tests.support.conformance import DESCRIPTION, answers_conform  # noqa: F401

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OMP_WAIT_POLICY": "PASSIVE",  # Spinning threads would starve the tests that run beside them.
}
for name in [*os.environ]:
    if name.startswith(("ANTHROPIC_", "AVIARY_", "OPENAI_", "OTEL_")) or name in (
        "RAY_ADDRESS",
        "GPT4_API_KEY",
    ):
        os.environ.pop(name, None)

# torch is imported only now, since OpenMP reads its wait policy as it loads.
if not import_module("torch").cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are imported by then, so its examples would
# change with the tests that ran before. It has no setting for that.
providers.is_local_module_file = lambda _: False


def _group(item):
    """A file's tests share their fixtures, and some folders have one service each."""
    folder = item.path.parent.name
    return folder if folder in ("http", "agentic", "tasks") else f"{folder}-{item.path.stem}"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Keep each group on one process. Start the longest groups first, so that no core idles at the end."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    yield
    if hasattr(config, "workerinput"):
        sizes = Counter(map(_group, items))
        long = {_group(item) for item in items if item.get_closest_marker("timeout")}
        items.sort(key=lambda item: (_group(item) not in long, -sizes[_group(item)], _group(item)))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that the tests have imported.


def pytest_terminal_summary(terminalreporter):
    """Many tests pass without it, on the SDK's types alone."""
    if not DESCRIPTION.exists():
        terminalreporter.write_line(
            f"No answer was checked against OpenAI's description: {DESCRIPTION} is missing.", yellow=True
        )


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Freeze what earlier files imported or kept. Walking it would pause the servers that run in threads."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_data_folder(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ["AVIARY_PACKED_GB"] = "0"  # Or each service would write its own copy of each real model.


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
def variant(tmp_path_factory):
    """Makes a tiny checkpoint of one of `families.VARIANTS`."""
    return cache(lambda name: families.make_variant(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def smol():
    return checkpoints.download(checkpoints.SMOL)


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with s3.running_s3(tmp_path_factory.mktemp("s3")) as (port, _):
        yield port


@pytest.fixture
def bucket_state(s3_port, monkeypatch):
    """An empty prefix in a real S3 server, whose credentials are in the environment."""
    for name, value in (s3.CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}"}).items():
        monkeypatch.setenv(name, value)
    return f"s3://private/{secrets.token_hex(4)}"
