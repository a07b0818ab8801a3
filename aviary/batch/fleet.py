"""Shares rows among a job's instances, one at a time, so that no block's boundary leaves an engine idle."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from aviary.batch.instance import KEEPING_ROWS, InstanceCrashed, InstanceStatus, RowResult, start_instance
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.rows.journal import Finished
from aviary.rows.requests import Row
from aviary.rows.results import Shape, finish
from aviary.workers.channel import Address, Channel, listen
from aviary.workers.launchers.actors import NO_RUNTIME_ENV
from aviary.workers.messages import Retry
from aviary.workers.resuming import GaveUp, Losses

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_MAX_GIVEN_UP = 5  # Consecutive failed rows. After so many, the engines are at fault and not the rows.

Notice = Finished | InstanceStatus


def rows_in_flight(config: ModelConfig) -> int:
    """Return how many rows one engine may hold at once: 1.5 times its batch, to hide the round trip."""
    return config.deployment_config.max_ongoing_requests * 3 // 2 + 1


@dataclass(slots=True)
class _Task:
    """A row on its way through the fleet, with the future for its result."""

    row: Row
    done: asyncio.Future[Finished] = field(default_factory=asyncio.Future)
    losses: Losses = field(default_factory=Losses)  # Counts lost instances, and not their lost workers.


@dataclass(slots=True)
class _Link:
    """The fleet's view of one instance: its status, its connection and its rows in flight."""

    status: InstanceStatus
    channel: Channel | None = None
    attempts: int = 0  # Starts of the instance since it last connected.
    tasks: dict[int, _Task] = field(default_factory=dict)

    @property
    def has_suspect(self) -> bool:
        """Whether the instance is running, alone, a row that is suspected of killing workers."""
        return len(self.tasks) == 1 and next(iter(self.tasks.values())).losses.is_suspect


