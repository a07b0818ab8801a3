"""The engine client, through which serving, batches and `LLM` all submit, stream and abort requests."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from aviary.cluster.version import ModelVersion
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job, Prepared, Request
from aviary.errors import AviaryError, SetupError, WeightsGone
from aviary.workers.admission import ReplicaAdmission
from aviary.workers.group import WorkerGroup
from aviary.workers.launchers.base import Launcher
from aviary.workers.messages import (
    Allow,
    Answered,
    Cancel,
    Detokenize,
    FindAdapter,
    FoundAdapter,
    KeepLoaded,
    Locate,
    Outcome,
    Outputs,
    Reply,
    Resume,
    Retry,
    Submit,
    Tokenize,
    Work,
    WorkerInfo,
    fold,
    unfold,
)
from aviary.workers.prefill import PrefillGroups
from aviary.workers.recent import RecentStreams, Streamed
from aviary.workers.reports import ReplicaReport
from aviary.workers.state import ReplicaState, Room
from aviary.workers.supervisor import RoomLease, Supervisor
from aviary.workers.tokenizing import Tokenizing

_HOLD_S = 1  # After waiting this long for workers, the caller chooses again: another replica may be ready.


class Receiver(Protocol):
    """Receives one attempt's outputs."""

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        """Note that the engine has accepted the request, on the weights whose id is `weights`.

        `prepared` is the tokenized request, or None for a resumed one.
        """

    def receive(self, index: int, delta: Delta) -> None: ...


@dataclass(slots=True)
class _Submission:
    """The state of one attempt, from `submit` until it returns."""

    ticket: str
    receiver: Receiver
    unstarted: set[int] = field(default_factory=set)
    unfinished: int = 0
    streamed: Streamed | None = None
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    # Resolves to the request's on-demand adapter, if it has one.
    found: asyncio.Future[FoundAdapter] | None = None
    probation: ExitStack = field(default_factory=ExitStack)  # Closed once every job has shown progress.


