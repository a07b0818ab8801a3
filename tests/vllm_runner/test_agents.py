"""The tests of Messages, Responses and reasoning with a scripted model, run on vLLM."""

from pathlib import Path

import pytest

from tests.agentic import conftest as native
from tests.agentic import test_fields as fields
from tests.agentic import test_messages as messages
from tests.agentic import test_responses as responses
from tests.support.script import Script
from tests.support.service import Service
from tests.vllm_runner.support import VARIABLES, needs_vllm, take_tests

pytestmark = [needs_vllm, pytest.mark.slow]

take_tests(
    globals(),
    *(fields, messages, responses),
    but=(
        "test_a_stream_outlives_its_worker",  # test_http.py has these, with one start of vLLM for several.
        "test_a_stream_outlives_its_worker_and_is_pinged_meanwhile",
        "test_what_was_stored_opens_after_a_restart",  # It starts a service of its own.
    ),
)
api = pytest.fixture(native.api.__wrapped__)
claude = pytest.fixture(native.claude.__wrapped__)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def service(tmp_path_factory, script):
    script.says("Hoot.")
    arguments = ["--enforce-eager", "--block-size", "32", "--logits-processors", "recite:Recite"]
    wren = script.model(runner="vllm", vllm_args=arguments, policy={"max_batch_total_tokens": 131072})
    wren["engine_config"]["runtime_env"]["env_vars"]["PYTHONPATH"] = str(Path(__file__).with_name("scripted"))
    short = script.model("short", policy={"max_total_tokens": 200})
    with Service(tmp_path_factory.mktemp("agents"), native.KEYS | VARIABLES) as service:
        yield service.start(wren, short, flags=["--embedded", "--keep-alive-s", "0.2"])
