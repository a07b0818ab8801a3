"""Rank 0's loop: takes jobs from a channel, steps the engine, and sends each step's outputs back."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from aviary.engine.interface import BlockExchanger, Engine, ExternalEngine, Load
from aviary.engine.request import Delta, Job
from aviary.errors import AviaryError
from aviary.workers.adapter_catalog import AdapterVersion
from aviary.workers.adapter_slots import AdapterSlots, OnDemand
from aviary.workers.messages import (
    Allow,
    Cached,
    Cancel,
    CountCached,
    FindAdapter,
    FoundAdapter,
    MovedBlocks,
    Order,
    Outputs,
    Paused,
    Reply,
    Submit,
    unfold,
)

logger = logging.getLogger(__name__)


class EngineLoop:
    def __init__(self, engine: Engine, send: Callable[[Reply | Paused], None]) -> None:
        """Wrap rank 0's engine. `send` passes each reply to the engine client, and any thread may call it."""
        self.load, self._is_stepping = Load(), False
        self._allowed, self._is_stopped, self._has_warned = math.inf, False, False
        self._engine, self._send = engine, send
        self._exchanger = engine if isinstance(engine, BlockExchanger) else None
        self._external = engine if isinstance(engine, ExternalEngine) else None
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()  # For the loop's thread, between steps.
        self._unfinished: dict[str, set[int]] = {}
        self._compilers = ThreadPoolExecutor(4, "grammar")
        self._adapters: AdapterSlots | None = None

    def serve_adapters(self, adapters: OnDemand) -> None:
        """Load adapters on demand for the jobs that name them. Call it before the first job arrives."""
        self._adapters = AdapterSlots(adapters, self._post)

    @property
    def is_stepping(self) -> bool:
        """Whether the hang watchdog should expect progress: a step is running, or vLLM owes an answer."""
        return self._is_stepping or bool(self._external and self._external.is_unanswered)

    def receive(self, message: Order) -> None:
        """Handle a message from the engine client, such as a submit or a cancel, on the channel's thread.

        Whatever changes the engine is queued for the loop's thread, between steps.
        """
        match message:
            case Submit():
                self._submit(message.ticket, unfold(message.jobs))
            case Cancel(ticket):
                self._post(partial(self._cancel, ticket))
            case Allow(steps):
                self._post(partial(setattr, self, "_allowed", steps))
            case CountCached() | MovedBlocks():
                self._post(partial(self._handle_kv_transfer, message))
            case FindAdapter(ticket, adapter_id) if self._adapters:
                self._adapters.catalog.find(adapter_id).add_done_callback(partial(self._tell_found, ticket))

    def stop(self) -> None:
        """Make `run` return after the current step. Any thread may call this."""
        self._post(partial(setattr, self, "_is_stopped", True))

    def run(self) -> None:
        """Run queued messages and engine steps until `stop`. It blocks while the engine is idle or paused."""
        while not self._is_stopped:
            self.load = self._with_waiting(load := self._engine.load())
            is_idle = not (load.running or load.queued)
            if not self._allowed or (is_idle and self._allowed == math.inf):
                self._is_stepping = False
                self._posted.get()()
            while not self._posted.empty():
                self._posted.get()()
            if self._allowed:
                self.load, self._is_stepping = self._with_waiting(self._engine.load()), True
                self._step()
        self._compilers.shutdown(cancel_futures=True)
        if self._adapters:
            self._adapters.close()

    def _with_waiting(self, load: Load) -> Load:
        """Return `load` with the requests that wait for their adapters counted as queued."""
        return load._replace(queued=load.queued + self._adapters.waiting) if self._adapters else load

    def _tell_found(self, ticket: str, finding: Future[AdapterVersion]) -> None:
        """Send the result of an adapter lookup, or its error, as a FoundAdapter reply."""
        if isinstance(error := None if finding.cancelled() else finding.exception(), AviaryError):
            self._send(FoundAdapter(ticket, error=error))
        elif not finding.cancelled():
            self._send(FoundAdapter(ticket, *finding.result()))

    def _step(self) -> None:
        """Run one engine step, send its deltas and exported KV blocks, and forget finished requests.

        If the engine was allowed only a number of steps, and this was the last, it also sends `Paused`.
        """
        deltas = self._engine.step()
        if self._exchanger:
            for (ticket, _), moved in self._exchanger.take_exports():
                self._send(MovedBlocks(ticket, self._exchanger.kv_identity, moved))
        for (ticket, index), delta in deltas:
            if delta.is_last:
                self._unfinished[ticket].remove(index)
                if not self._unfinished[ticket]:
                    self._cancel(ticket)
        if deltas:
            self._send(Outputs(deltas))
        self._allowed -= 1
        if not self._allowed:
            self._send(Paused())

    def _submit(self, ticket: str, jobs: dict[int, Job]) -> None:
        """Register the request `ticket`'s jobs, and queue them for the engine once any adapter is loaded."""
        self._post(partial(self._unfinished.update, {ticket: set(jobs)}))
        adapter = next(iter(jobs.values())).adapter
        if self._adapters and self._adapters.catalog.has(adapter):
            start = partial(self._prepare_soon, ticket, jobs)
            self._post(
                partial(self._adapters.acquire, ticket, adapter, start, partial(self._fail, ticket, jobs))
            )
        else:
            self._prepare_soon(ticket, jobs)

    def _prepare_soon(self, ticket: str, jobs: dict[int, Job]) -> None:
        """Prepare a request's jobs and queue them for the engine, on a thread if a grammar must compile."""
        if any(job.sampling.grammar for job in jobs.values()):
            self._compilers.submit(self._prepare, ticket, jobs)
        else:
            self._prepare(ticket, jobs)

    def _prepare(self, ticket: str, jobs: dict[int, Job]) -> None:
        """Have the engine prepare a request's jobs, compiling any grammar, and queue them to be added.

        If one cannot be prepared, all are failed with its error.
        """
        try:
            prepared = {index: self._engine.prepare(job) for index, job in jobs.items()}
        except Exception as error:
            known = (
                error
                if isinstance(error, AviaryError)
                else AviaryError(f"{type(error).__name__} in a worker.")
            )
            self._fail(ticket, jobs, known)
        else:
            self._post(partial(self._add, ticket, prepared))

    def _fail(self, ticket: str, jobs: dict[int, Job], error: AviaryError) -> None:
        """Cancel the request `ticket`, and send `error` as the result of each of its jobs."""
        self._post(partial(self._cancel, ticket))
        self._send(Outputs([((ticket, index), Delta(error=error)) for index in jobs]))

    def _add(self, ticket: str, prepared: dict[int, object]) -> None:
        """Add a request's prepared jobs to the engine, unless the request was cancelled meanwhile."""
        if ticket in self._unfinished:  # Not cancelled while its grammar compiled.
            for place, (index, job) in enumerate(prepared.items()):
                self._engine.add((ticket, index), job, place)

    def _post(self, function: Callable[[], None]) -> None:
        """Queue a function to run on the loop's thread, between steps."""
        self._posted.put(function)
        if self._external:
            self._external.wake()

    def _handle_kv_transfer(self, message: CountCached | MovedBlocks) -> None:
        """Report how many of a prompt's blocks are cached, or import a prefill group's KV blocks.

        Blocks from an engine with other kernels or weights are dropped, with one warning.
        """
        assert self._exchanger  # Prefill groups are refused for other engines.
        if isinstance(message, CountCached):
            self._send(Cached(message.ticket, self._exchanger.count_cached(message.job)))
        elif message.identity == self._exchanger.kv_identity:
            self._exchanger.receive_blocks(message.moved)
        elif not self._has_warned:
            logger.warning("A prefill group's blocks are of no use here: its kernels or its weights differ.")
            self._has_warned = True

    def _cancel(self, ticket: str) -> None:
        """Forget the request `ticket`: abort any unfinished jobs, and release its LoRA slot."""
        for index in self._unfinished.pop(ticket, ()):
            self._engine.abort((ticket, index))
        if self._adapters:
            self._adapters.release(ticket)
