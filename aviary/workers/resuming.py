"""Failover. A run keeps its tokens so far, so it can resume on another worker if one is lost."""

import asyncio
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from aviary.config.schema import DeploymentConfig
from aviary.engine.request import Delta, Logprob, Prepared, Request
from aviary.errors import AviaryError, SetupError, Unavailable
from aviary.workers.client import EngineClient
from aviary.workers.messages import Answered, Outcome, Query, Resume, Retry, Work, fold

# These count the workers lost in a row under one request, with no token in between. Suspects run one at a
# time, so that the next loss tells which is to blame.
SUSPECT_AFTER, GIVE_UP_AFTER = 2, 3
MAX_LOSSES = 10
_RETRY_S = 1
# A run whose reader has been away so long, and has so many tokens waiting, gives up its place in the engine.
_PAUSE_AFTER_S, _PAUSE_AFTER_TOKENS = 1, 256


class GaveUp(AviaryError):
    """The request seems to be what kills its workers."""


class Losses:
    """Counts the workers lost while they ran one request, to detect a request that crashes them."""

    def __init__(self) -> None:
        self._in_all = self._in_a_row = 0
        self._dead_replicas: set[str] = set()

    @property
    def is_suspect(self) -> bool:
        """Whether the request may be what crashes workers: two died under it in a row, or one raised."""
        return self._in_a_row >= SUSPECT_AFTER

    def reset_failure_count(self) -> None:
        """Reset the count of consecutive losses, since the request has made progress."""
        self._in_a_row = 0

    def count(self, retry: Retry) -> None:
        """Count the lost worker or dead replica that `retry` reports, if any. Raise GaveUp after too many."""
        if retry.dead_replica:
            self._dead_replicas.add(retry.dead_replica)
        if retry.lost_worker:
            self._in_all += 1
            self._in_a_row = max(self._in_a_row + 1, SUSPECT_AFTER if retry.crashed else 0)
        if max(self._in_a_row, len(self._dead_replicas)) >= GIVE_UP_AFTER or self._in_all >= MAX_LOSSES:
            raise GaveUp("Workers kept failing while they ran this request, so it is not tried again.")


