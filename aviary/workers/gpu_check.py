"""`aviary check --gpus`: a kernel and a collective, on ranks that are set up as a model's workers are."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from aviary.addresses import listening_socket
from aviary.cluster.environment import collective_variables
from aviary.errors import SetupError
from aviary.workers.launchers.gpus import Seat, gpu_variables, order_seats

_MEGABYTES, _REPEATS = 64, 5
_TIMEOUT_S = 300


class Finding(NamedTuple):
    host: str
    gpu: str
    name: str = ""
    gb_per_s: float = 0  # The all-reduce's throughput.
    problem: str = ""


def check_this_machine(gpus: Sequence[str], device: str = "cuda") -> list[Finding]:
    """Test a Triton kernel and an all-reduce on these GPUs. Return each one's throughput or its problem."""
    if not gpus:
        raise SetupError("This machine has no GPU that torch can use. For a cluster's, pass --address.")
    with tempfile.TemporaryDirectory(prefix="aviary-") as folder, ThreadPoolExecutor(len(gpus)) as threads:
        seats = [Seat("127.0.0.1", gpu) for gpu in gpus]
        return list(threads.map(partial(_run_rank, seats, f"{folder}/store", device), range(len(seats))))


def check_cluster() -> list[Finding]:
    """Test a kernel and an all-reduce on the Ray cluster's free GPUs. Return each one's GB/s or problem."""
    import ray

    if not (count := int(ray.available_resources().get("GPU", 0))):
        raise SetupError("The cluster has no free GPU. Add a node, or remove a model.")

    class Holder:
        """A Ray actor that reserves one GPU for the test."""

        def seat(self) -> Seat:
            """Return this actor's node address and GPU."""
            return Seat(ray.util.get_node_ip_address(), str(ray.get_gpu_ids()[0]))

        def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
            """Run a function in this actor's process."""
            return function(*arguments)

    actor_class: Any = ray.remote(Holder)
    actors = [actor_class.options(num_cpus=0, num_gpus=1).remote() for _ in range(count)]
    try:
        seats = ray.get([actor.seat.remote() for actor in actors], timeout=_TIMEOUT_S)
        actors, seats = ([each[at] for at in order_seats(seats)] for each in (actors, seats))
        store = ray.get(actors[0].call.remote(_free_port, seats[0].node))
        return list(
            ray.get(
                [
                    actor.call.remote(_run_rank, seats, store, "cuda", rank)
                    for rank, actor in enumerate(actors)
                ]
            )
        )
    except ray.exceptions.RayError as error:
        raise SetupError(f"The GPUs could not be held: {str(error).strip().splitlines()[-1]}") from None
    finally:
        for actor in actors:
            ray.kill(actor)


def _free_port(host: str) -> int:
    with listening_socket(host, 0) as listener:
        return int(listener.getsockname()[1])


def _run_rank(seats: Sequence[Seat], store: str | int, device: str, rank: int) -> Finding:
    """Run one rank's GPU test in a subprocess, and return its all-reduce throughput or its problem.

    `seats` has each rank's node and GPU, and `store` is the file or port at which the ranks meet. The
    subprocess is killed if NCCL hangs.
    """
    seat, given = seats[rank], json.dumps([rank, len(seats), seats[0].node, store, device])
    environment = collective_variables(seat.node) | dict(os.environ) | gpu_variables(seat, seats)
    command = [sys.executable, "-P", "-m", __name__, given]
    try:
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Finding(
            *seat, problem=f"It did not meet the others within {_TIMEOUT_S} s. Check the firewall."
        )
    if ended.returncode:
        return Finding(*seat, problem=(ended.stderr.strip() or "It crashed.").splitlines()[-1])
    return Finding(*seat, *json.loads(ended.stdout.splitlines()[-1]))


def _launch_kernel(device: str) -> None:
    """Run the Triton sampling kernel on a known input, and raise SetupError if it fails or is wrong.

    This also tests the machine's C compiler, with which Triton builds its launcher.
    """
    import torch

    from aviary.kernels.interface import Draw

    try:
        from aviary.kernels.gpu.sampler import sample

        drawn = sample(torch.eye(4, device=device)[2:3], [Draw(0, 0, 0, 1, 0, 1, 0)]).tolist()
    except Exception as error:  # Triton, the compiler and the driver each have their own kinds.
        reason = (str(error).strip() or repr(error)).splitlines()[-1]
        raise SetupError(
            f"Triton cannot launch a kernel: {reason} It needs a C compiler and Python's headers, "
            "such as gcc and python3-dev."
        ) from None
    if drawn != [2]:
        raise SetupError(
            "A Triton kernel gave a wrong result. Check that the driver suits this build of torch."
        )


def _measure(rank: int, count: int, host: str, meeting: str | int, device: str) -> tuple[str, float]:
    """As one of `count` ranks, launch a kernel and time all-reduces. Return the device's name and GB/s.

    `meeting` is the torch.distributed store's file, or its port on `host`. Raise SetupError for wrong sums.
    """
    import torch

    from aviary.modeling.group import RankGroup
    from aviary.modeling.sharding import Place

    if device == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            "torch finds no GPU. Install its CUDA build, and a driver that is new enough for it."
        )
    _launch_kernel(device)
    dist: Any = torch.distributed
    if isinstance(meeting, str):
        store = dist.FileStore(meeting, count)
    else:
        listener = None if rank else listening_socket(host, meeting).detach()
        store = dist.TCPStore(host, meeting, count, rank == 0, master_listen_fd=listener)
    RankGroup(Place(rank, count), store, device)
    rows, began = torch.ones(_MEGABYTES << 18, device=device), time.perf_counter()
    for _ in range(_REPEATS):
        dist.all_reduce(rows)
    if not torch.allclose(rows, torch.tensor(float(count) ** _REPEATS, device=device)):
        raise SetupError("The sums are wrong. Turn off the IOMMU and PCIe's ACS, or set NCCL_P2P_DISABLE=1.")
    rate = _REPEATS * rows.nbytes / (time.perf_counter() - began) / 1e9
    return torch.cuda.get_device_name() if device == "cuda" else device, rate


if __name__ == "__main__":
    try:
        print(json.dumps(_measure(*json.loads(sys.argv[1]))), flush=True)
    except SetupError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # A collective may still hold a thread.
