"""Two embedded services that share a state, behind a real nginx, as the chart's standalone pods are."""

import json
import signal
from pathlib import Path

import httpx
import pytest

from tests.service.conftest import new_key, ok
from tests.support.engines import model_file
from tests.support.helm import needs_helm, render
from tests.support.manifests import documents, find_all
from tests.support.nginx import for_two, needs_nginx, running_nginx
from tests.support.service import Service, eventually, with_faults
from tests.support.streams import SteadyLoad, stream
from tests.support.wire import Api

pytestmark = [pytest.mark.slow, needs_nginx]

ASK = {"max_tokens": 8, "seed": 5, "ignore_eos": True}


def test_one_is_killed_and_each_is_upgraded_and_no_request_fails(tmp_path, tiny, bucket_state):
    def start(service, description):
        model = model_file(tiny, runtime_env=with_faults(0.005), model_description=description)
        service.start(
            model, flags=["--embedded", "--restore", "--service-name=pods", "--state", bucket_state]
        )

    def await_more(load):
        served = len(load.answers)
        eventually(lambda: len(load.answers) > served + 10)

    def spent(service, key):
        return service.api(key=key).http.get("/v1/usage").json().get("tokens_this_month")

    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        Service(tmp_path / "a", {"AVIARY_ADMIN_KEY": "admin"}) as one,
        Service(tmp_path / "b", {"AVIARY_ADMIN_KEY": "admin"}) as two,
        running_nginx(tmp_path, *for_two(one.url, two.url)) as url,
    ):
        start(one, "old")
        key, revoked = new_key(one, "steady", tokens_per_month=10**9), new_key(one, "revoked")
        small = new_key(one, "small", tokens_per_month=10)
        ok(one.admin().delete("/keys/revoked"))
        expected = one.api("tiny", small).text([11, 12], **ASK)
        start(two, "old")
        assert spent(two, small) == 10

        api = Api(url, "tiny", key)
        with SteadyLoad(lambda _: api.text([11, 12], **ASK)) as load:
            await_more(load)
            before_kill = len(load.answers)
            eventually(lambda: min(spent(one, key), spent(two, key)) >= 10 * before_kill)
            one.process.kill()
            await_more(load)
            start(one, "old")
            for service in (one, two):

                def stop(service=service):
                    service.process.send_signal(signal.SIGTERM)

                assert stream(service.client(key), disturb=stop).usage[1] == 200
                assert service.process.wait(60) == 0
                await_more(load)
                start(service, "new")
        assert (load.errors, set(load.answers)) == ([], {expected})

        for service in (one, two):
            assert service.api(key=key).get("/v1/models/tiny")["description"] == "new"
            service.api("tiny", revoked).complete("owl", 401)
            service.api("tiny", small).complete("owl", 429)
        eventually(lambda: spent(one, key) == spent(two, key) >= 10 * before_kill + 400)


def test_a_stopping_service_refuses_connections_and_answers_those_that_it_has(tmp_path, tiny):
    with Service(tmp_path) as service:
        service.start(model_file(tiny, runtime_env=with_faults(0.02)), flags=["--embedded"])

        def refuses():
            try:
                httpx.get(f"{service.url}/v1/models", trust_env=False).raise_for_status()
            except httpx.ConnectError:
                return True

        def stop():
            service.process.send_signal(signal.SIGTERM)
            eventually(refuses, period_s=0)

        assert stream(service.client(), disturb=stop).usage[1] == 200


@needs_helm
def test_the_charts_pod_serves_and_passes_its_probes(tmp_path, tiny):
    stops = ["$(HOME)", "é\n"]
    model = model_file(tiny, generation={"stopping_sequences": stops})
    ((container,),) = find_all(documents(render({"mode": "standalone", "models": [model]})), "containers")
    (tmp_path / "keys.yaml").write_text("keys: [sk-test]")
    env = {each["name"]: str(tmp_path / Path(each["value"]).name) for each in container["env"]}
    flags = [each.replace("$$", "$") for each in container["args"][2:]]  # As a kubelet does.
    with Service(tmp_path, env) as service:
        service.start(flags=[*flags, "--host=127.0.0.1"])
        for probe in find_all(container, "httpGet"):
            assert service.api().http.get(probe["path"]).is_success
        service.api("tiny").complete("owl", 401)
        assert service.api("tiny", "sk-test").text([11, 12], **ASK)
        (kept,) = (tmp_path / "state/service-v2").glob("models.aviary-*.json")
        assert next(find_all(json.loads(kept.read_text()), "stopping_sequences")) == stops
