"""The one way into an engine: submit, stream, abort and load. Serving, batches and `LLM` all come here."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from aviary.cluster.version import ModelVersion
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job, Prepared, Request, Spans, Tokens
from aviary.errors import AviaryError, SetupError, WeightsGone
from aviary.workers.admission import Admission
from aviary.workers.group import WorkerGroup
from aviary.workers.launchers.base import Launcher
from aviary.workers.messages import (
    Allow,
    Answered,
    Cancel,
    Locate,
    Outcome,
    Outputs,
    Query,
    Result,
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
from aviary.workers.supervisor import Lease, Supervisor

_HOLD_S = 1  # Then the caller chooses again: another replica may have become ready.


class Receiver(Protocol):
    """Where one attempt's outputs go."""

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        """The engine has the jobs. For a resumed request, the receiver knows them already."""

    def receive(self, index: int, delta: Delta) -> None: ...


@dataclass(slots=True)
class _Attempt:
    ticket: str
    receiver: Receiver
    unstarted: set[int] = field(default_factory=set)
    unfinished: int = 0
    streamed: Streamed | None = None
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    probation: ExitStack = field(default_factory=ExitStack)  # Closed once every job has shown progress.


class EngineClient:
    """It starts its workers when made, and replaces them when they are lost. Use it from one event loop."""

    def __init__(
        self,
        version: ModelVersion,
        launcher: Callable[[ModelVersion], Launcher],
        *,
        on_change: Callable[[], None] = lambda: None,
        on_step: Callable[[], None] = lambda: None,
        is_bounded: bool = True,
        owns_process: bool = True,
        lease: Lease | None = None,
    ) -> None:
        """`on_step` follows each step's outputs. Unless it `is_bounded`, the queue refuses nothing."""
        self.version, self._on_change, self._on_step = version, on_change, on_step
        self.limits: Limits | None = None  # Of the last workers that were ready.
        self.bounds = version.config.deployment_config if is_bounded else None
        self._attempts: dict[str, _Attempt] = {}
        self._probation = asyncio.Lock()
        self._live, self._background = Admission(), Admission()  # Batches leave live requests their room.
        self.changes = 0  # Of its state.
        self.last_used = 0.0
        self._holders, self._lease = 0, lease
        self._is_paused = False
        self._recent = RecentStreams()
        self._prefill = (
            PrefillGroups(version, launcher, owns_process=owns_process)
            if version.config.scaling_config.prefill
            else None
        )
        self._supervisor = Supervisor(
            partial(launcher, version),
            self._deliver,
            self._note_change,
            owns_process=owns_process,
            lease=lease,
        )
        self._supervising = asyncio.create_task(self._supervisor.run())

    @property
    def state(self) -> ReplicaState:
        return self._supervisor.state

    @property
    def detail(self) -> str:
        """What the workers are doing, or why they are not ready."""
        return self._supervisor.detail

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        return self._supervisor.group.workers if self._supervisor.group else ()

    @property
    def launcher(self) -> Launcher | None:
        """The launcher of the present workers."""
        return self._supervisor.group.launcher if self._supervisor.group else None

    @property
    def is_asleep(self) -> bool:
        """Whether it is parked, and its workers and requests are gone."""
        return self.state == "parked" and not (self._supervisor.group or self.is_busy)

    @property
    def ready_since(self) -> float:
        """When the workers last became ready, on the monotonic clock."""
        return self._supervisor.ready_since

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts or self._holders)

    def report(self, name: str, node: str) -> ReplicaReport:
        supervisor, group = self._supervisor, self._supervisor.group
        return ReplicaReport(
            id=name,
            app="",
            actor_name="",
            pid=os.getpid(),
            node=node,
            state=supervisor.state,
            detail=supervisor.detail,
            workers=group.workers if group else (),
            load=group.load if group else Load(),
            requests=len(self._attempts),
            restarts=supervisor.restarts,
            prefill_workers=self._prefill.workers if self._prefill else (),
        )

    def park(self, reason: str) -> None:
        """Stop the workers once their requests have ended. The next request starts them again."""
        self._supervisor.give_way(reason)

    def obey(self, room: Room) -> None:
        """Free the workers' room for another model, or take it back."""
        self._supervisor.obey(room)

    async def settle(self) -> None:
        """Wait until the workers are ready or have failed."""
        await self._supervisor.settle()

    async def wait_ready(self) -> None:
        """Raises the cause if the workers cannot start. Those of a model on demand are left asleep."""
        if self._supervisor.state == "parked":
            return
        await self._supervisor.settle()
        if self._supervisor.state == "failed":
            raise SetupError(self._supervisor.detail)
        if self._prefill and (cause := await self._prefill.settle()):
            raise SetupError(f"Its prefill workers cannot start: {cause}")

    async def hold(self) -> None:
        """Wake the workers, and wait a moment for them. Raises the cause if they cannot start."""
        if self._supervisor.state != "ready":
            self._holders += 1
            try:
                await self._supervisor.settle(_HOLD_S)
            finally:
                self._holders -= 1
        if self._supervisor.state == "failed":
            raise SetupError(f"The model cannot start: {self._supervisor.detail}")

    def prepare(self, request: Request) -> Prepared:
        """Check and tokenize, on any thread. The workers must have been ready once."""
        assert self.limits
        return self._supervisor.processor.prepare(request, self.limits)

    async def submit(self, ticket: str, work: Work, receiver: Receiver) -> Outcome:
        """Make one attempt. It gives None after its last delta or an abort, and raises no error of ours."""
        attempt = self._attempts[ticket] = _Attempt(ticket, receiver)
        try:
            await self.hold()
            if not (group := self._ready_group()):
                return Retry()
            match work:
                case Request():
                    return await self._begin(attempt, work, group)
                case Prepared():
                    return await self._relay(attempt, group, dict(enumerate(work.jobs)), work)
                case Resume():
                    return await self._resume(attempt, work, group)
                case query:
                    with self._live.hold("", 1, self.bounds):
                        return Answered(await asyncio.to_thread(self._answer, query))
        except AviaryError as error:
            return error
        finally:
            attempt.probation.close()
            del self._attempts[ticket]
            self.last_used = time.monotonic()
            if not self._attempts:
                self._supervisor.idle.set()

    def abort(self, ticket: str) -> None:
        if (attempt := self._attempts.get(ticket)) and not attempt.done.done():
            attempt.done.set_result(None)

    def pause(self, is_paused: bool = True) -> None:
        """A paused engine moves only at `step`."""
        self._is_paused = is_paused
        if group := self._ready_group():
            group.send(Allow(0 if is_paused else math.inf))

    async def step(self) -> None:
        """Return once the receivers have one more step's outputs, or after a wait for new workers."""
        if group := self._ready_group():
            await group.step()
        else:
            await asyncio.sleep(0.05)

    def stop(self) -> None:
        self._supervising.cancel()
        self._supervisor.stop()
        if self._prefill:
            self._prefill.stop()
        if self._lease:
            self._lease.release()

    async def close(self) -> None:
        """Stop, and wait until the workers are gone."""
        self.stop()
        with suppress(asyncio.CancelledError):
            await self._supervising

    def _ready_group(self) -> WorkerGroup | None:
        group = self._supervisor.group
        return group if group and self._supervisor.state == "ready" and not group.lost.done() else None

    def _note_change(self) -> None:
        self.changes += 1
        if self._prefill and self._supervisor.state in ("parked", "failed"):
            self._prefill.stop()
        elif self._prefill and self._supervisor.state != "waiting":
            self._prefill.start()
        if group := self._ready_group():
            self.limits = group.workers[0].limits
            if self._is_paused:
                self.pause()
        self._on_change()

    def _answer(self, query: Query) -> Tokens | Spans | str:
        processor = self._supervisor.processor
        if isinstance(query, Tokenize):
            return processor.tokenize(query.prompt, query.model, add_special_tokens=query.add_special_tokens)
        if isinstance(query, Locate):
            return processor.tokenizer.locate(query.text)
        processor.check_tokens(query.tokens, "tokens")
        return processor.tokenizer.vocabulary.decode(query.tokens, keep_special=True)

    async def _begin(self, attempt: _Attempt, request: Request, group: WorkerGroup) -> Outcome:
        admission = self._background if request.background else self._live
        with admission.hold(request.tenant, len(request.prompts) * request.choices, self.bounds):
            prepared = await asyncio.to_thread(self.prepare, request)
            if request.seen:
                prepared = self._recent.recall(request, prepared)
            return await self._relay(attempt, group, dict(enumerate(prepared.jobs)), prepared)

    async def _resume(self, attempt: _Attempt, resume: Resume, group: WorkerGroup) -> Outcome:
        if resume.weights != group.workers[0].weights:
            raise WeightsGone("No worker still has the weights that this answer began on. Send it again.")
        job, jobs = resume.jobs[0].first, unfold(resume.jobs)
        admission = self._background if job.background else self._live
        with admission.hold(job.tenant, len(jobs), None):
            if resume.suspect:  # One at a time, so that the next crash tells which is to blame.
                await self._probation.acquire()
                attempt.probation.callback(self._probation.release)
            return await self._relay(attempt, group, jobs, None)

    async def _relay(
        self, attempt: _Attempt, group: WorkerGroup, jobs: dict[int, Job], prepared: Prepared | None
    ) -> Outcome:
        if attempt.done.done():
            return None
        if group is not self._ready_group():
            return Retry()
        attempt.unstarted, attempt.unfinished = set(jobs), len(jobs)
        self._supervisor.idle.clear()
        prefilling = None
        try:
            folded = fold(jobs)
            if long := [first for first, _ in folded if self._prefill and self._prefill.takes(first)]:
                prefilling = asyncio.create_task(
                    self._prefill_and_submit(long, group, Submit(attempt.ticket, folded))
                )
            else:
                group.send(Submit(attempt.ticket, folded))
            attempt.receiver.accept(group.workers[0].weights, prepared)
            with self._recent.keep(jobs) as attempt.streamed:
                await asyncio.wait([attempt.done, group.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            return None if attempt.done.done() else Retry(True, group.lost.result().crashed)
        finally:
            if prefilling:
                prefilling.cancel()
            if attempt.unfinished:
                group.send(Cancel(attempt.ticket))

    async def _prefill_and_submit(self, long: list[Job], group: WorkerGroup, submit: Submit) -> None:
        assert self._prefill
        await asyncio.gather(*(self._prefill.compute(job, group) for job in long))
        group.send(submit)

    def _deliver(self, outputs: Result) -> None:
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
