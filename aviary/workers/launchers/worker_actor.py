"""A rank's Ray actor. It imports little, so that its forker's imports begin early."""

import asyncio
import secrets
import socket
from typing import TYPE_CHECKING

import ray

from aviary.addresses import listening_socket
from aviary.cluster import ray_private
from aviary.cluster.cpu_use import CpuUse, measure_cpu_use
from aviary.workers.launchers.forker import ForkedWorker, Forker, worker_environment
from aviary.workers.launchers.gpus import Seat

if TYPE_CHECKING:
    from aviary.workers.channel import Address
    from aviary.workers.worker import Assignment


class WorkerActor:
    """Holds one rank's resources, and forks its workers, which it outlives."""

    def __init__(self, for_vllm: bool) -> None:
        """Start this rank's fork server, with a vLLM worker's imports if `for_vllm`."""
        self._host = ray.util.get_node_ip_address()
        self._store_socket: socket.socket | None = None
        self._forker = Forker(worker_environment(), for_vllm=for_vllm)
        self._worker: ForkedWorker | None = None

    def seat(self) -> Seat:
        """Return this actor's node and GPU."""
        context = ray.get_runtime_context()
        return Seat(context.get_node_id(), ",".join(context.get_accelerator_ids().get("GPU", ())))

    def open_store(self, *, one_node: bool) -> tuple[str, int] | str:
        """Return where the ranks' torch.distributed store will be: a file's path if they share one node.

        Otherwise open a listening socket for the next worker, and return its host and port.
        """
        if one_node:  # torch's TCP store asks DNS for its peers' names, even on loopback.
            return str(ray_private.session_folder() / f"aviary-group-{secrets.token_hex(8)}")
        # Left to itself, it would listen on every interface.
        self._store_socket = listening_socket(self._host, 0)
        return self._host, self._store_socket.getsockname()[1]

    def run(self, assignment: "Assignment", group: "Address", variables: dict[str, str]) -> None:
        """Fork a worker for the model and rank in `assignment`, and return when it has ended.

        It connects to its worker group at `group`, and adds `variables` to its environment.
        """
        from aviary.workers.worker import Site

        self._worker = self._forker.fork(self._store_socket)
        if self._store_socket:
            self._store_socket.close()
            self._store_socket = None
        self._worker.run(
            assignment, group, Site(ray.get_runtime_context().get_node_id(), self._host), variables
        )

    def measure(self, pid: int, with_descendants: bool) -> CpuUse:
        """Measure the CPU use of a process on this actor's node."""
        return asyncio.run(measure_cpu_use(pid, with_descendants=with_descendants))

    def end(self) -> None:
        """Kill the current worker."""
        if self._worker:
            self._worker.kill()
