"""The tokens of recent streams, for a client that comes back through another router."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from cachetools import TTLCache

from aviary.engine.request import Job, Prepared, Request

_TTL_S, _MAX_ENDED = 60, 1000

Streamed = dict[int, list[int]]  # The tokens of each job, by its index.


class RecentStreams:
    """Remembers the tokens of running and recent streams, so that a client can resume one.

    A stream that is not found is drawn again from its seed, which is slower, and on a GPU may differ.
    """

    def __init__(self) -> None:
        self._running: dict[tuple[str, str], Streamed] = {}
        self._ended: TTLCache[tuple[str, str], Streamed] = TTLCache(_MAX_ENDED, _TTL_S)

    @contextmanager
    def keep(self, jobs: Mapping[int, Job]) -> Iterator[Streamed | None]:
        """Track a stream's tokens during the block, and keep them for a minute afterwards.

        Yield the lists, by job index, to which the caller appends new tokens, or None if the jobs have no
        stream id.
        """
        first = next(iter(jobs.values()))
        if not first.stream:
            yield None
            return
        key, streamed = (first.tenant, first.stream), {at: list(job.generated) for at, job in jobs.items()}
        self._running[key] = streamed
        try:
            yield streamed
        finally:
            if self._running.get(key) is streamed:
                del self._running[key]
                self._ended[key] = streamed

    def recall(self, request: Request, prepared: Prepared) -> Prepared:
        """Return `prepared` with the tokens that a reconnecting client has already seen, set for replay.

        They then need not be sampled again. Requests with logprobs or beams are unchanged, since those must
        be computed again.
        """
        key, sampling = (request.tenant, request.stream), prepared.jobs[0].sampling
        streamed = self._running.get(key) or self._ended.get(key, {})
        is_scored = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        if is_scored or sampling.beam_width > 1 or len(request.seen) != len(prepared.jobs):
            return prepared
        jobs = [
            replace(job, replayed_tokens=tuple(streamed.get(index, [])[:seen]))
            for index, (job, seen) in enumerate(zip(prepared.jobs, request.seen, strict=True))
        ]
        return replace(prepared, jobs=tuple(jobs))
