"""One service for each deployer, shared by this folder's tests, and a new fake one for whoever asks."""

import pytest

from aviary.config.service import ApiKey, digest_key
from tests.support.engines import model_file
from tests.support.fake_deployer import ADMIN_KEY, READ_KEY, FakeService
from tests.support.service import Service

KEY = "sk-environment"
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
WITH_KEY = {"keys": [ApiKey(digest=digest_key(KEY.encode()))]}


def owl_file(tiny):
    return model_file(tiny, "owl") | {"price": {"input": 0.1, "cached_input": 0.01, "output": 0.3}}


@pytest.fixture(scope="package", params=["fake", "embedded", pytest.param("ray", marks=pytest.mark.slow)])
def service(request, tmp_path_factory, tiny):
    """It serves `owl`, which the tests leave as it is."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "fake":
        with FakeService(folder, **WITH_KEY) as service:
            service.apply(owl_file(tiny))
            yield service
        return
    env = {"AVIARY_API_KEY": KEY, "AVIARY_ADMIN_KEY": ADMIN_KEY, "AVIARY_ADMIN_READ_KEY": READ_KEY}
    flags = ["--embedded"] if request.param == "embedded" else ["--routers", "2"]
    with Service(folder, env) as service:
        yield service.start(
            owl_file(tiny), flags=[*flags, "--admin-allow", str(tmp_path_factory.getbasetemp())]
        )


@pytest.fixture
def fake(tmp_path):
    with FakeService(tmp_path, **WITH_KEY) as service:
        service.apply(model_file("acme/owl", "owl"))
        yield service


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def refusal(response, status=400):
    return ok(response, status)["error"]["message"]


def new_key(service, name, **fields):
    return ok(service.admin().post("/keys", json={"name": name} | fields))["key"]
