"""One embedded service with keys and a scripted model."""

import os
import signal

import anthropic
import pytest

from tests.support.script import Script
from tests.support.service import Service

KEY, OTHER_KEY = "sk-wren", "sk-owl"
KEYS = {"AVIARY_API_KEYS": f"{KEY},{OTHER_KEY}"}


@pytest.fixture(scope="package")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="package")
def service(tmp_path_factory, script):
    with Service(tmp_path_factory.mktemp("agents"), KEYS) as service:
        short = script.model("short", policy={"max_total_tokens": 200})
        yield service.start(script.model(), short, flags=["--embedded", "--keep-alive-s", "0.2"])


@pytest.fixture(scope="package")
def api(service):
    return service.api("wren", KEY)


@pytest.fixture(scope="package")
def claude(service):
    return anthropic.Anthropic(
        base_url=service.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def kill_worker(service):
    return lambda: os.kill(service.replicas("wren")[0]["workers"][0]["pid"], signal.SIGKILL)
