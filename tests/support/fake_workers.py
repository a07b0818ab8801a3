"""A launcher whose workers are played by the test, over channels in memory."""

import asyncio
from functools import wraps
from pathlib import Path

from aviary.cluster.cpu_use import CpuUse
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.limits import resolve_limits
from aviary.engine.request import Delta
from aviary.errors import SetupError
from aviary.workers.client import EngineClient
from aviary.workers.launchers.base import Launcher
from aviary.workers.messages import Hello, Outputs, WorkerInfo
from tests.support.engines import model_file


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 60)))


class FakeWorker:
    """To its group, it is the channel."""

    def __init__(self):
        self.is_closed, self._heard, self._said = False, asyncio.Queue(), asyncio.Queue()

    def send(self, message):
        self._heard.put_nowait(message)

    def close(self):
        self.is_closed = True
        self._said.put_nowait(None)

    async def __aiter__(self):
        while (message := await self._said.get()) is not None:
            yield message

    def say(self, message):
        self._said.put_nowait(message)

    def emit(self, submit, *tokens, index=0, finish=None):
        self.say(Outputs([((submit.ticket, index), Delta(tokens=list(tokens), finish=finish))]))

    async def next(self, kind):
        while not isinstance(message := await self._heard.get(), kind):
            pass
        return message

    def has_heard_more(self):
        return not self._heard.empty()


class FakeWorkers:
    """An engine client, and the workers that it starts one after another."""

    def __init__(self, folder, scaling=None, **deployment):
        self.cpu_use, self.loads = CpuUse(), True
        self.weights, self.failure, self.states = "first", None, []
        self._started = asyncio.Queue()
        config = ModelConfig.model_validate(model_file(folder, scaling=scaling or {}, deployment=deployment))
        workers = self

        class FakeLauncher(Launcher):
            def prepare(self):
                return Path(folder)

            async def launch(self, attend, lose):
                if workers.failure:
                    raise SetupError(workers.failure)
                self._attending = asyncio.create_task(attend(worker := FakeWorker()))
                worker.say(Hello(0))
                await worker.next(object)  # The vocabulary.
                if workers.loads:
                    worker.say(WorkerInfo(0, "", "fake", 0, workers.weights, resolve_limits(config, 2048)))
                workers._started.put_nowait(worker)

            async def measure(self, rank, process, *, with_descendants):
                return workers.cpu_use

            def stop(self):
                pass

        self.client = EngineClient(
            ModelVersion(config=config, footprint=None),
            FakeLauncher,
            on_change=lambda: self.states.append(self.client.state),
            owns_process=False,
        )

    async def next(self):
        worker = await self._started.get()
        while self.loads and self.client.state != "ready":
            await asyncio.sleep(0)
        return worker