class EngineClient:
    """Runs requests on a model's workers, which it starts at once and replaces if they are lost.

    Use it from one event loop.
    """

    def __init__(
        self,
        version: ModelVersion,
        launcher: Callable[[ModelVersion], Launcher],
        *,
        on_change: Callable[[], None] = lambda: None,
        on_step: Callable[[], None] = lambda: None,
        is_offline: bool = False,
        owns_process: bool = True,
        lease: RoomLease | None = None,
    ) -> None:
        """Start the workers, through the Launcher that `launcher` makes.

        `on_change` runs when the state changes, and `on_step` after each step. With `is_offline`, the queue
        is unlimited, and steps are sized for throughput. `owns_process` lets the tokenizer load without
        torch. With a `lease`, the workers start only when they are needed.
        """
        self.version, self._on_change, self._on_step = version, on_change, on_step
        self.limits: Limits | None = None  # The limits of the last workers that were ready.
        self._is_offline = is_offline
        self.bounds = None if is_offline else version.config.deployment_config
        self._attempts: dict[str, _Submission] = {}
        self.changes = 0  # How many times the state has changed.
        self.last_used = 0.0
        # How long the last request asked an on-demand model to stay loaded.
        self.keep_alive_s: float | None = None
        self._holders, self._is_paused = 0, False
        self._admission, self._recent = ReplicaAdmission(self.bounds), RecentStreams()
        self._tokenizing = Tokenizing(version.pinned().config, owns_process=owns_process)
        has_prefill = version.config.scaling_config.prefill
        self._prefill = PrefillGroups(version, launcher, self._tokenizing) if has_prefill else None
        self._supervisor = Supervisor(
            partial(launcher, version), self._tokenizing, self._deliver, self._note_change, lease
        )

    @property
    def state(self) -> ReplicaState:
        return self._supervisor.state

    @property
    def detail(self) -> str:
        """What the workers are doing, or why they are not ready."""
        return self._supervisor.detail

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        return self._supervisor.workers

    @property
    def launcher(self) -> Launcher | None:
        """The launcher of the present workers."""
        return self._supervisor.launcher

    @property
    def is_asleep(self) -> bool:
        """Whether the model is unloaded until its next request, and its workers and requests are all gone."""
        return self.state == "parked" and not (self.launcher or self.is_busy)

    @property
    def ready_since(self) -> float:
        """When the workers last became ready, on the monotonic clock."""
        return self._supervisor.ready_since

    @property
    def is_busy(self) -> bool:
        """Whether any request is running, or is waiting for the workers."""
        return bool(self._attempts or self._holders)

    def report(self, name: str, node: str) -> ReplicaReport:
        """Return the state, workers and load, as the report of the replica `name` on `node`."""
        return ReplicaReport(
            id=name,
            app="",
            actor_name="",
            pid=os.getpid(),
            node=node,
            state=self.state,
            detail=self.detail,
            workers=self.workers,
            load=self._supervisor.load,
            requests=len(self._attempts),
            restarts=self._supervisor.restarts,
            prefill_workers=self._prefill.workers if self._prefill else (),
        )

    def park(self, reason: str) -> None:
        """Stop the workers once their requests have ended. The next request starts them again.

        Call it only in the "ready" state.
        """
        self._supervisor.park(reason)

    def park_or_wake(self, room: Room) -> None:
        """Restart the stopped workers if `room.keep`. Otherwise stop them, to free their resources.

        The coordinator sends these orders. Workers that became ready in the last few seconds are not stopped.
        """
        self._supervisor.park_or_wake(room)

    async def settle(self) -> None:
        """Wait until the workers are ready or have failed, starting them if the model was unloaded."""
        await self._supervisor.settle()

    async def wait_ready(self) -> None:
        """Wait for the workers, or raise SetupError if they cannot start.

        Return at once if the model is unloaded until its next request.
        """
        if self.state == "parked":
            return
        await self._supervisor.settle()
        if self.state == "failed":
            raise SetupError(self.detail)
        if self._prefill and (cause := await self._prefill.settle()):
            raise SetupError(f"Its prefill workers cannot start: {cause}")

    async def hold(self) -> None:
        """Start the workers if the model is unloaded, and wait up to a second for them to be ready.

        They may still be unready afterwards. Raise SetupError if they have failed to start.
        """
        if not self._supervisor.ready_group:
            self._holders += 1
            try:
                await self._supervisor.settle(_HOLD_S)
            finally:
                self._holders -= 1
        if self.state == "failed":
            raise SetupError(f"The model cannot start: {self.detail}")

    def prepare(self, request: Request, chat_template: str | None = None) -> Prepared:
        """Validate and tokenize a request, on any thread. The workers must have been ready once."""
        assert self.limits
        request = replace(request, is_offline=True) if self._is_offline else request
        return self._tokenizing.prepare(request, self.limits, chat_template)

    async def submit(self, ticket: str, work: Work, receiver: Receiver) -> Outcome:
        """Run a request or a query once, under the id `ticket`, and pass a request's deltas to `receiver`.

        Return None after the last delta or an abort, `Answered` for a tokenizer or keep-loaded query, or
        `Retry` if the workers are not ready or are lost. An AviaryError is returned, not raised.
        """
        attempt = self._attempts[ticket] = _Submission(ticket, receiver)
        try:
            await self.hold()
            if not (group := self._supervisor.ready_group):
                return Retry()
            match work:
                case KeepLoaded(seconds):
                    self.keep_alive_s = seconds
                    return Answered(None)
                case Request():
                    self.keep_alive_s = work.keep_alive_s
                    return await self._begin(attempt, work, group)
                case Prepared():
                    return await self._relay(attempt, group, dict(enumerate(work.jobs)), work)
                case Resume():
                    return await self._resume(attempt, work, group)
                case query:
                    return await self._answer(attempt, query, group)
        except AviaryError as error:
            return error
        finally:
            attempt.probation.close()
            del self._attempts[ticket]
            self.last_used = time.monotonic()
            if not self._attempts:
                self._supervisor.set_busy(False)

    def abort(self, ticket: str) -> None:
        """End the request submitted as `ticket`: its sequences are cancelled, and `submit` returns None."""
        if (attempt := self._attempts.get(ticket)) and not attempt.done.done():
            attempt.done.set_result(None)

    def pause(self, is_paused: bool = True) -> None:
        """Pause or resume the engine. A paused one advances only when `step` is called."""
        self._is_paused = is_paused
        if group := self._supervisor.ready_group:
            group.send(Allow(0 if is_paused else math.inf))

    async def step(self) -> None:
        """Advance a paused engine by one step and deliver its outputs, or wait briefly for workers."""
        if group := self._supervisor.ready_group:
            await group.step()
        else:
            await asyncio.sleep(0.05)

    def stop(self) -> None:
        """Stop all workers for good, without waiting for them to exit."""
        self._supervisor.stop()
        if self._prefill:
            self._prefill.stop()

    async def close(self) -> None:
        """Stop, and wait until the workers are gone."""
        self.stop()
        await self._supervisor.wait_stopped()

    def _note_change(self) -> None:
        """React to a new worker state: adjust the prefill groups, refresh `limits`, and call `on_change`.

        If the engine was paused, new workers are paused too.
        """
        self.changes += 1
        if self._prefill:
            self._prefill.follow(self.state)
        if group := self._supervisor.ready_group:
            self.limits = group.workers[0].limits
            if self._is_paused:
                self.pause()
        self._on_change()

    async def _begin(self, attempt: _Submission, request: Request, group: WorkerGroup) -> Outcome:
        """Admit a new request to the queue, resolve its LoRA adapter, tokenize it, and run it to its end.

        Return None, or `Retry` if the workers are lost.
        """
        sequences = len(request.prompts) * request.choices
        with self._admission.admit(request.tenant, sequences, background=request.background):
            if not (found := await self._find_adapter(attempt, request.adapter, group)):
                return None if attempt.done.done() else Retry()
            request = replace(request, adapter=found.versioned_id) if request.adapter else request
            if self._tokenizing.is_quick(request):
                prepared = self.prepare(request)
            else:
                prepared = await asyncio.to_thread(self.prepare, request, found.chat_template)
            if request.seen:
                prepared = self._recent.recall(request, prepared)
            return await self._relay(attempt, group, dict(enumerate(prepared.jobs)), prepared)

    async def _answer(
        self, attempt: _Submission, query: Tokenize | Detokenize | Locate, group: WorkerGroup
    ) -> Outcome:
        """Tokenize, detokenize or find tokens' offsets on a thread, and return the result as `Answered`.

        Return `Retry` if the workers are lost while they look up an adapter's chat template.
        """
        with self._admission.admit("", 1):
            model = query.model if isinstance(query, Tokenize) else ""
            if not (found := await self._find_adapter(attempt, model, group)):
                return Retry()
            return Answered(await asyncio.to_thread(self._tokenizing.answer, query, found.chat_template))

    async def _find_adapter(self, attempt: _Submission, name: str, group: WorkerGroup) -> FoundAdapter | None:
        """Have rank 0 fetch the on-demand LoRA adapter `name`, and return its versioned id and chat template.

        A name that is no on-demand adapter's is returned as the id. Return None if the request is aborted or
        the workers are lost first.
        """
        config = self.version.config
        if not (name and config.engine_config.lora_source) or name in config.served_ids:
            return FoundAdapter(attempt.ticket, name)
        attempt.found = asyncio.Future()
        group.send(FindAdapter(attempt.ticket, name))
        await asyncio.wait([attempt.found, attempt.done, group.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if attempt.found.done() and (error := attempt.found.result().error):
            raise error
        return attempt.found.result() if attempt.found.done() else None

    async def _resume(self, attempt: _Submission, resume: Resume, group: WorkerGroup) -> Outcome:
        """Continue an interrupted request's unfinished sequences from the tokens generated so far.

        Return None when they end, or `Retry`. Raise WeightsGone if these workers have other weights.
        """
        if resume.weights != group.workers[0].weights:
            raise WeightsGone("No worker still has the weights that this answer began on. Send it again.")
        job, jobs = resume.jobs[0].first, unfold(resume.jobs)
        with self._admission.readmit(job.tenant, len(jobs), background=job.background):
            if resume.suspect:
                await self._admission.await_probation(attempt.probation)
            return await self._relay(attempt, group, jobs, None)

    async def _relay(
        self, attempt: _Submission, group: WorkerGroup, jobs: dict[int, Job], prepared: Prepared | None
    ) -> Outcome:
        """Send jobs to the workers, tell the receiver that they are accepted, and wait until they end.

        Return None when they finish or are aborted, or `Retry` if the workers are lost. Unfinished jobs are
        cancelled.
        """
        if attempt.done.done():
            return None
        if group is not self._supervisor.ready_group:
            return Retry()
        attempt.unstarted, attempt.unfinished = set(jobs), len(jobs)
        self._supervisor.set_busy(True)
        try:
            with self._submitting(Submit(attempt.ticket, fold(jobs)), group):
                attempt.receiver.accept(group.workers[0].weights, prepared)
                with self._recent.keep(jobs) as attempt.streamed:
                    await asyncio.wait([attempt.done, group.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            return None if attempt.done.done() else Retry(True, group.lost.result().crashed)
        finally:
            if attempt.unfinished:
                group.send(Cancel(attempt.ticket))

    def _submitting(self, submit: Submit, group: WorkerGroup) -> AbstractContextManager[None]:
        """Send a request's jobs to the workers, and return a context manager to hold while they run.

        With disaggregated prefill, the jobs are sent only after entry, once their long prompts are computed.
        """
        if self._prefill:
            return self._prefill.submitting(submit, group)
        group.send(submit)
        return nullcontext()

    def _deliver(self, outputs: Reply) -> None:
        """Route a reply from the workers: deltas to their receivers, and other replies to who asked."""
        if isinstance(outputs, FoundAdapter):
            asker = self._attempts.get(outputs.ticket)
            return asker.found.set_result(outputs) if asker and asker.found else None
        if not isinstance(outputs, Outputs):
            assert self._prefill
            return self._prefill.deliver(outputs)
        for (ticket, index), delta in outputs.deltas:
            if not (attempt := self._attempts.get(ticket)) or attempt.done.done():
                continue
            attempt.unfinished -= delta.is_last
            if attempt.streamed:
                attempt.streamed[index] += delta.tokens
            attempt.receiver.receive(index, delta)
            if attempt.unstarted:
                attempt.unstarted.discard(index)
                if not attempt.unstarted:
                    attempt.probation.close()
            if not attempt.unfinished:
                self.abort(ticket)
        return self._on_step()
