"""One of a job's engines: a Ray actor that owns an engine client, and answers rows as the routes would."""

import asyncio
from typing import Any, NamedTuple

import ray

from aviary.batch.janitor import register_placement
from aviary.cluster.environment import adopt_credentials, prepare_process, without_secrets
from aviary.cluster.version import ModelVersion
from aviary.offline.rows import RowAnswerer
from aviary.rows.journal import Finished
from aviary.rows.requests import Row
from aviary.rows.results import Shape, finish
from aviary.workers.channel import Address, Channel, connect
from aviary.workers.client import EngineClient
from aviary.workers.launchers.actors import ActorLauncher
from aviary.workers.resuming import GaveUp

_REPORT_S = 2
_PLACEMENT_POLL_S = 0.1
KEEPING_ROWS = ("ready", "recovering")  # In any other state, an instance has dropped its rows.


class InstanceCrashed(Exception):
    """A task of an instance raised an unexpected error, which another instance would raise too."""


class InstanceStatus(NamedTuple):
    """An instance's state, as it reports it to the fleet."""

    instance: int
    state: str
    detail: str


class RowResult(NamedTuple):
    key: int
    finished: Finished
    killed_workers: bool


def start_instance(version: ModelVersion, number: int) -> Any:
    """Start the Ray actor for a batch job's engine `number`, and return its handle.

    The actor reserves no resources. The workers that it starts do.
    """
    actor_class: Any = ray.remote(Instance)
    environment = without_secrets(version.config.engine_config.runtime_env) or None
    options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "runtime_env": environment}
    return actor_class.options(**options).remote(version, number)


class Instance:
    async def __init__(self, version: ModelVersion, number: int) -> None:  # type: ignore[misc]
        """Start an engine client for the model, as the job's instance `number`."""
        prepare_process()
        adopt_credentials(version.credentials)
        self._number = number
        self._channel: Channel | None = None
        self._rows: set[asyncio.Task[None]] = set()
        self._client = EngineClient(version, ActorLauncher, on_change=self._report, is_offline=True)
        self._answerer = RowAnswerer(self._client)

    async def live(self) -> None:
        """Block for ever, so that a remote caller learns of this actor's death when the call fails."""
        await asyncio.Event().wait()

    async def attend(self, address: Address, shape: Shape) -> None:
        """Connect to the job's dispatcher at `address`, and run the rows that it sends until it hangs up.

        Results and status go back on that connection, and `shape` makes each row's output record. An
        unexpected error raises InstanceCrashed.
        """
        channel = self._channel = await connect(address)
        try:
            async with asyncio.TaskGroup() as tasks:
                background = (
                    tasks.create_task(self._keep_reporting()),
                    tasks.create_task(self._keep_registering_placement()),
                )
                async for key, row in channel:
                    if self._client.state in KEEPING_ROWS:
                        self._rows.add(task := tasks.create_task(self._answer(key, row, shape, channel)))
                        task.add_done_callback(self._rows.discard)
                for task in (*background, *self._rows):
                    task.cancel()
        except ExceptionGroup as errors:
            raise InstanceCrashed(repr(errors.exceptions[0])) from errors

    async def _answer(self, key: int, row: Row, shape: Shape, channel: Channel) -> None:
        """Answer one row, and send its result to the fleet under `key`."""
        outcome = await self._answerer.answer(row)
        channel.send(RowResult(key, finish(row, outcome, shape), isinstance(outcome, GaveUp)))

    async def _keep_registering_placement(self) -> None:
        """Tell the janitor actor of each new placement group, which it will free if this actor dies."""
        registered = None
        while True:
            launcher = self._client.launcher
            if (
                isinstance(launcher, ActorLauncher)
                and launcher.placement
                and launcher.placement is not registered
            ):
                register_placement(registered := launcher.placement)
            await asyncio.sleep(_PLACEMENT_POLL_S)

    async def _keep_reporting(self) -> None:
        """Send this engine's status to the job's dispatcher every few seconds."""
        while True:
            self._report()
            await asyncio.sleep(_REPORT_S)

    def _report(self) -> None:
        """Send the engine's state to the job's dispatcher. If the engine is down, cancel its rows first."""
        if self._client.state not in KEEPING_ROWS:
            self._drop_rows()
        if self._channel:
            self._channel.send(InstanceStatus(self._number, self._client.state, self._client.detail))

    def _drop_rows(self) -> None:
        """Cancel all the rows in flight, without results. The job's dispatcher requeues them."""
        for task in self._rows:
            task.cancel()
