"""One of a job's engines: a Ray actor that owns an engine client, and answers rows as the routes would."""

import asyncio
from typing import Any, NamedTuple

import ray

from aviary.api.batches.journal import Finished
from aviary.api.batches.rows import Row, Shape, answer, finish
from aviary.api.call import Call
from aviary.api.failures import as_known_error
from aviary.api.wire.encoding import Json
from aviary.batch.janitor import entrust
from aviary.cluster.environment import adopt_credentials, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.local_backend import LocalBackend, LocalReplica
from aviary.errors import AviaryError
from aviary.workers.channel import Address, Channel, connect
from aviary.workers.client import EngineClient
from aviary.workers.launchers.actors import ActorLauncher
from aviary.workers.resuming import GaveUp

_REPORT_S = 2
_PLACEMENT_POLL_S = 0.1
KEEPING_ROWS = ("ready", "recovering")  # In any other state, an instance has dropped its rows.


class Standing(NamedTuple):
    instance: int
    state: str
    detail: str


class RowResult(NamedTuple):
    key: int
    finished: Finished
    killed_workers: bool


def start_instance(version: ModelVersion, number: int) -> Any:
    """It reserves nothing, its workers do. If it is lost, the fleet starts another."""
    actor_class: Any = ray.remote(Instance)
    environment = version.config.engine_config.runtime_env or None
    options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "runtime_env": environment}
    return actor_class.options(**options).remote(version, number)


class Instance:
    async def __init__(self, version: ModelVersion, number: int) -> None:  # type: ignore[misc]
        prepare_process()
        adopt_credentials(version.credentials)
        self._number, self._service = number, ServiceConfig()
        self._channel: Channel | None = None
        self._rows: set[asyncio.Task[None]] = set()
        self._replica = LocalReplica(
            EngineClient(version, ActorLauncher, on_change=self._report, is_bounded=False)
        )
        self._client = self._replica.client
        self._backend = LocalBackend()
        self._backend.replicas[version.config.model_id] = self._replica
        self._entrusting = asyncio.create_task(self._keep_entrusting())

    async def live(self) -> None:
        """The call fails when the instance dies."""
        await asyncio.Event().wait()

    async def attend(self, address: Address, shape: Shape) -> None:
        """Answer a fleet's rows until it hangs up."""
        self._drop_rows()
        channel = self._channel = await connect(address)
        reporting = asyncio.create_task(self._keep_reporting())
        try:
            async for key, row in channel:
                if self._client.state in KEEPING_ROWS:
                    self._rows.add(task := asyncio.create_task(self._answer(key, row, shape, channel)))
                    task.add_done_callback(self._rows.discard)
        finally:
            reporting.cancel()

    async def _answer(self, key: int, row: Row, shape: Shape, channel: Channel) -> None:
        outcome: Json | AviaryError
        try:
            outcome = await answer(row, Call(self._backend, self._service))
        except Exception as error:
            outcome = as_known_error(error)
        channel.send(RowResult(key, finish(row, outcome, shape), isinstance(outcome, GaveUp)))

    async def _keep_entrusting(self) -> None:
        entrusted = None
        while True:
            launcher = self._client.launcher
            if (
                isinstance(launcher, ActorLauncher)
                and launcher.placement
                and launcher.placement is not entrusted
            ):
                entrust(entrusted := launcher.placement)
            await asyncio.sleep(_PLACEMENT_POLL_S)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(_REPORT_S)

    def _report(self) -> None:
        if self._client.state not in KEEPING_ROWS:
            self._drop_rows()
        if self._channel:
            self._channel.send(Standing(self._number, self._client.state, self._client.detail))

    def _drop_rows(self) -> None:
        for task in self._rows:
            task.cancel()
