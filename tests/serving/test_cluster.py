"""An existing cluster: a head with no CPUs and two worker nodes. The tests run in order."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import engines
from tests.support.engines import job, make_engine, run
from tests.support.nodes import Nodes
from tests.support.service import Service, eventually, with_faults
from tests.support.streams import SteadyLoad, stream

pytestmark = pytest.mark.slow

NEIGHBOUR = """
import ray; from ray import serve
ray.init("auto")
options = {"num_cpus": 0, "resources": {"head": 1}}
hello = serve.deployment(name="hello", ray_actor_options=options)(lambda _: "hello")
serve.run(hello.bind(), name="neighbour", route_prefix="/neighbour")
"""


def model_file(*names, scaling=None, **settings):
    """The nodes' GPUs are only declared, so no model may take one unasked."""
    return engines.model_file(*names, scaling={"num_gpus_per_worker": 0} | (scaling or {}), **settings)


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        nodes.add(num_cpus=0, resources={"head": 10, "perch": 1})
        nodes.ids = [nodes.add(num_cpus=2, num_gpus=1) for _ in range(2)]
        yield nodes


def grid(tiny):
    scaling = {"num_workers": 4, "pipeline_stages": 2, "num_cpus_per_worker": 1}
    return model_file(tiny, "grid", init={"dtype": "float32"}, scaling=scaling)


@pytest.fixture(scope="module")
def service(tmp_path_factory, nodes, tiny):
    env = nodes.env | {"RAY_ADDRESS": nodes.address, "HF_TOKEN": "hf_madeUp"}
    with Service(tmp_path_factory.mktemp("cluster"), env, nodes.address) as service:
        with socket.create_server(("127.0.0.1", service.port)):
            printed = service.command("run", "--model", str(tiny), "--port", str(service.port), status=1)
        assert "Choose another --port" in printed
        service.start(grid(tiny), flags=["--no-blocking"])
        assert service.process.wait(60) == 0
        yield service


def perched(folder, model, **deployment):
    """The cluster has room for one of these."""
    scaling = {"resources_per_worker": {"perch": 1}}
    deployment["ray_actor_options"] = {"resources": {"head": 1}}
    return model_file(folder, model, scaling=scaling, deployment=deployment, runtime_env=with_faults())


def test_four_ranks_on_two_nodes_give_one_workers_tokens(service, nodes, tiny):
    single = make_engine(tiny, init={"dtype": "float32"})
    prompts = [list(range(20, 25)), list(range(20, 380))]
    expected = [
        output.text for output in run(single, *(job(prompt, 30, temperature=0) for prompt in prompts))
    ]
    answer = service.api("grid").complete(prompts, max_tokens=30, temperature=0, ignore_eos=True)
    assert [choice["text"] for choice in answer["choices"]] == expected
    workers = service.replicas("grid")[0]["workers"]
    assert {worker["node"] for worker in workers} == set(nodes.ids)
    assert sum(worker["weight_bytes"] for worker in workers) == single.weight_bytes
    assert "already running" in service.command("run", "--model", str(tiny), status=1)
    service.command("remove", "grid")


def test_what_can_never_fit_is_refused_with_the_key_to_change(service, tiny):
    greedy = model_file(
        tiny, scaling={"num_cpus_per_worker": 6, "resources_per_worker": {"accelerator_type_a10": 0.01}}
    )
    for command in ("check", "apply"):
        printed = service.command(command, *service.model_arguments(greedy), status=1)
        assert "needs 6 CPU, but the cluster has 4 CPU. Change scaling_config.num_cpus_per_worker." in printed
        assert "needs 0.01 accelerator_type_a10, but the cluster has 0 accelerator_type_a10." in printed


def test_a_fraction_of_a_gpu_is_reserved_and_a_missing_one_is_reported(service, tiny):
    import torch

    if torch.cuda.is_available():
        pytest.skip("the nodes' GPUs must be only declared")
    assert "torch finds none" in service.apply(
        model_file(tiny, scaling={"num_gpus_per_worker": 0.5}), status=1
    )
    assert service.status()["models"] == {}


def test_with_no_room_for_both_requests_wait_through_the_swap(service, tiny, other_tiny, tmp_path):
    service.apply(perched(tiny, "tiny"))
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    with SteadyLoad(lambda _: stream(service.client(), max_tokens=20).texts[0], clients=2) as load:
        assert "rolled over" in service.apply(perched(other_tiny, "tiny"))
        eventually(lambda: len(set(load.answers)) == 2)
        printed = service.apply(perched(broken, "tiny"), status=1)
    assert "the tokenizer cannot be loaded" in printed
    assert "previous version has been restored" in printed
    assert (load.errors, len(set(load.answers))) == ([], 2)
    assert stream(service.client(), max_tokens=20).texts[0] == load.answers[-1] != load.answers[0]
    service.command("remove", "tiny")


def test_two_cold_models_take_turns_in_one_place(service, tiny):
    names = ["finch", "robin"]
    service.apply(*(perched(tiny, name, autoscaling_config={"min_replicas": 0}) for name in names))
    with ThreadPoolExecutor() as pool:
        answers = []
        for name in names:
            answers.append(pool.submit(stream, service.client(), name, max_tokens=20))
            time.sleep(0.05)
    assert answers[0].result().same_answer(answers[1].result())
    [parked] = [name for name in names if service.model(name)["replicas"][0]["state"] == "parked"]
    assert stream(service.client(), parked, max_tokens=20).same_answer(answers[0].result())
    [parked] = [name for name in names if service.model(name)["replicas"][0]["state"] == "parked"]
    changed = perched(tiny, parked, autoscaling_config={"min_replicas": 0}, max_queued_requests=1)
    assert "rolled over" in service.apply(changed)  # At once: it is not woken for that.
    for name in names:
        service.command("remove", name)


def test_a_stream_outlives_its_node(service, nodes, tiny, record_property):
    on_a_worker_node = {"ray_actor_options": {"num_cpus": 0.5}}
    model = model_file(
        tiny, scaling={"num_cpus_per_worker": 1}, deployment=on_a_worker_node, runtime_env=with_faults()
    )
    service.apply(model)
    [replica] = service.replicas("tiny")
    node = replica["workers"][0]["node"]
    disturbed = stream(service.client(), disturb=lambda: nodes.signal(node, signal.SIGKILL))
    record_property("pause_s", disturbed.pause_s)
    assert disturbed.same_answer(stream(service.client()))
    assert service.replicas("tiny")[0]["workers"][0]["node"] != node


def test_check_says_what_an_autoscaler_is_waited_for(service, nodes, tiny):
    nodes.offer(CPU=8)
    arguments = service.model_arguments(model_file(tiny, "large", scaling={"num_cpus_per_worker": 6}))
    [note] = service.report("check", *arguments)["notes"]
    assert note.startswith("waiting for the autoscaler to add nodes: large needs 6 CPU")


def test_shutdown_leaves_other_apps_and_nothing_of_ours(service):
    subprocess.run([sys.executable, "-c", NEIGHBOUR], env=os.environ | service.env, check=True)
    service.command("shutdown")
    assert service.api().http.get("/neighbour").text == "hello"
    assert service.api().http.get("/health").status_code == 404
    eventually(
        lambda: (
            not any(
                "aviary" in kind or kind in ("Worker", "Coordinator")
                for kind in service.status()["actors"].values()
            )
        )
    )
    eventually(lambda: service.status()["placement_groups"] == 0)
