"""One embedded service, with several models side by side, for all the tests that only send requests."""

import pytest

from tests.support.checkpoints import MINILM, SMOL, download
from tests.support.engines import model_file
from tests.support.service import Service, with_faults


@pytest.fixture(scope="package")
def service(tmp_path_factory, tiny, heron, smol):
    slow = {"max_ongoing_requests": 2, "max_queued_requests": 4}
    models = [
        SMOL,
        model_file(download(MINILM), MINILM, init={"dtype": "float32"}),
        model_file(tiny, "tiny"),
        model_file(heron, "heron"),
        model_file(tiny, "slow", runtime_env=with_faults(0.02), deployment=slow),
    ]
    with Service(tmp_path_factory.mktemp("service")) as service:
        yield service.start(*models, flags=["--embedded", "--keep-alive-s", "1"])


@pytest.fixture(scope="package")
def api(service):
    return service.api("tiny")
