"""vLLM on a Ray cluster of two nodes. The tests run in order, and share its starts."""

import os
import signal

import pytest

from tests.support.engines import model_file, reference_greedy, tokenizer_of
from tests.support.nodes import Nodes
from tests.support.service import Service, eventually, is_running
from tests.support.streams import SteadyLoad, stream
from tests.vllm_runner.support import VARIABLES, family_of, needs_vllm, on_vllm, socket_of, through_loss

pytestmark = [needs_vllm, pytest.mark.slow]

SETTINGS = {"init": {"dtype": "float32"}, "deployment": {"health_check_timeout_s": 3}}
GREEDY = {"temperature": 0, "max_tokens": 300}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    nodes = Nodes()
    nodes.env |= VARIABLES
    with nodes:
        nodes.add(num_cpus=1)
        nodes.add(num_cpus=1)
        with Service(tmp_path_factory.mktemp("ray"), nodes.env, nodes.address) as service:
            yield service.start(model_file(tiny, **SETTINGS), flags=["--address", nodes.address])


def test_a_rollover_from_the_native_engine_fails_no_request_and_changes_no_greedy_answer(service, tiny):
    client = service.client()
    with SteadyLoad(lambda _: stream(client, temperature=0, max_tokens=20), clients=2) as load:
        service.apply(on_vllm(tiny, **SETTINGS))
        before = len(load.answers)
        eventually(lambda: len(load.answers) > before + 4)
    assert not load.errors and all(each.same_answer(load.answers[0]) for each in load.answers)
    assert service.replicas("tiny")[0]["workers"][0]["kernels"] == "vllm"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_a_stream_outlives_vllm(service, number):
    assert through_loss(service, number, **GREEDY).same_answer(stream(service.client(), **GREEDY))


def test_one_vllm_spans_two_nodes_and_none_of_it_outlives_its_replica(service, tiny):
    apart = {"num_workers": 2, "placement_strategy": "STRICT_SPREAD"}
    service.apply(
        on_vllm(
            tiny, scaling=apart, runtime_env={"env_vars": {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}}, **SETTINGS
        )
    )
    [replica] = service.replicas("tiny")
    assert len({worker["node"] for worker in replica["workers"]}) == 2
    prompt = list(range(20, 50))
    text = service.api("tiny").text(prompt, temperature=0, max_tokens=20, ignore_eos=True)
    assert text == tokenizer_of(tiny).vocabulary.decode(reference_greedy(tiny, prompt, 20))
    processes = [each for worker in replica["workers"] for each in family_of(worker["pid"])]
    folder = socket_of(replica["workers"][0]["pid"]).parent
    os.kill(replica["pid"], signal.SIGKILL)
    eventually(lambda: not any(is_running(each.pid) for each in processes) and not folder.exists(), 30)
