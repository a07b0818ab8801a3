"""Starts a private Ray cluster, or joins one that exists. Ray is imported only once its settings are made."""

import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from aviary.addresses import listening_socket
from aviary.cluster.environment import prepare_for_private_cluster, prepare_process
from aviary.cluster.reaper import cluster_processes, remove_cluster, start_reaper
from aviary.cluster.records import ServiceRecord, find_record, forget_record, is_running, recorded
from aviary.errors import SetupError

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False, "namespace": "aviary"}
_OBJECT_STORE_BYTES = 512 << 20  # It holds only large request bodies, and is touched as it is used.
_WATCH_S = 1
_MAX_FOLDER_LENGTH = 35  # Ray's sockets lie about 70 characters below it, and a socket's path may have 107.


def check_port(host: str, port: int, flag: str = "--port") -> None:
    """Raise SetupError, naming `flag`, if the port cannot be listened on."""
    try:
        listening_socket(host, port).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {flag} or --host."
        ) from None


class PrivateCluster:
    """A one-node Ray cluster on loopback, with its own token. Making one sets environment variables."""

    def __init__(self) -> None:
        """Prepare a one-node Ray cluster that this process owns, without starting it; `running` does that.

        It creates a temporary folder and an auth token, sets Ray's environment variables, and starts a
        process that cleans up if this one is killed.
        """
        parent = None if len(tempfile.gettempdir()) < _MAX_FOLDER_LENGTH - 16 else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="aviary-", dir=parent))
        self._reaper = start_reaper(self.folder, os.getpid())
        self._token_path = self.folder / "token"
        self._token_path.write_text(secrets.token_hex())
        self._closing = threading.Event()
        prepare_process()
        prepare_for_private_cluster(str(self._token_path))

    @contextmanager
    def running(
        self, url: str | None, resources: dict[str, float], meanwhile: Callable[[], object] = lambda: None
    ) -> Iterator[None]:
        """Start Ray with the CPU and memory in `resources`, and call `meanwhile` while it starts.

        Only `close` stops it. With a `url`, the cluster is recorded as that service during the block, so that
        other `aviary` commands find it, and this process exits if the raylet or the GCS dies.
        """
        import ray

        from aviary.cluster import ray_private

        with ray_private.without_dashboard(meanwhile):
            context: Any = ray.init(
                "local",
                num_cpus=int(resources["CPU"]),
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                **ray_private.node_options(self.folder, int(resources["memory"])),
                **_QUIET,
            )
        address, logs = context.address_info["gcs_address"], f"{context.address_info['session_dir']}/logs"
        token_path, self.logs = str(self._token_path), Path(logs)
        with recorded(url=url, address=address, token_path=token_path, logs=logs) if url else nullcontext():
            if url:
                threading.Thread(
                    target=self._exit_when_any_dies, args=[ray_private.vital_processes()], daemon=True
                ).start()
            yield

    def close(self) -> None:
        """Shut Ray down, kill every descendant of this process, and delete the cluster's folder.

        The kill is needed because `ray.shutdown` leaves the workers to exit in their own time.
        """
        self._closing.set()
        processes = psutil.Process().children(recursive=True)
        import ray

        ray.shutdown()
        remove_cluster(self.folder, processes)

    def _exit_when_any_dies(self, vital: dict[str, int]) -> None:
        """Watch Ray's `vital` processes. When one dies, remove the cluster, and exit with status 1.

        Ray cannot replace them on a head node, and its calls would then hang.
        """
        watched = {name: psutil.Process(pid) for name, pid in vital.items()}
        while not self._closing.wait(_WATCH_S):
            if dead := [name for name, process in watched.items() if not is_running(process)]:
                print(
                    f"Error: Ray's {dead[0]} died, so the service has stopped. Start it again.",
                    file=sys.stderr,
                )
                own = psutil.Process().children(recursive=True)
                remove_cluster(self.folder, cluster_processes(self.folder) + own)
                forget_record(os.getpid())
                os._exit(1)


def join_cluster(address: str | None) -> tuple[bool, ServiceRecord | None]:
    """Connect to a running Ray cluster. Return whether there was one, and its record if `aviary run` owns it.

    `address` is a Ray head's, or a local service's URL. Without one, try the local service's cluster, and
    then the one of `ray start`. Raise SetupError if a named cluster cannot be joined.
    """
    prepare_process()
    if (record := find_record(address)) and record.is_embedded:
        if address:
            raise SetupError(f"The service at {record.url} runs with --embedded, and has no Ray cluster.")
        record = None
    if record:
        prepare_for_private_cluster(record.token_path)
    import ray

    from aviary.cluster import ray_private

    target = record.address if record else address or "auto"
    if target != "auto":
        _check_reachable(target)
    elif not _ray_start_has_run():
        return False, None
    ray_private.send_alerts_to_stderr()
    try:
        ray.init(target, **_QUIET)
    except Exception as error:  # Ray has many kinds for this, its authentication's among them.
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"Cannot join the Ray cluster at {target}: {reason}") from None
    return True, record


def _ray_start_has_run() -> bool:
    """Return whether a cluster that `ray start` recorded on this machine still answers."""
    from aviary.cluster import ray_private

    if not (address := ray_private.address_of_ray_start()):
        return False
    with suppress(SetupError):  # The file outlives a cluster that was killed.
        _check_reachable(address)
        return True
    return False


def _check_reachable(address: str) -> None:
    """Raise SetupError unless the address accepts a connection. Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdecimal():
        raise SetupError(
            f"{address} is neither a running service's URL nor a Ray head's HOST:PORT, nor `auto`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError):
        raise SetupError(f"No Ray cluster answers at {address}. Check --address and RAY_ADDRESS.") from None
