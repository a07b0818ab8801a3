"""Decides which jobs vLLM has at any time, and gathers their deltas. It lives on one event loop.

vLLM gets no more jobs than it runs at once. The others wait here, in the order of the native engine, so keys
take turns and background work gives way.
"""

import asyncio
import logging
import traceback
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, NamedTuple

from aviary.engine.core.queue import FairQueue
from aviary.engine.request import Delta, Job
from aviary.engine.vllm.client import VllmClient, VllmLost
from aviary.errors import AviaryError

logger = logging.getLogger(__name__)

# A step's tokens come in one event for each job. They are passed on together, unless some take this long.
_GATHER_S = 0.005


class VllmJob(NamedTuple):
    """A job, and the coroutine function that runs it on vLLM and emits its deltas."""

    job: Job
    # After a cancellation, it can be run again.
    run: Callable[[VllmClient, Callable[[Delta], None]], Coroutine[Any, Any, None]]


class Dispatcher:
    """A fair queue in front of vLLM, which runs at most `batch_size` jobs there at once."""

    def __init__(
        self,
        client: VllmClient,
        batch_size: int,
        deliver: Callable[[dict[Hashable, Delta]], None],
        on_loss: Callable[[], None],
    ) -> None:
        """Create an empty queue. `deliver` gets batches of deltas, and `on_loss` is called if vLLM dies."""
        self._client, self._deliver, self._on_loss = client, deliver, on_loss
        self._loop = asyncio.get_running_loop()
        self._queue: FairQueue[Hashable] = FairQueue(batch_size)
        self._jobs: dict[Hashable, VllmJob] = {}
        self._sent: dict[Hashable, asyncio.Task[None]] = {}
        self._answering: set[Hashable] = set()  # The sent jobs that have had a token.
        self._gathered: dict[Hashable, Delta] = {}
        self._flushing: asyncio.TimerHandle | None = None
        self._ranking: asyncio.Handle | None = None
        self.deltas = self.preemptions = 0

    @property
    def sent(self) -> int:
        """The number of jobs that vLLM has now."""
        return len(self._sent)

    def add(self, arrivals: dict[Hashable, tuple[VllmJob, int]]) -> None:
        """Queue new jobs, each with its index in its request, and send those that rank high enough."""
        for key, (prepared, index) in arrivals.items():
            job, self._jobs[key] = prepared.job, prepared
            self._queue.add(key, job.tenant, job.priority, job.background, index)
        self._rank()

    def remove(self, key: Hashable) -> None:
        """Drop a job, cancel its call, and let a waiting job take its place."""
        if self._jobs.pop(key, None):
            self._queue.remove(key, had_turn=key in self._sent)
            self._withdraw(key)
            if len(self._sent) < len(self._jobs) and not self._ranking:
                self._ranking = self._loop.call_soon(self._rank)

    def _rank(self) -> None:
        """Send the best ranked jobs to vLLM, and withdraw those that have been outranked."""
        self._ranking, ranked = None, self._queue.next_batch()
        for key in self._sent.keys() - set(ranked):
            self.preemptions += 1
            self._withdraw(key)
        for key in ranked:
            if key not in self._sent:
                self._sent[key] = self._loop.create_task(self._run(key))

    def _withdraw(self, key: Hashable) -> None:
        """Cancel a job's call to vLLM, if it has one. This does not take it out of the queue."""
        self._answering.discard(key)
        if task := self._sent.pop(key, None):
            task.cancel()

    async def _run(self, key: Hashable) -> None:
        """Run one job on vLLM. A failure becomes its error delta, unless vLLM itself was lost."""
        try:
            await self._jobs[key].run(self._client, partial(self._gather, key))
        except VllmLost:
            self._on_loss()
        except AviaryError as error:
            self._gather(key, Delta(error=error))
        except Exception as error:  # Log no message, since that could quote the request.
            logger.error("%s%s", "".join(traceback.format_tb(error.__traceback__)), type(error).__name__)
            self._gather(key, Delta(error=AviaryError(f"{type(error).__name__} in a call to vLLM.")))

    def _gather(self, key: Hashable, delta: Delta) -> None:
        """Buffer a job's delta, and deliver all once every decoding job has one, or after a short wait.

        A job's last delta also removes it from the queue.
        """
        self.deltas += 1
        if (earlier := self._gathered.setdefault(key, delta)) is not delta:
            earlier.extend(delta)
        self._answering.add(key)
        is_complete = len(self._gathered) >= len(self._answering)
        if delta.is_last:
            self.remove(key)
        # An embedding call's vectors come all at once, on the loop's next turns.
        if is_complete and not delta.embedding:
            self._flush()
        elif not self._flushing:
            self._flushing = self._loop.call_later(0 if delta.embedding else _GATHER_S, self._flush)

    def _flush(self) -> None:
        """Deliver the buffered deltas now."""
        if self._flushing:
            self._flushing.cancel()
        gathered, self._gathered, self._flushing = self._gathered, {}, None
        self._deliver(gathered)
