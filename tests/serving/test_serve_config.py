"""The CPU manifest's Serve config, deployed and edited through Serve's REST API as KubeRay does it.

The tests run in order.
"""

import json
import os
import signal
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import httpx
import openai
import pytest
import yaml

from tests.support.checkpoints import SMOL
from tests.support.engines import model_file
from tests.support.paths import ROOT
from tests.support.rest_nodes import RestNodes
from tests.support.service import Service, eventually, is_running, with_faults
from tests.support.streams import SteadyLoad, stream, stream_through_failover
from tests.support.wire import user

pytestmark = pytest.mark.slow

KEY = "a-key-from-a-secret"
SPEC = next(yaml.safe_load_all((ROOT / "deploy/kuberay/cpu.yaml").read_text()))["spec"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve-config")


@pytest.fixture(scope="module")
def nodes(folder, smol):
    [head] = SPEC["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    env = {each["name"]: each["value"] for each in head["env"] if "value" in each}
    (folder / "keys.yaml").write_text(f"keys: [{KEY}]")
    assert env["AVIARY_API_KEYS_FILE"] and env["AVIARY_STATE"]
    env["AVIARY_STATE"] = str(folder / "state")
    env |= {"AVIARY_API_KEYS_FILE": str(folder / "keys.yaml"), "RAY_SERVE_WORKER_PROXY_GRPC_PORT": "0"}
    with RestNodes(env) as nodes:
        nodes.head = nodes.add(num_cpus=0, memory=0)
        yield nodes


@pytest.fixture(scope="module")
def service(folder, nodes):
    with Service(folder, nodes.env | {"RAY_ADDRESS": nodes.address}, nodes.address) as service:
        yield service


@pytest.fixture(scope="module")
def config(service):
    config = yaml.safe_load(SPEC["serveConfigV2"])
    config["http_options"] |= {"host": "127.0.0.1", "port": service.port}
    return config


def arguments(config):
    return config["applications"][0]["args"]


def served(service):
    return [model.id for model in service.client(KEY).models.list()]


def workers(service, model):
    return [worker for replica in service.replicas(model) for worker in replica["workers"]]


def ask(service, model=SMOL):
    answer = service.client(KEY).chat.completions.create(
        model=model, messages=user("What is the capital of France?"), temperature=0
    )
    return answer.choices[0].message.content


def test_the_manifest_waits_for_its_worker_node_and_answers(nodes, service, config):
    nodes.rest("PUT", config)
    eventually(lambda: service.status().get("url"), 120)  # The router has begun.
    assert nodes.applications()["aviary"]["status"] == "DEPLOYING"
    [group] = SPEC["rayClusterConfig"]["workerGroupSpecs"]
    two_pods = dict.fromkeys(json.loads(group["rayStartParams"]["resources"][1:-1]), 2)
    worker_node = nodes.add(num_cpus=4, resources=two_pods)
    assert nodes.outcome("aviary")["status"] == "RUNNING"
    assert service.model(SMOL)["state"] == "ready"
    assert "Paris" in ask(service)
    assert [worker["node"] for worker in workers(service, SMOL)] == [worker_node]
    assert {app["status"] for app in nodes.applications().values()} == {"RUNNING"}
    assert httpx.get(f"{service.url}/health").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        service.client().models.list()


def test_an_edit_rolls_over_with_no_failed_request(nodes, service, config):
    [old] = workers(service, SMOL)
    arguments(config)["models"][0]["engine_config"]["generation"] = {"stopping_sequences": [" France"]}
    before = ask(service)
    with (
        SteadyLoad(lambda _: ask(service), clients=1) as load,
        SteadyLoad(lambda _: served(service), 1) as lists,
    ):
        eventually(lambda: load.answers)
        nodes.rest("PUT", config)
        assert nodes.outcome("aviary")["status"] == "RUNNING"
        count = len(load.answers)
        eventually(lambda: len(load.answers) > count + 1)
    assert load.errors == lists.errors == []
    assert list(dict.fromkeys(load.answers)) == [before, before.partition(" France")[0]]
    assert not is_running(old["pid"])
    assert metric(service, f'rollovers_total{{model_id="{SMOL}",outcome="done"}}') == 1


def metric(service, series):
    text = httpx.get(f"{service.url}/metrics", headers={"authorization": f"Bearer {KEY}"}).text
    return float(text.partition(f"aviary_{series} ")[2].split()[0])


def test_a_bad_edit_fails_the_app_and_the_old_version_serves_on(nodes, service, config):
    before, wrong = workers(service, SMOL), deepcopy(config)
    arguments(wrong)["log_fromat"] = "text"
    nodes.rest("PUT", wrong)
    app = nodes.outcome("aviary")
    assert app["status"] == "DEPLOY_FAILED"
    assert "log_fromat: unknown key; did you mean 'log_format'?" in app["message"]
    wrong = deepcopy(config)
    arguments(wrong)["models"][0]["engine_config"]["scheduler"] = {"policy": {"max_total_tokens": 10**6}}
    nodes.rest("PUT", wrong)
    app = nodes.outcome("aviary")
    assert app["status"] == "DEPLOY_FAILED"
    assert "The model has 8192 positions" in app["deployments"]["router"]["message"]
    assert ask(service)
    assert workers(service, SMOL) == before


def test_undoing_a_failed_edit_starts_routers_that_apply_it(nodes, service, config):
    def router():
        """The one before it, or one that failed, may still be stopping."""
        replicas = nodes.applications()["aviary"]["deployments"]["router"]["replicas"]
        return len(replicas) == 1 and replicas[0]["replica_id"]

    before = workers(service, SMOL), eventually(router)
    nodes.rest("PUT", config)
    assert nodes.outcome("aviary")["status"] == "RUNNING"
    assert workers(service, SMOL) == before[0]
    assert eventually(router) != before[1]


def test_the_original_layout_of_an_app_a_model_and_a_router(nodes, service, config, tiny, folder):
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump(model_file(tiny, "birds/tiny")))
    shared = {"runtime_env": with_faults(0.03, folder / "hurry")}
    config["applications"][0] |= shared | {"args": {"models": {"birds/tiny": str(path)}}}
    own = {"name": "tiny", "route_prefix": "/birds--tiny", "import_path": "aviary.backend:llm_application"}
    config["applications"].append(own | shared | {"args": {"model": str(path)}})
    no_keys = {"env_vars": {"AVIARY_API_KEYS_FILE": ""}}
    cold = model_file(tiny, "cold", deployment={"autoscaling_config": {"min_replicas": 0}})
    keyless = {"name": "keyless", "route_prefix": "/keyless", "runtime_env": no_keys, "args": {"model": cold}}
    config["applications"].append(own | keyless)
    nodes.rest("PUT", config)
    assert [nodes.outcome(app["name"])["status"] for app in config["applications"]] == ["RUNNING"] * 3
    assert sorted(served(service)) == ["birds/tiny", "cold"]
    assert len(workers(service, "birds/tiny")) == 1
    below = service.client(KEY).with_options(base_url=f"{service.url}/birds--tiny/v1")
    assert stream(below, "birds/tiny", max_tokens=5).usage[1] == 5
    assert httpx.get(f"{service.url}/birds--tiny/health").status_code == 200
    assert httpx.get(f"{service.url}/birds--tiny/v1/models").status_code == 401
    assert "needs an API key" in httpx.get(f"{service.url}/keyless/v1/models").json()["error"]["message"]


_CALLER = """
import json, ray
from ray import serve
from aviary.errors import ContextTooLong, InvalidRequest

ray.init(log_to_driver=False)
handle, settings = serve.get_app_handle("tiny"), {"max_tokens": 6, "temperature": 0}
chat = [{"role": "user", "content": "owl"}]
found = {
    "text": handle.generate.remote("owl", **settings).result().text,
    "batch": [each.text for each in handle.batch_generate.remote([chat, "owl"] * 200, **settings).result()],
    "stream": "".join(each.text for each in handle.options(stream=True).stream.remote(chat, **settings)),
}
for name, call, kind in [
    ("too long", handle.batch_generate.remote(["owl", "owl " * 3000]), ContextTooLong),
    ("misspelt", handle.generate.remote("owl", temprature=1), InvalidRequest),
]:
    try:
        call.result()
    except kind as error:
        found[name] = str(error)
print(json.dumps(found))
"""


def test_a_handle_generates_what_the_routes_do(service, folder):
    (folder / "hurry").touch()
    output = subprocess.check_output([sys.executable, "-c", _CALLER], env=service.env, timeout=240)
    (folder / "hurry").unlink()
    found, client = json.loads(output.splitlines()[-1]), service.client(KEY)
    settings = {"model": "birds/tiny", "max_tokens": 6, "temperature": 0}
    text = client.completions.create(prompt="owl", **settings).choices[0].text
    chat = client.chat.completions.create(messages=user("owl"), **settings).choices[0].message.content
    assert (found["text"], found["stream"]) == (text, chat)
    assert found["batch"] == [chat, text] * 200  # More than the model's queue holds.
    assert "2048" in found["too long"] or "2047" in found["too long"]
    assert "temprature" in found["misspelt"]


def test_a_stream_outlives_its_worker_and_an_edit(nodes, service, config, folder):
    [worker] = workers(service, "birds/tiny")

    def routers():
        return {each["state"] for each in nodes.applications()["aviary"]["deployments"]["router"]["replicas"]}

    def disturb():
        arguments(config)["revision"] = 2
        del config["applications"][2]
        nodes.rest("PUT", config)
        eventually(lambda: nodes.applications()["aviary"]["deployments"] and "STOPPING" in routers(), 120)
        assert workers(service, "birds/tiny") == [worker]
        os.kill(worker["pid"], signal.SIGKILL)
        (folder / "hurry").touch()

    disturbed = stream_through_failover(service.client(KEY), "birds/tiny", disturb, max_tokens=2000)
    assert workers(service, "birds/tiny") != [worker]
    assert disturbed.same_answer(stream(service.client(KEY), "birds/tiny", max_tokens=2000))
    assert nodes.outcome("aviary")["status"] == "RUNNING"
    assert served(service) == ["birds/tiny"]  # A deleted app's model has gone with it.
    assert metric(service, 'failovers_total{model_id="birds/tiny"}') == 1, disturbed.pause_s


def take_aviary_away(nodes, service, config):
    nodes.rest("PUT", config | {"applications": []})
    eventually(lambda: not nodes.applications())
    eventually(lambda: "Coordinator" not in service.status()["actors"].values())
    eventually(lambda: service.status()["placement_groups"] == 0)


def test_a_config_without_aviary_takes_all_of_it_away(nodes, service, config):
    take_aviary_away(nodes, service, config)


def test_a_first_start_outlasts_its_causes_and_gives_way_to_an_edit(nodes, service, config, tiny, folder):
    def deploy(name):
        args = {"models": [model_file(folder / name, name)], "keep_trying": True}
        app = {"name": "aviary", "import_path": "aviary.backend:router_application", "args": args}
        nodes.rest("PUT", config | {"applications": [app]})
        eventually(
            lambda: f"{name}: no such folder" in service.status().get("delays", {}).get("aviary", ""), 120
        )

    deploy("mistyped")
    deploy("late")
    assert "The app aviary has yet to start: late" in service.command("status")
    assert nodes.applications()["aviary"]["status"] == "DEPLOYING"
    for name in ("mistyped", "late"):
        (folder / name).symlink_to(tiny)
    assert nodes.outcome("aviary")["status"] == "RUNNING"
    assert (served(service), service.status()["delays"]) == (["late"], {})
    take_aviary_away(nodes, service, config)


def test_serve_run_the_managing_commands_and_serve_shutdown(nodes, service, folder):
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking"]
    command += ["aviary.backend:router_application", "models=tiny.yaml", "routers=2"]
    subprocess.run(command, env=service.env, cwd=folder, check=True, timeout=240, capture_output=True)
    assert served(service) == ["birds/tiny"]
    assert service.status()["routers"] == 2
    assert service.command("remove", "birds/tiny") == "birds/tiny: removed\n"
    assert served(service) == []
    nodes.rest("DELETE")
    eventually(lambda: "Coordinator" not in service.status()["actors"].values())