class Fleet:
    """Sends rows to a job's instances, replaces lost instances, and retries their rows."""

    def __init__(
        self, version: ModelVersion, instances: Sequence[Any], shape: Shape, notify: Callable[[Notice], None]
    ) -> None:
        """Create the dispatcher of a batch job's rows to `instances`, the handles of its engine actors.

        `shape` makes each row's output record. `notify` gets every finished row and every change of status.
        """
        self._version, self._instances, self._shape, self._notify = version, instances, shape, notify
        self._window = rows_in_flight(version.config)
        self._links = [_Link(InstanceStatus(number, "starting", "")) for number in range(len(instances))]
        self._queue: deque[_Task] = deque()
        self._unfinished: set[asyncio.Future[Finished]] = set()
        self._keys = count()
        self._server: asyncio.Server | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        self._given_up, self._last_loss = 0, ""
        self.wants_rows = asyncio.Event()
        self._failure: SetupError | None = None

    async def open(self) -> None:
        """Open the socket that the engine actors connect to, and start tasks that replace any that die."""
        host = ray.util.get_node_ip_address()
        self._server, address = await listen(
            host, lambda channel: self._or_fail(self._read_instance(channel))
        )
        self._supervisors = [
            asyncio.create_task(self._or_fail(self._supervise(number, instance, address)))
            for number, instance in enumerate(self._instances)
        ]

    def close(self) -> None:
        """Stop listening and supervising, and close the instances' connections. No actor is killed."""
        if self._server:
            self._server.close()
        for supervisor in self._supervisors:
            supervisor.cancel()
        for link in self._links:
            if channel := link.channel:
                link.channel = None
                channel.close()

    async def answer(self, rows: Sequence[Row]) -> list[Finished]:
        """Queue rows, and return their results in order once all have finished."""
        if self._failure:
            raise self._failure
        tasks = [_Task(row) for row in rows]
        for task in tasks:
            self._unfinished.add(task.done)
            task.done.add_done_callback(self._unfinished.discard)
            if task.row.error:
                self._finish(task, finish(task.row, task.row.error, self._shape))
            else:
                self._queue.append(task)
        self._fill()
        return await asyncio.gather(*(task.done for task in tasks))

    async def _or_fail(self, work: Awaitable[None]) -> None:
        """Await background work. If it raises, fail the whole batch job, so that no row waits for ever."""
        try:
            await work
        except Exception as error:
            logger.exception("A background task of the job failed.")
            cause = str(error.cause) if isinstance(error, RayTaskError) else repr(error)
            self._fail(SetupError(f"The job failed unexpectedly: {cause}"))

    def _fail(self, error: SetupError) -> None:
        """Fail the whole job: every unfinished row, and any later call, raises `error`."""
        if self._failure:
            return
        self._failure = error
        for done in self._unfinished:
            if not done.done():
                done.set_exception(error)
        self._queue.clear()
        self.wants_rows.set()

    async def _supervise(self, number: int, instance: Any, address: Address) -> None:
        """Connect one instance to the fleet, and replace its actor whenever it is lost.

        It is marked as failed once _MAX_ATTEMPTS starts in a row have not connected.
        """
        link = self._links[number]
        while True:
            link.attempts += 1
            try:
                await instance.attend.remote(address, self._shape)
            except InstanceCrashed:
                raise
            except (RayError, OSError) as error:
                ray.kill(instance)
                self._disconnect(link)  # A node that froze never closes its connections.
                if link.attempts >= _MAX_ATTEMPTS:
                    return self._update(InstanceStatus(number, "failed", _explain(error)))
                instance = start_instance(self._version, number)

    async def _read_instance(self, channel: Channel) -> None:
        """Read one instance's status updates and results, until its connection ends."""
        messages = aiter(channel)
        with suppress(StopAsyncIteration):
            first: InstanceStatus = await anext(messages)
            link = self._links[first.instance]
            self._disconnect(link)
            link.channel, link.attempts = channel, 0
            self._update(first)
            message: InstanceStatus | RowResult
            async for message in messages:
                if link.channel is not channel:
                    return
                if isinstance(message, InstanceStatus):
                    self._update(message)
                elif task := link.tasks.pop(message.key, None):
                    self._given_up = self._given_up + 1 if message.killed_workers else 0
                    self._finish(task, message.finished)
                    self._update(link.status)
            if link.channel is channel:
                self._disconnect(link)

    def _disconnect(self, link: _Link) -> None:
        """Close an instance's connection, if it has one, mark it as lost, and requeue its rows."""
        if link.channel:
            link.channel.close()
            link.channel = None
            self._update(InstanceStatus(link.status.instance, "lost", "Its rows go to the others."))

    def _update(self, status: InstanceStatus) -> None:
        """Record an instance's status, requeue any rows that it dropped, and dispatch queued rows.

        The job fails if every instance has failed, or too many consecutive rows have killed workers.
        """
        link = self._links[status.instance]
        if status != link.status:
            link.status = status
            self._notify(status)
            self._last_loss = status.detail or self._last_loss
        if status.state not in KEEPING_ROWS:
            self._requeue_rows(link)
        if all(other.status.state == "failed" for other in self._links):
            self._fail(SetupError(f"The model cannot start: {status.detail}"))
        elif self._given_up >= _MAX_GIVEN_UP:
            self._fail(SetupError(f"The engines fail on every row: {self._last_loss}"))
        self._fill()

    def _requeue_rows(self, link: _Link) -> None:
        """Requeue the rows that an engine held when it was lost. Fail those that have lost too many."""
        tasks, link.tasks = link.tasks, {}
        for task in reversed(tasks.values()):
            try:
                task.losses.count(Retry(lost_worker=True))
                self._queue.appendleft(task)
            except GaveUp as error:
                self._given_up += 1
                self._finish(task, finish(task.row, error, self._shape))

    def _finish(self, task: _Task, finished: Finished) -> None:
        """Deliver a row's result to its waiter and to `notify`, unless it already has one."""
        if not task.done.done():
            task.done.set_result(finished)
            self._notify(finished)

    def _fill(self) -> None:
        """Send queued rows to the engines, and set the `wants_rows` event if the queue is running low."""
        self._dispatch()
        if len(self._queue) < self._window * len(self._links):
            self.wants_rows.set()

    def _dispatch(self) -> None:
        """Send queued rows to the least loaded ready engines. A row suspected of crashing one runs alone."""
        while self._queue:
            ready = [link for link in self._links if link.status.state == "ready" and not link.has_suspect]
            link = min(ready, key=lambda each: len(each.tasks), default=None)
            limit = 1 if self._queue[0].losses.is_suspect else self._window
            if not link or not link.channel or len(link.tasks) >= limit:
                return
            task = link.tasks[key := next(self._keys)] = self._queue.popleft()
            link.channel.send((key, task.row))


def _explain(error: Exception) -> str:
    """Return one line that says why an instance could not start."""
    if isinstance(error, RuntimeEnvSetupError):
        return NO_RUNTIME_ENV
    return str(error).strip().rpartition("\n")[2]
