"""One replica of a model's Serve deployment: it checks requests, and relays them to its workers and back."""

import asyncio
import os
from contextlib import ExitStack
from dataclasses import dataclass, field

import ray
from ray import serve

from aviary.cluster import ray_private
from aviary.cluster.environment import adopt_credentials, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.engine.interface import Load
from aviary.engine.request import Job, Prepared, Request, Spans, Tokens
from aviary.errors import AviaryError, SetupError, WeightsGone
from aviary.serving.replica.outbox import Outbox
from aviary.serving.table import ReplicaReport
from aviary.serving.uplink import Uplink
from aviary.workers.admission import Admission
from aviary.workers.channel import Address, connect
from aviary.workers.group import WorkerGroup
from aviary.workers.messages import (
    Accepted,
    Answered,
    Cancel,
    Locate,
    Outcome,
    Outputs,
    Query,
    Resume,
    Retry,
    Submit,
    Ticket,
    Tokenize,
)
from aviary.workers.supervisor import Supervisor

_HOLD_S = 1  # Then the router chooses again: another replica may have become ready.


@dataclass(slots=True)
class _Running:
    outbox: Outbox
    unstarted: set[int]
    unfinished: int
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    probation: ExitStack = field(default_factory=ExitStack)  # Closed once every job has shown progress.


class ModelReplica:
    async def __init__(self, release: ModelVersion) -> None:  # type: ignore[misc]
        """Never raises: Serve would retry and give up, where a failed replica can tell callers the cause."""
        prepare_process()
        adopt_credentials(release.credentials)
        ray_private.keep_replica_on_node_address()
        self._settings = release.config.deployment_config
        self._context = serve.get_replica_context()
        self._id = self._context.replica_id.unique_id
        runtime = ray.get_runtime_context()
        self._actor_name, self._node = str(runtime.get_actor_name()), runtime.get_node_id()
        self._running: dict[str, _Running] = {}
        self._outboxes: dict[Address, Outbox] = {}
        self._listeners: set[asyncio.Task[None]] = set()
        self._connecting, self._probation = asyncio.Lock(), asyncio.Lock()
        self._live, self._background = Admission(), Admission()  # Batches leave live requests their room.
        self._uplink = Uplink(self._describe, lambda room: self._supervisor.obey(room))
        self._supervisor: Supervisor = Supervisor(release, self._deliver, self._uplink.report)
        self._supervising = asyncio.create_task(self._supervisor.run())
        await self._supervisor.settle()

    def __del__(self) -> None:
        self._supervising.cancel()
        self._supervisor.stop()

    async def __call__(self, ticket: Ticket) -> Outcome:
        """Errors are returned: Serve would log a raised one, and it may quote the request."""
        try:
            if self._supervisor.state != "ready":
                await self._supervisor.settle(_HOLD_S)
            if self._supervisor.state == "failed":
                raise SetupError(f"The model cannot start: {self._supervisor.detail}")
            if self._supervisor.state != "ready" or not (group := self._supervisor.group):
                return Retry()
            match ticket.work:
                case Request() as request:
                    return await self._begin(ticket, request, group)
                case Resume() as resume:
                    return await self._resume(ticket, resume, group)
                case query:
                    with self._live.hold("", 1, self._settings):
                        return Answered(await asyncio.to_thread(self._answer, query))
        except AviaryError as error:
            return error

    def _answer(self, query: Query) -> Tokens | Spans | str:
        intake = self._supervisor.intake
        if isinstance(query, Tokenize):
            return intake.tokenizer.tokenize(query.prompt, add_special_tokens=query.add_special_tokens)
        if isinstance(query, Locate):
            return intake.tokenizer.locate(query.text)
        intake.check_tokens(query.tokens, "tokens")
        return intake.tokenizer.vocabulary.decode(query.tokens, keep_special=True)

    async def _begin(self, ticket: Ticket, request: Request, group: WorkerGroup) -> Outcome:
        admission = self._background if request.background else self._live
        with admission.hold(request.tenant, len(request.prompts) * request.choices, self._settings):
            prepared = await asyncio.to_thread(
                self._supervisor.intake.prepare, request, group.workers[0].limits
            )
            return await self._relay(ticket, group, dict(enumerate(prepared.jobs)), prepared, ExitStack())

    async def _resume(self, ticket: Ticket, resume: Resume, group: WorkerGroup) -> Outcome:
        if resume.weights != group.workers[0].weights:
            raise WeightsGone("No worker still has the weights that this answer began on. Send it again.")
        job = next(iter(resume.jobs.values()))
        admission = self._background if job.background else self._live
        with admission.hold(job.tenant, len(resume.jobs), None), ExitStack() as probation:
            if resume.suspect:  # One at a time, so that the next crash tells which is to blame.
                await self._probation.acquire()
                probation.callback(self._probation.release)
            return await self._relay(ticket, group, resume.jobs, None, probation)

    async def _relay(
        self,
        ticket: Ticket,
        group: WorkerGroup,
        jobs: dict[int, Job],
        prepared: Prepared | None,
        probation: ExitStack,
    ) -> Outcome:
        try:
            outbox = await self._outbox(ticket.inbox)
        except OSError:
            return Retry()
        if group.lost.done() or self._supervisor.state != "ready":
            return Retry()
        running = self._running[ticket.id] = _Running(outbox, set(jobs), len(jobs), probation=probation)
        self._supervisor.idle.clear()
        try:
            group.send(Submit(ticket.id, jobs))
            outbox.channel.send(Accepted(ticket.id, self._id, group.workers[0].weights, prepared))
            await asyncio.wait([running.done, group.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            return None if running.done.done() else Retry(True, group.lost.result().crashed)
        finally:
            del self._running[ticket.id]
            if running.unfinished:
                group.send(Cancel(ticket.id))
            if not self._running:
                self._supervisor.idle.set()

    def _deliver(self, news: Outputs) -> None:
        outboxes = set()
        for (ticket, index), delta in news.deltas:
            if not (running := self._running.get(ticket)):
                continue
            outboxes.add(running.outbox)
            running.outbox.add((ticket, index), delta, first=index in running.unstarted)
            if running.unstarted:
                running.unstarted.discard(index)
                if not running.unstarted:
                    running.probation.close()
            running.unfinished -= delta.is_last
            if not running.unfinished:
                self._end(ticket)
        for outbox in outboxes:
            outbox.end_step()

    def _end(self, ticket: str) -> None:
        if (running := self._running.get(ticket)) and not running.done.done():
            running.done.set_result(None)

    async def _outbox(self, address: Address) -> Outbox:
        if address not in self._outboxes:
            async with self._connecting:
                if address not in self._outboxes:
                    self._outboxes[address] = Outbox(await connect(address))
                    listener = asyncio.create_task(self._listen(address))
                    self._listeners.add(listener)
                    listener.add_done_callback(self._listeners.discard)
        return self._outboxes[address]

    async def _listen(self, address: Address) -> None:
        outbox = self._outboxes[address]
        message: Cancel
        async for message in outbox.channel:
            self._end(message.ticket)
        del self._outboxes[address]
        for ticket, running in self._running.items():
            if running.outbox is outbox:
                self._end(ticket)

    def _describe(self) -> ReplicaReport:
        supervisor, group = self._supervisor, self._supervisor.group
        return ReplicaReport(
            id=self._id,
            app=self._context.app_name,
            actor_name=self._actor_name,
            pid=os.getpid(),
            node=self._node,
            state=supervisor.state,
            detail=supervisor.detail,
            workers=group.workers if group else (),
            load=group.load if group else Load(),
            requests=len(self._running),
            restarts=supervisor.restarts,
        )
