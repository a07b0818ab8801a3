"""The requests that one `LLM` has in its engine, for a caller that blocks."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from itertools import count, islice

from aviary.cluster.version import ModelVersion
from aviary.engine.request import Delta, Prepared, Request
from aviary.errors import AviaryError
from aviary.loop_thread import LoopThread
from aviary.machine import release_freed_memory
from aviary.workers.client import EngineClient
from aviary.workers.launchers.base import Launcher
from aviary.workers.resuming import ClientRun

Deltas = list[tuple[tuple[int, int], Delta]]  # By a request's number, and the job's index in it.


class _SeparateJobs(ClientRun):
    """A run in which a job's error becomes its last delta, and the other jobs go on."""

    def take_unread(self) -> dict[int, Delta]:
        """Remove and return each choice's unread output, by index.

        If the request as a whole has failed, the deltas carry its error.
        """
        if self.task.done() and (error := self.task.exception()):
            assert isinstance(self._work, Prepared)
            for index in self._generated if self._weights else range(len(self._work.jobs)):
                self._unread.setdefault(index, Delta()).error = (
                    error if isinstance(error, AviaryError) else AviaryError(repr(error))
                )
        return super().take_unread()

    def _fail(self, index: int, delta: Delta) -> None:
        """Record the error in `delta` as choice `index`'s last output, and let the other choices go on."""
        self._keep(index, delta)


class _Requests:
    """The half of a session that runs on the event loop."""

    def __init__(self) -> None:
        self.client: EngineClient | None = None
        self._runs: dict[int, _SeparateJobs] = {}
        self._changed = asyncio.Event()

    async def open(self, version: ModelVersion, launcher: Callable[[ModelVersion], Launcher]) -> None:
        """Start an engine client, paused, and wait until it is ready."""
        self.client = client = EngineClient(
            version, launcher, on_step=self._changed.set, is_offline=True, owns_process=False
        )
        client.pause()
        await client.wait_ready()

    async def submit(self, requests: dict[int, Prepared]) -> None:
        """Send tokenized requests to the engine. Each key is the id that later calls know it by."""
        assert self.client
        for number, prepared in requests.items():
            run = self._runs[number] = _SeparateJobs(self.client, prepared)
            run.task.add_done_callback(lambda _: self._changed.set())

    async def cancel(self, numbers: Collection[int]) -> None:
        """Abort and forget the requests with these numbers."""
        for number in self._runs.keys() & numbers:
            self._runs.pop(number).close()

    async def pause(self, is_paused: bool) -> None:
        """Pause the engine, or let it run freely."""
        assert self.client
        self._changed.set()  # For a `collect` whose caller was interrupted.
        self.client.pause(is_paused)

    async def step(self, numbers: Collection[int]) -> Deltas:
        """Run one engine step, and return the new output of the requests whose ids are in `numbers`.

        Each item is ((request id, choice index), delta).
        """
        assert self.client
        await self.client.step()
        return self._take(numbers)

    async def collect(self, new: dict[int, Prepared], numbers: Collection[int]) -> Deltas:
        """Submit `new` requests, then wait for output from any request whose id is in `numbers`.

        Return it as ((request id, choice index), delta) items, or [] if none of them is running.
        """
        await self.submit(new)
        while not (deltas := self._take(numbers)) and not self._runs.keys().isdisjoint(numbers):
            self._changed.clear()
            await self._changed.wait()
        return deltas

    async def close(self) -> None:
        """Abort all requests, and shut the engine client down."""
        await self.cancel(set(self._runs))
        if client := self.client:
            self.client = None
            await client.close()

    def _take(self, numbers: Collection[int]) -> Deltas:
        """Remove and return the unread output of the requests with these ids, and forget the ended ones.

        Each item is ((request id, choice index), delta).
        """
        deltas: Deltas = []
        for number in numbers:
            if run := self._runs.get(number):
                deltas += [((number, index), delta) for index, delta in run.take_unread().items()]
                if run.task.done() or run.is_complete:
                    del self._runs[number]
        return deltas


