import time

import httpx
import pytest

from tests.support.engines import model_file
from tests.support.service import Service, eventually, with_faults
from tests.support.streams import SteadyLoad, stream

pytestmark = pytest.mark.slow

SCALING = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 2}
QUICK = {"upscale_delay_s": 1, "downscale_delay_s": 3, "look_back_period_s": 2}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    folder, deployment = tmp_path_factory.mktemp("autoscaling"), {"autoscaling_config": SCALING | QUICK}
    good = model_file(tiny, "good", deployment=deployment, runtime_env=with_faults())
    with Service(folder) as service:
        yield service.start(good, model_file(folder / "absent", "bad", deployment=deployment))


def is_cold(service):
    status = service.status()
    serving = [kind for kind in status["actors"].values() if "aviary-model" in kind]
    return not (
        serving or status["placement_groups"] or any(model["replicas"] for model in status["models"].values())
    )


def stays_cold_while_polled(service):
    api, deadline = service.api(), time.monotonic() + 4
    while time.monotonic() < deadline:
        assert api.get("/health") == {"status": "ok"}
        assert api.get("/health/good") == {"status": "idle"}
        assert len(api.get("/v1/models")["data"]) == 2
        assert is_cold(service)
        time.sleep(0.2)


def test_models_wake_for_requests_only_and_go_back_to_zero(service):
    stays_cold_while_polled(service)
    with pytest.raises(httpx.TimeoutException):
        service.api().http.post("/v1/completions", json={"model": "good", "prompt": "owl"}, timeout=0.5)
    assert "absent: no such folder" in service.api("bad").complete("owl", 503)["error"]["message"]
    assert stream(service.client(), "good", max_tokens=5).usage[1] == 5
    eventually(lambda: is_cold(service))
    stays_cold_while_polled(service)


def test_load_adds_a_replica_and_its_end_removes_one_without_failing_a_request(service):
    def ask(_):
        return stream(service.client(), "good", max_tokens=60).texts[0]

    with SteadyLoad(ask, clients=1) as light:
        with SteadyLoad(ask, clients=5) as heavy:
            service.replicas("good", 2)
            eventually(
                lambda: all(replica["load"]["running"] for replica in service.model("good")["replicas"])
            )
        service.replicas("good", 1)
    assert light.errors == heavy.errors == []
    assert len(set(light.answers + heavy.answers)) == 1
