"""One of a job's engines: a Ray actor that owns a worker group, and answers rows as the routes would."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

import ray

from aviary.api.backend import Backend, ModelCard
from aviary.api.batches.rows import Row, Shape, answer, finish
from aviary.api.call import Call
from aviary.api.gate import as_known_error
from aviary.api.openai.wire import Json
from aviary.batch.janitor import entrust
from aviary.cluster.environment import adopt_credentials, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.config.service import ServiceConfig
from aviary.engine.request import Delta, Prepared, Request
from aviary.errors import AviaryError
from aviary.workers.channel import Address, Channel, connect
from aviary.workers.messages import Cancel, Outputs, Submit
from aviary.workers.supervisor import Supervisor

_REPORT_S = 2
_PLACEMENT_POLL_S = 0.1


class Standing(NamedTuple):
    """An instance that is not ready has dropped its rows."""

    instance: int
    state: str
    detail: str


def start_instance(release: ModelVersion, number: int) -> Any:
    """It reserves nothing, its workers do. If it is lost, the fleet starts another."""
    actor_class: Any = ray.remote(Instance)
    environment = release.config.engine_config.runtime_env or None
    options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "runtime_env": environment}
    return actor_class.options(**options).remote(release, number)


class _Run:
    """Nobody reads a row before its end, so its deltas are only added up."""

    def __init__(self, prepared: Prepared, on_close: Callable[[bool], None]) -> None:
        self.prepared = prepared
        self._wholes = [Delta() for _ in prepared.jobs]
        self._unfinished = len(prepared.jobs)
        self._ended = asyncio.Event()
        self._on_close = on_close

    def receive(self, index: int, delta: Delta) -> None:
        self._wholes[index].extend(delta)
        self._unfinished -= delta.is_last
        if delta.error or not self._unfinished:
            self._ended.set()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        await self._ended.wait()
        if error := next((whole.error for whole in self._wholes if whole.error), None):
            raise error
        for news in enumerate(self._wholes):
            yield news

    def close(self) -> None:
        self._on_close(self._unfinished > 0)


class _Engine:
    """The part of a `Backend` that the generating routes use."""

    def __init__(self, release: ModelVersion, on_change: Callable[[], None]) -> None:
        self.supervisor = Supervisor(release, self._deliver, on_change)
        self._supervising = asyncio.create_task(self.supervisor.run())
        self._runs: dict[str, _Run] = {}
        self._tickets = map(str, count())
        config, footprint = release.config, release.footprint
        assert footprint
        card = ModelCard(
            id=config.model_id,
            created=0,
            context=footprint.limits.context,
            description=None,
            url=None,
            state="ready",
            healthy=True,
            config=config,
            max_input=footprint.limits.max_input,
            task=footprint.task,
        )
        self._cards = {each.id: each for each in card.with_adapters()}

    def models(self) -> Mapping[str, ModelCard]:
        return self._cards

    async def start(self, model: str, request: Request) -> _Run:
        group, ticket = self.supervisor.group, next(self._tickets)
        assert group
        request = replace(request, adapter=model) if self._cards[model].parent else request
        prepare = partial(self.supervisor.intake.prepare, request, group.workers[0].limits)
        prepared = await asyncio.to_thread(prepare)

        def close(is_running: bool) -> None:
            del self._runs[ticket]
            if is_running:
                group.send(Cancel(ticket))

        self._runs[ticket] = _Run(prepared, close)
        group.send(Submit(ticket, dict(enumerate(prepared.jobs))))
        return self._runs[ticket]

    def _deliver(self, news: Outputs) -> None:
        for (ticket, index), delta in news.deltas:
            if run := self._runs.get(ticket):
                run.receive(index, delta)


class Instance:
    async def __init__(self, release: ModelVersion, number: int) -> None:  # type: ignore[misc]
        prepare_process()
        adopt_credentials(release.credentials)
        self._number, self._service = number, ServiceConfig()
        self._channel: Channel | None = None
        self._rows: set[asyncio.Task[None]] = set()
        self._engine: _Engine = _Engine(release, self._report)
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
                if self._engine.supervisor.state == "ready":
                    self._rows.add(task := asyncio.create_task(self._answer(key, row, shape, channel)))
                    task.add_done_callback(self._rows.discard)
        finally:
            reporting.cancel()

    async def _answer(self, key: int, row: Row, shape: Shape, channel: Channel) -> None:
        outcome: Json | AviaryError
        try:
            outcome = await answer(row, Call(cast(Backend, self._engine), self._service))
        except Exception as error:
            outcome = as_known_error(error)
        channel.send((key, finish(row, outcome, shape)))

    async def _keep_entrusting(self) -> None:
        entrusted = None
        while True:
            group = self._engine.supervisor.group
            if group and (placement := group.placement) and placement is not entrusted:
                entrust(entrusted := placement)
            await asyncio.sleep(_PLACEMENT_POLL_S)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(_REPORT_S)

    def _report(self) -> None:
        supervisor = self._engine.supervisor
        if supervisor.state != "ready":
            self._drop_rows()
        if self._channel:
            self._channel.send(Standing(self._number, supervisor.state, supervisor.detail))

    def _drop_rows(self) -> None:
        for task in self._rows:
            task.cancel()
