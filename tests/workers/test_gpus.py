"""How groups are set up on GPUs, as far as gloo can show it."""

import subprocess
import threading

import pytest
import torch.distributed as dist

from aviary.cluster.environment import collective_variables
from aviary.errors import SetupError
from aviary.modeling.group import RankGroup
from aviary.workers.gpu_check import check_this_machine
from aviary.workers.launchers.gpus import Seat, gpu_variables, order_seats
from tests.support.service import AVIARY


def test_ranks_go_by_node_and_gpu_and_each_sees_its_neighbours():
    seats = [Seat("b", "10"), Seat("a", "1"), Seat("b", "2"), Seat("a", "0")]
    assert order_seats(seats) == [2, 0, 3, 1]
    assert [gpu_variables(seat, seats)["CUDA_VISIBLE_DEVICES"] for seat in seats] == [
        "10,2",
        "1,0",
        "2,10",
        "0,1",
    ]
    on_cpus = [seat._replace(gpu="") for seat in seats]
    assert (order_seats(on_cpus), gpu_variables(on_cpus[0], on_cpus)) == ([0, 1, 2, 3], {})


def test_nccl_is_told_the_clusters_interface():
    variables = collective_variables("127.0.0.1")
    assert variables == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NVLS_ENABLE": "0"}


def test_a_first_collective_that_hangs_is_an_error_with_advice(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(dist, "all_reduce", lambda _: released.wait())
    with pytest.raises(SetupError, match=r"did not end within 0\.1 s.*NCCL_SOCKET_IFNAME"):
        RankGroup().try_collective(0.1)
    released.set()


@pytest.mark.slow
def test_the_check_runs_a_collective_and_names_what_is_missing():
    assert [(each.gb_per_s > 0, each.problem) for each in check_this_machine("01", "cpu")] == [(True, "")] * 2
    assert "torch finds no GPU" in check_this_machine(["99"])[0].problem
    env = {"CUDA_VISIBLE_DEVICES": ""}
    refused = subprocess.run([AVIARY, "check", "--gpus"], env=env, capture_output=True, text=True)
    assert refused.returncode == 1 and "has no GPU" in refused.stderr


@pytest.mark.slow
def test_the_check_fails_where_triton_cannot_launch(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    [finding] = check_this_machine("0", "cpu")
    assert finding.problem.startswith("Triton cannot launch a kernel") and "C compiler" in finding.problem