class ResumingRun(ABC):
    """A request that is retried until it ends. It starts at once; a subclass routes its attempts."""

    prepared: Prepared
    replica = ""
    counts = None

    def __init__(self, model: str, settings: DeploymentConfig, work: Request | Prepared | Query) -> None:
        """Start running `work` on `model` in a task. `settings` limits the wait for a worker."""
        self._model, self._settings, self._work = model, settings, work
        self._weights = ""  # Known once a worker has accepted it.
        self._generated: dict[int, list[int]] = {}  # The tokens so far of each unfinished job.
        self._unread: dict[int, Delta] = {}
        self._has_news = asyncio.Event()
        self._losses = Losses()
        self._scores: dict[int, list[Logprob]] = {}  # Each prompt's logprobs, by the index of its first job.
        # The held deltas of jobs that still wait for their prompt's logprobs.
        self._early: dict[int, Delta | None] = {}
        self._away_since, self._missed_tokens = math.inf, 0  # How far the reader of `deltas` is behind.
        self._is_wanted = asyncio.Event()
        self._is_wanted.set()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._on_end)

    @property
    def is_complete(self) -> bool:
        """Whether a worker has accepted the request, and all its jobs have ended."""
        return bool(self._weights) and not self._generated

    async def accepted(self) -> None:
        """Wait until a worker accepts the request, or raise its refusal. Cancelling this cancels the run."""
        try:
            await self._has_news.wait()
        except asyncio.CancelledError:
            self.close()
            raise
        if not self._weights:
            self.task.result()

    async def answer(self) -> Any:
        """Wait for the result of a query, such as a tokenization."""
        return await self.task

    def take_unread(self) -> dict[int, Delta]:
        """Return and clear the deltas that have not been read, by job index."""
        unread, self._unread = self._unread, {}
        return unread

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each job's index and new output until the run ends, and then raise its error, if any."""
        while self._unread or not self.task.done():
            await self._has_news.wait()
            self._has_news.clear()
            self._away_since, self._missed_tokens = time.monotonic(), 0
            for output in self.take_unread().items():
                yield output
            self._away_since = math.inf
            self._is_wanted.set()
        self.task.result()

    def close(self) -> None:
        """Cancel the run, which aborts its jobs."""
        self.task.cancel()

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        """Note that a worker has accepted the request, which cancels the timeout on waiting for one.

        The first time, store the tokenized request `prepared` and the weights' id, and wake `accepted`.
        """
        if not self._deadline.expired():
            self._deadline.reschedule(None)
        if prepared:
            self.prepared, self._weights = prepared, weights
            self._generated = {index: [] for index in range(len(prepared.jobs))}
            self._early = {index: None for index, job in enumerate(prepared.jobs) if job.borrows_scores}
            self._has_news.set()

    def receive(self, index: int, delta: Delta) -> None:
        """Handle a job's delta from the worker, which is either output or an error."""
        if delta.error:
            return self._fail(index, delta)
        return self._keep(index, delta)

    @abstractmethod
    async def _attempt(self, work: Work) -> Outcome:
        """Send `work` to a worker once, and return how the attempt ended."""

    @abstractmethod
    def _interrupt(self) -> None:
        """End the present attempt with a `Retry`, to free the engine while a slow reader catches up."""

    @abstractmethod
    def _fail(self, index: int, delta: Delta) -> None:
        """Handle a job that has ended with an error."""

    @abstractmethod
    def _note_lost_worker(self) -> None:
        """Report that a worker was lost while it ran this request."""

    def _keep(self, index: int, delta: Delta) -> None:
        """Record a delta's tokens for a resume, and queue the delta for the reader.

        If the reader is far behind, interrupt the attempt. The run resumes once the reader has caught up.
        """
        self._losses.reset_failure_count()
        self._generated[index] += delta.tokens
        self._missed_tokens += len(delta.tokens)
        if delta.is_last:
            del self._generated[index]
        if self._early:
            self._share_scores(index, delta)
        else:
            self._offer(index, delta)
        is_far_behind = self._missed_tokens > _PAUSE_AFTER_TOKENS and self._generated
        if is_far_behind and time.monotonic() - self._away_since > _PAUSE_AFTER_S:
            self._is_wanted.clear()
            self._interrupt()

    def _offer(self, index: int, delta: Delta) -> None:
        """Merge a delta into the job's unread output, and wake the reader."""
        if index in self._unread:
            self._unread[index].extend(delta)
        else:
            self._unread[index] = delta
        self._has_news.set()

    def _share_scores(self, index: int, delta: Delta) -> None:
        """Queue a delta for the reader, copying a prompt's logprobs from its first choice to the others.

        The other choices' deltas are held back until those logprobs have arrived.
        """
        if delta.prompt_logprobs:
            self._scores[index] = delta.prompt_logprobs
        if index not in self._early:
            self._offer(index, delta)
        elif earlier := self._early[index]:
            earlier.extend(delta)
        else:
            self._early[index] = delta
        for waiting in list(self._early) if delta.prompt_logprobs else {index} & self._early.keys():
            scores, held = (
                self._scores.get(waiting - self.prepared.jobs[waiting].choice),
                self._early[waiting],
            )
            if scores and held:
                held.prompt_logprobs = scores
                del self._early[waiting]
                self._offer(waiting, held)

    def _on_end(self, task: asyncio.Task[object]) -> None:
        """Wake the reader when the run's task ends, and mark its exception as retrieved."""
        self._has_news.set()
        if not task.cancelled():
            task.exception()  # Nobody may be left to read it.

    async def _run(self) -> object:
        """Make attempts until one ends without `Retry`. Return a query's answer, or None for a request.

        Raise the attempt's error, GaveUp after too many lost workers, or Unavailable if no worker comes in
        time.
        """
        timeout_s = self._settings.worker_wait_timeout_s
        try:
            async with asyncio.timeout(timeout_s) as self._deadline:
                while isinstance(outcome := await self._attempt(self._remaining_work()), Retry):
                    self._losses.count(outcome)
                    if outcome.lost_worker:
                        self._note_lost_worker()
                    # An attempt can fail without yielding, and must not hold the loop.
                    await asyncio.sleep(0)
                    await self._is_wanted.wait()
                    if self._deadline.when() is None:
                        self._deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
        except TimeoutError:
            raise Unavailable(f"No worker of {self._model} was ready within {timeout_s:g} s.") from None
        if isinstance(outcome, AviaryError):
            raise outcome
        return outcome.value if isinstance(outcome, Answered) else None

    def _remaining_work(self) -> Work:
        """Return the original work, or once it has been accepted, a Resume of its unfinished jobs."""
        if not self._weights:
            return self._work
        jobs = {
            index: replace(self.prepared.jobs[index], generated=tuple(tokens))
            for index, tokens in self._generated.items()
        }
        if isinstance(self._work, Request) and self._work.recording:  # A replica does not send it back.
            jobs = {index: replace(job, recording=self._work.recording) for index, job in jobs.items()}
        return Resume(fold(jobs), self._weights, suspect=self._losses.is_suspect)


class ClientRun(ResumingRun):
    """A run on an engine client of this process."""

    def __init__(
        self,
        client: EngineClient,
        work: Request | Prepared | Query,
        on_loss: Callable[[], None] = lambda: None,
    ) -> None:
        """Start running `work` on `client`. `on_loss` is called whenever a worker is lost under it."""
        self._client, self._on_loss = client, on_loss
        self._error: AviaryError | None = None
        self._ticket = ""
        config = client.version.config
        super().__init__(config.model_id, config.deployment_config, work)

    def fail(self, error: AviaryError) -> None:
        """End the run with `error`, and abort its current attempt."""
        self._error = error
        self._is_wanted.set()
        self._client.abort(self._ticket)

    async def _attempt(self, work: Work) -> Outcome:
        """Submit the work to the engine client once, and return the outcome.

        That is `Retry` if accepted jobs are left unfinished, or if their replacement workers could not start.
        """
        self._ticket = secrets.token_hex(12)
        outcome = self._error or await self._client.submit(self._ticket, work, self)
        if self._weights and isinstance(outcome, SetupError):  # A replacement may yet come.
            await asyncio.sleep(_RETRY_S)
            outcome = Retry()
        return self._error or outcome or (Retry() if self._generated else None)

    def _interrupt(self) -> None:
        """Abort the current attempt, which then ends with a `Retry`."""
        self._client.abort(self._ticket)

    def _fail(self, index: int, delta: Delta) -> None:
        """End the whole run with one job's error."""
        assert delta.error
        self.fail(delta.error)

    def _note_lost_worker(self) -> None:
        """Call `on_loss`, since a worker was lost under this request."""
        self._on_loss()
