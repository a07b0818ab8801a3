"""A fork server that has done a worker's imports, so workers start in milliseconds and share pages.

It starts as a module: multiprocessing's fork server would rerun the user's script.
"""

import ctypes
import gc
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The owner starts this process before its own imports.
    from aviary.workers.channel import Address
    from aviary.workers.worker import Assignment, Site

# None of these may start a thread or a GPU, or read a variable that a model's credentials set.
WARM_MODULES = (
    "aviary.workers.worker",
    "aviary.engine.loading",
    "aviary.kernels.native",
    "aviary.modeling.tensors",
    "numpy.random",
)
_VLLM_MODULES = ("aviary.workers.worker", "aviary.engine.vllm.loading")  # No torch: vLLM has its own.
_PR_SET_PDEATHSIG = 1
_EXIT_S = 2


class ForkedWorker:
    def __init__(self, line: socket.socket) -> None:
        """Wrap `line`, a socket to a worker process that the fork server is about to create."""
        self._line, self._pid, self._is_over = line, 0, False

    def run(
        self, assignment: "Assignment", group: "Address", site: "Site", variables: Mapping[str, str]
    ) -> None:
        """Send the forked worker its model and rank, and block until it exits.

        It connects to its worker group at `group`, runs at `site`, and adds `variables` to its environment.
        """
        with suppress(OSError, ValueError), self._line, self._line.makefile("rb") as incoming:
            self._pid = int(incoming.readline())
            if self._is_over:
                self._line.shutdown(socket.SHUT_WR)
            else:
                self._line.sendall(
                    pickle.dumps((assignment, group, site._replace(store_socket=None), variables))
                )
            incoming.read()
            _wait_for_exit(self._pid)
        self._pid = 0

    def kill(self) -> None:
        """Kill the worker, or keep it from starting if its pid is not known yet."""
        self._is_over = True
        with suppress(OSError):
            if pid := self._pid:
                os.kill(pid, signal.SIGKILL)
            else:
                self._line.shutdown(socket.SHUT_RDWR)


def _wait_for_exit(pid: int) -> None:
    """Wait up to a few seconds for a process to exit and free its memory. Off Linux, return at once."""
    if hasattr(os, "pidfd_open"):  # Only Linux has it.
        with os.fdopen(os.pidfd_open(pid)) as handle, selectors.DefaultSelector() as selector:
            selector.register(handle, selectors.EVENT_READ)
            selector.select(_EXIT_S)


class Forker:
    def __init__(self, environment: Mapping[str, str], *, for_vllm: bool = False) -> None:
        """Start a fork server with `environment`, which imports a native or a vLLM worker's modules."""
        self._environment, self._modules = environment, _VLLM_MODULES if for_vllm else WARM_MODULES
        self._start()

    def fork(self, store_socket: socket.socket | None = None) -> ForkedWorker:
        """Ask the fork server for a worker process, and return its handle without waiting.

        The worker does nothing until the handle's `run`. `store_socket` is passed on to it, for the ranks to
        meet at.
        """
        ours, theirs = socket.socketpair()
        sockets = [each.fileno() for each in (theirs, store_socket) if each]
        with theirs:
            try:
                socket.send_fds(self._orders, [b"."], sockets)
            except OSError:  # The fork server was killed, so start another.
                self.close()
                self._start()
                socket.send_fds(self._orders, [b"."], sockets)
        return ForkedWorker(ours)

    def close(self) -> None:
        """Kill the fork server, which also ends its workers."""
        self._orders.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        """Start the fork server's process, which takes fork requests on its standard input."""
        self._orders, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._modules],
                env=self._environment,
                stdin=theirs.fileno(),
                start_new_session=True,  # Ctrl-C is for the owner to act on.
            )


def worker_environment(variables: Mapping[str, str] = {}) -> dict[str, str]:
    """Return this process's environment plus `variables`, with `sys.path` on PYTHONPATH."""
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), *sys.path]))
    given = {"AVIARY_GIVEN_PYTHONPATH": os.environ.get("PYTHONPATH", "")}  # See `foreign_environment`.
    return {**given, **os.environ, **variables, "PYTHONPATH": path}


def _work(line: socket.socket, store_socket: socket.socket | None = None) -> None:
    """In a forked child, send the pid over `line`, read the assignment from it, and run the worker."""
    from aviary.workers.worker import work_in_this_process

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(AttributeError):  # Only Linux has it. Elsewhere a worker ends when its group hangs up.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(EOFError, ConnectionError):  # The owner has gone already.
        line.sendall(b"%d\n" % os.getpid())
        assignment, group, site, variables = pickle.load(line.makefile("rb"))
        os.environ.update(variables)
        work_in_this_process(assignment, group, site._replace(store_socket=store_socket))


def _serve_forks() -> None:
    """Run the fork server: import the modules, then fork a worker for each socket that is sent."""
    gc.disable()
    from aviary.cluster.environment import prepare_process

    prepare_process()
    for module in sys.argv[1:]:
        import_module(module)
    gc.freeze()  # Otherwise each worker's garbage collector would touch, and so copy, the shared pages.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while descriptors := socket.recv_fds(orders, 1, 2)[1]:
        sockets = [socket.socket(fileno=each) for each in descriptors]
        if not os.fork():
            try:
                orders.close()
                _work(*sockets)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        for each in sockets:
            each.close()
    os._exit(0)


if __name__ == "__main__":
    _serve_forks()
