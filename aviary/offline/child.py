"""A model in a child process, whose end gives everything back, a GPU's context included.

It is started as a module, since multiprocessing would run the caller's script again.
"""

import os
import signal
import socket
import subprocess
import sys
import traceback
import weakref
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from aviary.cluster.job import JobCluster
from aviary.config.schema import ModelConfig
from aviary.engine.request import Delta, Job, Prepared, Request
from aviary.errors import AviaryError, SetupError, Unavailable
from aviary.offline.stepper import Stepper
from aviary.workers.messages import JobKey

_GRACE_S = 30


class ChildStepper:
    def __init__(self, config: ModelConfig, address: str | None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C interrupts a call, and leaves the model loaded.
            )
        self._connection = Connection(ours.detach())
        self._end = weakref.finalize(self, _end, self._process, os.getpid())
        try:
            self._ask("load", config, address)
        except BaseException:
            self.close()
            raise

    def prepare(self, request: Request) -> Prepared:
        prepared: Prepared = self._ask("prepare", request)
        return prepared

    def submit(self, ticket: str, jobs: tuple[Job, ...]) -> None:
        self._ask("submit", ticket, jobs)

    def cancel(self, ticket: str, jobs: int) -> None:
        with suppress(Unavailable):
            self._ask("cancel", ticket, jobs)

    def step(self) -> list[tuple[JobKey, Delta]]:
        return list(self._ask("step"))

    def close(self) -> None:
        self._end()
        self._connection.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise Unavailable(
                f"The model's process ended with status {self._process.wait()}. "
                "Check whether the machine ran out of memory, and make a new LLM."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() != owner:  # A fork, such as a data loader's worker.
        return
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    process.kill()
    process.wait()


def _load(config: ModelConfig, address: str | None, cleanup: ExitStack) -> Stepper:
    if config.scaling_config.num_workers == 1:
        from aviary.offline.local import LocalStepper

        return LocalStepper(config)
    cluster = JobCluster(address, cleanup)
    from aviary.cluster.preflight import check_models
    from aviary.offline.sharded import ShardedStepper

    release = check_models([config], cluster.capacity).releases[0]
    cluster.start()
    stepper = ShardedStepper(release)
    cleanup.callback(stepper.close)
    return stepper


def _obey(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    stepper = None
    with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            answer: object = None
            try:
                if method == "load":
                    stepper = _load(arguments[0], arguments[1], cleanup)
                else:
                    answer = getattr(stepper, method)(*arguments)
            except AviaryError as error:
                answer = error
            except Exception:
                kind = SetupError if stepper is None else AviaryError
                answer = kind(f"The model's process failed:\n{traceback.format_exc()}")
            connection.send(answer)


if __name__ == "__main__":
    _obey(Connection(int(sys.argv[1])))
