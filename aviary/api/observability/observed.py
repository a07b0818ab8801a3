"""A `Backend` wrapper that records metrics. Every protocol starts runs here, so each counts once."""

import time
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from aviary.api.observability.journal import RequestJournal, outcome_of
from aviary.api.records import CANCELLED, OK, RequestRecord, RunRecord, current_request
from aviary.engine.request import Conversation, Delta, Prepared, Request, TokenCounts
from aviary.service import metrics
from aviary.service.backend import Backend, Run
from aviary.service.metrics import Counters


class ObservedBackend:
    def __init__(self, backend: Backend, journal: RequestJournal) -> None:
        self._backend, self._journal = backend, journal

    def __getattr__(self, name: str) -> Any:
        """Delegate everything but `start` to the wrapped backend."""
        return getattr(self._backend, name)

    async def start(self, model: str, request: Request) -> Run:
        """Start a request on `model`, and return its output handle, wrapped to record metrics."""
        card = self._backend.models().get(model) if ":" in model else None
        run = _ObservedRun(self._backend.counters, self._journal, card.counted_as if card else model, request)
        await run.begin(self._backend.start(model, request))
        return run


class _ObservedRun:
    """Wraps a run, and records its tokens, latencies and outcome."""

    prepared: Prepared
    replica: str
    counts: TokenCounts | None = None

    def __init__(self, counters: Counters, journal: RequestJournal, model: str, request: Request) -> None:
        """Begin recording one model request's metrics, under the label `model`.

        Its figures go in the current API request's log line. Background work gets a line of its own.
        """
        self._counters, self._journal, self._model = counters, journal, model
        self._record = RunRecord(
            model=model, task=request.task, is_chat=isinstance(request.prompts[0], Conversation)
        )
        self._choices = request.choices
        self._is_timed = not request.background  # Background work waits by design, and would skew latencies.
        self._last_delta_at: dict[int, float] = {}  # By job.
        # A batch's task may have inherited the record of the request that created it.
        owner = None if request.background else current_request.get()
        self._has_own_record = not owner or owner.is_over
        self._owner = owner if owner and not self._has_own_record else RequestRecord(method="batch")
        self._owner.runs.append(self._record)

    async def begin(self, starting: Awaitable[Run]) -> None:
        """Await the request's submission to a model, and count it with its prompt tokens or its failure."""
        self._counters.add(metrics.STARTED, self._model)
        try:
            self._run = await starting
        except BaseException as error:
            self._end(outcome_of(error))
            raise
        self.prepared, self.replica, self.counts = self._run.prepared, self._run.replica, self._run.counts
        if not self.counts:
            self._record.prompt_tokens = self.prepared.prompt_tokens
            self._counters.add(metrics.INPUT, self._model, self.prepared.prompt_tokens)

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield the run's deltas, counting and timing each, and record how it ends."""
        unfinished, count = len(self.prepared.jobs), self._time_piece if self.counts else self._count_delta
        try:
            async for index, delta in self._run.deltas():
                count(index, delta)
                if delta.finish and not (unfinished := unfinished - 1):
                    self._end(OK)
                yield index, delta
        except Exception as error:
            self._end(outcome_of(error))
            raise
        self._end(OK)

    def close(self) -> None:
        """Close the run, and count it as cancelled unless it has ended."""
        self._run.close()
        self._end(CANCELLED)

    def _count_delta(self, index: int, delta: Delta) -> None:
        """Count a local model's new tokens for sequence `index`, and record TTFT or inter-token latency."""
        now, count = time.monotonic(), len(delta.tokens)
        if index not in self._last_delta_at:
            self._count_first(index, delta, now)
        elif count and self._is_timed:  # Tokens that come together share the wait for them.
            self._counters.observe(
                metrics.BETWEEN_TOKENS, self._model, now - self._last_delta_at[index], count
            )
        self._last_delta_at[index] = now
        self._record.completion_tokens += count
        self._counters.add(metrics.GENERATED, self._model, count)

    def _count_first(self, index: int, delta: Delta, now: float) -> None:
        """Record a sequence's first output: prefix cache hits, and once per request, queue time and TTFT."""
        record = self._record
        if index % self._choices == 0:
            if delta.cached_tokens and not record.cached_tokens:
                self._counters.add(metrics.CACHE_HITS, self._model)
            record.cached_tokens += delta.cached_tokens
            self._counters.add(metrics.CACHED, self._model, delta.cached_tokens)
        if self._last_delta_at:
            return
        record.queue_s = max(now - record.began - delta.prefill_s, 0)
        self._observe(metrics.QUEUE_TIME, record.queue_s)
        if delta.tokens:
            record.first_token_s = now - record.began
            self._observe(metrics.FIRST_TOKEN, record.first_token_s)

    def _time_piece(self, index: int, delta: Delta) -> None:
        """Record TTFT or inter-token latency for a remote model's chunk, treating it as one token."""
        if not (delta.parts or delta.text):
            return
        now = time.monotonic()
        if not self._last_delta_at:
            self._record.first_token_s = now - self._record.began
            self._observe(metrics.FIRST_TOKEN, self._record.first_token_s)
        elif index in self._last_delta_at:
            self._observe(metrics.BETWEEN_TOKENS, now - self._last_delta_at[index])
        self._last_delta_at[index] = now

    def _count_remote(self, counts: TokenCounts) -> None:
        """Add a remote model's final token counts to the record and the metrics."""
        record = self._record
        record.prompt_tokens, record.cached_tokens = counts.prompt, counts.cached
        record.completion_tokens = counts.completion
        self._counters.add(metrics.INPUT, self._model, counts.prompt)
        self._counters.add(metrics.CACHED, self._model, counts.cached)
        self._counters.add(metrics.GENERATED, self._model, counts.completion)

    def _observe(self, metric: metrics.Metric, seconds: float) -> None:
        """Add a latency to the model's histogram, unless the run is background work."""
        if self._is_timed:
            self._counters.observe(metric, self._model, seconds)

    def _end(self, outcome: str) -> None:
        """Record the run's outcome, duration and any remote token counts. A second call does nothing.

        A run outside any live request, such as a batch's row, gets a log line of its own.
        """
        record = self._record
        if record.outcome:
            return
        record.outcome, record.duration_s = outcome, time.monotonic() - record.began
        if self.counts:
            self._count_remote(self.counts)
        if outcome == OK:
            self._counters.add(metrics.FINISHED, self._model)
            self._observe(metrics.DURATION, record.duration_s)
        elif outcome == CANCELLED:
            self._counters.add(metrics.CANCELLED, self._model)
        else:
            self._counters.add(metrics.ERRORED, self._model, label=outcome)
        if self._has_own_record:
            self._journal.finish(self._owner)
