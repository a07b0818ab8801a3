"""A replica's prefill groups, which compute its long prompts so that its streams need not wait."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from aviary.cluster.version import ModelVersion
from aviary.engine.request import Job, Sampling
from aviary.kernels.batch import BLOCK_TOKENS
from aviary.workers.group import WorkerGroup
from aviary.workers.launchers.base import Launcher
from aviary.workers.messages import (
    Cached,
    Cancel,
    CountCached,
    MovedBlocks,
    Outputs,
    Reply,
    Submit,
    WorkerInfo,
    fold,
)
from aviary.workers.state import ReplicaState
from aviary.workers.supervisor import Supervisor
from aviary.workers.tokenizing import Tokenizing

_TRIES = 2  # After this many, the decoding group computes the prompt itself.
_PROMPTS_PER_GROUP = 2  # Once every group has this many prompts, another group is started.
_POLL_S = 0.1


@dataclass(eq=False, slots=True)
class _PrefillGroup:
    supervisor: Supervisor
    prompts: int = 0
    retiring: asyncio.TimerHandle | None = None

    @property
    def workers(self) -> WorkerGroup | None:
        """The worker group, if it is ready."""
        return self.supervisor.ready_group


@dataclass(slots=True)
class _PendingReply:
    decoder: WorkerGroup
    answer: asyncio.Future[int] = field(default_factory=asyncio.Future)


class PrefillGroups:
    """The worker groups of disaggregated prefill, which send KV blocks to a replica's decoding group."""

    def __init__(
        self, version: ModelVersion, launcher: Callable[[ModelVersion], Launcher], tokenizing: Tokenizing
    ) -> None:
        """Begin with no groups. `follow` starts them, each through a Launcher from `launcher`."""
        assert version.config.scaling_config.prefill
        self._settings = version.config.scaling_config.prefill
        self._version, self._launcher = replace(version, config=version.config.for_prefill()), launcher
        self._tokenizing = tokenizing
        self._groups: list[_PrefillGroup] = []
        self._pending: dict[str, _PendingReply] = {}

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        """The workers of all prefill groups that are ready."""
        return tuple(worker for group in self._groups if group.workers for worker in group.workers.workers)

    def follow(self, state: ReplicaState) -> None:
        """Start or stop the prefill groups to match the `state` of the replica's decoding workers.

        Stop all if those are unloaded ("parked") or have failed. Otherwise start the minimum number, unless
        they still wait for resources.
        """
        if state in ("parked", "failed"):
            self.stop()
        elif state != "waiting":
            while len(self._groups) < self._settings.replicas:
                self._add()

    def stop(self) -> None:
        for group in list(self._groups):
            self._remove(group)

    async def settle(self) -> str:
        """Wait for the first groups to start. Return the cause if one cannot, or else ""."""
        for group in list(self._groups):
            await group.supervisor.settle()
        return next(
            (each.supervisor.detail for each in self._groups if each.supervisor.state == "failed"), ""
        )

    @contextmanager
    def submitting(self, submit: Submit, decoder: WorkerGroup) -> Iterator[None]:
        """Send jobs to the decoder, after computing their long prompts on the prefill groups.

        That work runs in the background, and leaving the block cancels it.
        """

        async def prefill_and_submit() -> None:
            """Prefill the long prompts on the prefill groups, and then send the jobs to the decoder."""
            await asyncio.gather(*(self._compute(job, decoder) for job in long))
            decoder.send(submit)

        if not (long := [first for first, _ in submit.jobs if self._should_prefill(first)]):
            decoder.send(submit)
            yield
            return
        prefilling = asyncio.create_task(prefill_and_submit())
        try:
            yield
        finally:
            prefilling.cancel()

    def _should_prefill(self, job: Job) -> bool:
        """Return whether a job's prompt goes to a prefill group: it is longer than `min_tokens`.

        Prompts with images or prompt logprobs never do, since the decoder needs more than their KV blocks.
        """
        return (
            len(job.prompt) > self._settings.min_tokens
            and not job.images
            and job.sampling.prompt_logprobs is None
        )

    async def _compute(self, job: Job, decoder: WorkerGroup) -> None:
        """Have a prefill group compute a prompt's uncached whole blocks, and move them to the decoder.

        It returns quietly if few tokens are uncached, or if no group can do it. The decoder computes what is
        missing.
        """
        prompt = job.prompt[: (len(job.prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS]
        job = Job(
            prompt=job.prompt,
            sampling=Sampling(max_tokens=0),
            tenant=job.tenant,
            cache_scope=job.cache_scope,
            adapter=job.adapter,
            priority=job.priority,
            background=job.background,
        )
        for _ in range(_TRIES):
            cached = await self._ask(decoder, decoder, lambda ticket: CountCached(ticket, job))
            if cached is None or len(job.prompt) - cached * BLOCK_TOKENS <= self._settings.min_tokens:
                return
            if not (group := await self._choose()) or await self._run(
                group, replace(job, prompt=prompt, exports_from=cached), decoder
            ):
                return

    def deliver(self, result: Reply) -> None:
        """Handle a worker's reply: forward KV blocks to the decoder, or resolve a pending `_ask`."""
        match result:
            case MovedBlocks() if prompt := self._pending.get(result.ticket):
                prompt.decoder.send(result)
            case Cached(ticket, blocks):
                self._answer(ticket, blocks)
            case Outputs(deltas):
                for (ticket, _), _ in deltas:
                    self._answer(ticket, 0)

    def _answer(self, ticket: str, value: int) -> None:
        """Give `value`, a count of cached blocks or 0 for a finished prefill, to the `_ask` awaiting it."""
        if (prompt := self._pending.get(ticket)) and not prompt.answer.done():
            prompt.answer.set_result(value)

    async def _ask(
        self, workers: WorkerGroup, decoder: WorkerGroup, order: Callable[[str], CountCached | Submit]
    ) -> int | None:
        """Send `workers` the message that `order` builds from a new request id, and await the reply.

        Return the number of cached blocks for `CountCached`, 0 once a `Submit` has ended, or None if the
        workers are lost. KV blocks that they export meanwhile go to `decoder`.
        """
        prompt = self._pending[ticket := secrets.token_hex(8)] = _PendingReply(decoder)
        try:
            workers.send(order(ticket))
            await asyncio.wait([prompt.answer, workers.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            return prompt.answer.result() if prompt.answer.done() else None
        finally:
            del self._pending[ticket]
            if not prompt.answer.done():
                workers.send(Cancel(ticket))

    async def _run(self, group: _PrefillGroup, job: Job, decoder: WorkerGroup) -> bool:
        """Prefill a job on a group, which sends its KV blocks to `decoder`.

        Return False if the group is not ready or is lost, or if the prompt is too long for it.
        """
        if not (workers := group.workers) or len(job.prompt) >= workers.workers[0].limits.context:
            return False
        group.prompts += 1
        if group.retiring:
            group.retiring.cancel()
        try:
            return (
                await self._ask(workers, decoder, lambda ticket: Submit(ticket, fold({0: job}))) is not None
            )
        finally:
            group.prompts -= 1
            self._note_idle(group)

    async def _choose(self) -> _PrefillGroup | None:
        """Return the least busy ready group, waiting if one is starting, or None if there is none.

        If all are busy, another is started for later prompts. Among equals the oldest is chosen, so that the
        others can fall idle.
        """
        while not (ready := [group for group in self._groups if group.workers]):
            if not any(group.supervisor.state == "starting" for group in self._groups):
                return None
            await asyncio.sleep(_POLL_S)
        chosen = min(ready, key=lambda group: group.prompts)
        may_add_group = len(ready) == len(self._groups) < self._settings.most_replicas
        if chosen.prompts >= _PROMPTS_PER_GROUP and may_add_group:
            self._note_idle(self._add())
        return chosen

    def _note_idle(self, group: _PrefillGroup) -> None:
        """Schedule the removal of an idle group that is beyond the minimum number."""
        if not group.prompts and group in self._groups[self._settings.replicas :]:
            group.retiring = asyncio.get_running_loop().call_later(
                self._settings.downscale_delay_s, self._retire, group
            )

    def _retire(self, group: _PrefillGroup) -> None:
        """Remove an idle group, or try again later if it is still starting."""
        if group.supervisor.state == "starting":
            group.retiring = asyncio.get_running_loop().call_later(
                max(self._settings.downscale_delay_s, 1), self._retire, group
            )
        else:
            self._remove(group)

    def _add(self) -> _PrefillGroup:
        """Start another prefill group, and return it."""
        supervisor = Supervisor(lambda: self._launcher(self._version), self._tokenizing, self.deliver)
        self._groups.append(group := _PrefillGroup(supervisor))
        return group

    def _remove(self, group: _PrefillGroup) -> None:
        """Stop a prefill group, and forget it."""
        self._groups.remove(group)
        if group.retiring:
            group.retiring.cancel()
        group.supervisor.stop()