class Session:
    """A blocking interface to an engine client.

    The engine is not on the caller's thread, so Ctrl-C never stops a step halfway.
    """

    def __init__(self, version: ModelVersion, launcher: Callable[[ModelVersion], Launcher]) -> None:
        """Start the model's engine with `launcher`, on a background event loop, and wait until ready."""
        self._loop, self._requests = LoopThread(), _Requests()
        self._numbers = count()
        self._stepping: Future[Deltas] | None = None
        self._abandon = weakref.finalize(self, _abandon, self._loop, self._requests, os.getpid())
        try:
            self._loop.call(self._requests.open(version, launcher))
        except BaseException:
            self.close()
            raise

    def prepare(self, request: Request) -> Prepared:
        """Validate and tokenize a request, without queueing it."""
        assert self._requests.client
        return self._requests.client.prepare(request)

    def submit(self, prepared: Prepared) -> int:
        """Queue a request, and return its number. It advances during `step` or `run`."""
        self._loop.call(self._requests.submit({(number := next(self._numbers)): prepared}))
        return number

    def cancel(self, number: int) -> None:
        """Abort the request with this number."""
        self._loop.call(self._requests.cancel([number]))

    def step(self, numbers: Collection[int]) -> Deltas:
        """Run one engine step, and return the new output of the requests whose ids are in `numbers`.

        The ids come from `submit`. Each item is ((request id, choice index), delta).
        """
        self._stepping = self._stepping or self._loop.start(self._requests.step(list(numbers)))
        self._stepping.exception()  # If this wait is interrupted, the next call takes it up.
        stepped, self._stepping = self._stepping, None
        return [each for each in stepped.result() if each[0][0] in numbers]

    def run(
        self, requests: Sequence[Prepared], window: int, on_step: Callable[[int], None]
    ) -> Generator[tuple[int, list[Delta]], None, None]:
        """Run requests, `window` at a time. As each ends, yield its index and each choice's whole output.

        `on_step` is called with the count of new tokens. When the generator ends or is closed, its unfinished
        requests are aborted, and the engine is paused again.
        """
        waiting = enumerate(requests)
        running: dict[int, tuple[int, list[Delta]]] = {}
        if self._stepping:
            self._stepping.exception()
        try:
            self._loop.call(self._requests.pause(False))
            while True:
                new = {}
                for position, prepared in islice(waiting, window - len(running)):
                    new[number := next(self._numbers)] = prepared
                    running[number] = position, [Delta() for _ in prepared.jobs]
                if not running:
                    return
                deltas = self._loop.call(self._requests.collect(new, list(running)))
                on_step(sum(len(delta.tokens) for _, delta in deltas))
                for (number, index), delta in deltas:
                    wholes = running[number][1]
                    wholes[index].extend(delta)
                    if delta.is_last and all(whole.is_last for whole in wholes):
                        yield running.pop(number)
        finally:
            self._loop.start(self._requests.cancel(set(running)))
            self._loop.start(self._requests.pause(True))

    def close(self) -> None:
        """Shut the engine and its event loop down, and wait for that. A second call does nothing."""
        if self._abandon.detach():
            _start_closing(self._loop, self._requests).result()
            release_freed_memory()  # The tokenizer's, which outlives the engine.


def _start_closing(loop: LoopThread, requests: _Requests) -> Future[None]:
    """Begin to close the requests and the engine, and return a future. The loop stops when that is done."""
    closing = loop.start(requests.close())
    closing.add_done_callback(lambda _: loop.stop())
    return closing


def _abandon(loop: LoopThread, requests: _Requests, owner: int) -> None:
    """Close a session that was never closed, at exit or when it is garbage collected.

    It does nothing in a fork of the process `owner`. Only the main thread waits, since the collector may run
    on the very threads that must do the work.
    """
    if os.getpid() == owner:  # Not a fork, such as a data loader's worker.
        closing = _start_closing(loop, requests)
        if threading.current_thread() is threading.main_thread():
            closing.result()
