"""Ray actors for a program that must not join a cluster itself, since Ray takes over a process's settings.

A child process joins in its place, and passes the workers' messages on.
"""

import asyncio
import os
import pickle
import signal
import sys
import threading
from contextlib import ExitStack, suppress

from aviary.cluster.job import JobCluster
from aviary.cluster.version import ModelVersion
from aviary.errors import AviaryError
from aviary.workers.channel import Address, BlockingSocketChannel, Channel, connect, listen
from aviary.workers.launchers.base import Attend, Launcher, Lose, explain_death
from aviary.workers.launchers.forker import worker_environment
from aviary.workers.messages import Failed, Hello


class RelayLauncher(Launcher):
    def __init__(self, version: ModelVersion, cluster: str | None) -> None:
        """Store the Ray address `cluster` for `launch`. With None, that will start a private cluster."""
        super().__init__(version)
        self._cluster, self._cleanup = cluster, ExitStack()
        self._watcher: asyncio.Task[None] | None = None

    async def launch(self, attend: Attend, lose: Lose) -> None:
        """Start the child process that joins Ray, launches the workers and relays their channels."""

        async def watch() -> None:
            """Report the group as lost when the relay process exits."""
            await process.wait()
            lose(explain_death(0))

        server, address = await listen("127.0.0.1", attend)
        self._cleanup.callback(server.close)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            env=worker_environment(),
            stdin=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the owner to act on.
        )
        self._watcher = asyncio.create_task(watch())
        self._cleanup.enter_context(suppress(ProcessLookupError))
        self._cleanup.callback(process.terminate)  # Not killed, since it must stop its cluster.
        assert process.stdin
        process.stdin.write(pickle.dumps((self.version, self._cluster, address)))

    def stop(self) -> None:
        self._cleanup.close()

    async def wait_stopped(self) -> None:
        if self._watcher:
            await asyncio.shield(self._watcher)


async def _relay(version: ModelVersion, owner: Address) -> str:
    """Launch a model's workers on Ray, and relay messages between them and the parent process at `owner`.

    Return the reason once a worker is lost.
    """
    from aviary.workers.launchers.actors import ActorLauncher

    async def pass_on(source: Channel, target: Channel) -> None:
        """Forward messages until `source` ends, and then close `target`."""
        async for message in source:
            target.send(message)
        target.close()

    async def attend(worker: Channel) -> None:
        """Connect to the parent process, and relay messages both ways between it and one worker."""
        line = await connect(owner)
        await asyncio.gather(pass_on(worker, line), pass_on(line, worker))

    losses: asyncio.Queue[str] = asyncio.Queue()
    launcher = ActorLauncher(version)
    await launcher.reserve(lambda _: None)
    await launcher.launch(attend, losses.put_nowait)
    return await losses.get()


def _exit_when_owner_dies() -> None:
    """Block until standard input closes, and then send this process SIGTERM."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _leave(*_: object) -> None:
    """Handle SIGTERM by exiting cleanly, and ignore further ones during the cleanup."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _main(version: ModelVersion, address: str | None, owner: Address) -> None:
    """Run the relay process, which launches a model's workers on Ray for the parent process at `owner`.

    It joins the cluster at `address`, or with None starts one, and tells the parent why the workers ended.
    """
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_exit_when_owner_dies, daemon=True).start()
    with ExitStack() as cleanup:
        try:
            cluster = JobCluster(address, cleanup)
            from aviary.cluster.preflight import check_models

            [version] = check_models([version.config], cluster.capacity).versions
            cluster.start()
            reason = asyncio.new_event_loop().run_until_complete(_relay(version, owner))
        except AviaryError as error:
            reason = str(error)
        with suppress(OSError):
            line = BlockingSocketChannel(owner)
            line.send(Hello(0))
            line.send(Failed(reason))
        signal.pause()


if __name__ == "__main__":
    _main(*pickle.load(sys.stdin.buffer))
