"""Workers as child processes. They start as a module: multiprocessing would rerun the user's script."""

import asyncio
import os
import pickle
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar

from aviary.cluster.capacity import visible_gpus
from aviary.cluster.environment import overridden
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.workers.channel import listen
from aviary.workers.launchers.base import Attend, Launcher, Lose, explain_death
from aviary.workers.worker import Assignment, Site, work_in_this_process


def keys_for_ray(config: ModelConfig) -> list[str]:
    """Name the settings of a worker group that only a Ray cluster can honour."""
    scaling, environment = config.scaling_config, config.engine_config.runtime_env
    keys = [f"engine_config.runtime_env.{key}" for key in sorted(environment.keys() - {"env_vars"})]
    keys += ["scaling_config.resources_per_worker"] * bool(scaling.resources_per_worker)
    is_spread = scaling.num_workers > 1 and scaling.placement_strategy == "STRICT_SPREAD"
    return keys + ["scaling_config.placement_strategy"] * is_spread


class ProcessLauncher(Launcher):
    _gpu_shares: ClassVar[Counter[str]] = Counter()  # What all groups hold, in thousandths of each GPU.

    def __init__(self, version: ModelVersion) -> None:
        super().__init__(version)
        self._processes: list[asyncio.subprocess.Process] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._cleanup = ExitStack()

    def prepare(self) -> Path:
        self._gpus = visible_gpus() if self._scaling.num_gpus_per_worker else []
        with overridden(variables := self.version.config.engine_config.env_vars):
            path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), *sys.path]))
            self._environment = os.environ | {"PYTHONPATH": path}
        return super().prepare()

    async def launch(self, attend: Attend, lose: Lose) -> None:
        server, address = await listen(Site().host, attend)
        self._cleanup.callback(server.close)
        count, store = self._scaling.num_workers, None
        if count > 1:
            store = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="aviary-")) + "/store"
        for rank in range(count):
            orders = Assignment(self.version, self._place(rank), store, count, rank), address
            await self._spawn(__name__, orders, self._environment | self._claim_gpu(), lose)

    def stop(self) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError):
                self._end(process)
        self._cleanup.close()

    async def wait_stopped(self) -> None:
        await asyncio.shield(asyncio.gather(*self._watchers))

    def _end(self, process: asyncio.subprocess.Process) -> None:
        process.kill()

    def _claim_gpu(self) -> dict[str, str]:
        if not self._gpus:
            return {}
        gpu = min(self._gpus, key=self._gpu_shares.__getitem__)
        self._gpu_shares.update(share := {gpu: round(1000 * self._scaling.num_gpus_per_worker)})
        self._cleanup.callback(self._gpu_shares.subtract, share)
        return {"CUDA_VISIBLE_DEVICES": gpu}

    async def _spawn(self, module: str, orders: object, environment: dict[str, str], lose: Lose) -> None:
        async def watch(rank: int) -> None:
            await process.wait()
            lose(explain_death(rank))

        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module),
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the owner to act on.
        )
        self._watchers.append(asyncio.create_task(watch(len(self._processes))))
        self._processes.append(process)
        assert process.stdin
        process.stdin.write(pickle.dumps(orders))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The owner has gone already.
        assignment, group = pickle.load(sys.stdin.buffer)
        work_in_this_process(assignment, group, Site())
