"""What a worker asks of an engine, whether it generates text or embeds it."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job
from aviary.errors import Unavailable

# Reads an adapter on demand, on a thread of its own, given its slot, its id and its folder. The function that
# it returns is called between steps. From then on jobs can name the adapter, and not the one that it
# replaced.
AdapterLoader = Callable[[int, str, Path], Callable[[], None]]


class Load(NamedTuple):
    """An engine's current gauges, and its running totals."""

    running: int = 0
    queued: int = 0
    kv_tokens_in_use: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    moved_blocks: int = 0  # KV blocks received from prefill groups.
    restored_blocks: int = 0  # KV blocks loaded from the tiers behind the cache.


def context_outgrown(context: int) -> Unavailable:
    """Return the error for a resumed answer that does not fit its new worker's shorter context."""
    return Unavailable(f"The answer has outgrown the new worker's context of {context}. Send it again.")


def within_context(job: Job, limits: Limits) -> Job:
    """Return a job with `max_tokens` lowered, if need be, to fit this worker's context length.

    A job may come from a worker with a longer context. Raise Unavailable if no token is left to generate.
    """
    if (tokens_left := limits.context - len(job.prompt)) >= job.sampling.max_tokens:
        return job
    if tokens_left <= len(job.generated):
        raise context_outgrown(limits.context)
    return replace(job, sampling=replace(job.sampling, max_tokens=tokens_left), is_shortened=True)


class Engine(Protocol):
    """An engine that batches jobs.

    Any thread may call `prepare` and `progress`; one thread calls the rest.
    """

    limits: Limits
    kernels: str
    weight_bytes: int

    def prepare(self, job: Job) -> Any:
        """Do the slow part of adding a job, such as compiling its grammar, and return what `add` takes."""

    def add(self, key: Hashable, prepared: Any, index: int = 0) -> None:
        """Queue a prepared job under `key`. `index` is the job's place in its request."""

    def abort(self, key: Hashable) -> None:
        """Remove the job that was added under `key`, whether queued or running. Ignore an unknown key."""

    def step(self) -> list[tuple[Any, Delta]]:
        """Run one batch, and return the keys of the jobs that have output, each with its delta."""

    def load(self) -> Load:
        """Return the engine's current load: its running and queued sequences, and its KV cache use."""

    def progress(self) -> int:
        """Return a count that grows during a step, so that the watchdog can tell slow from hung."""


@runtime_checkable
class Follower(Protocol):
    """A runner or engine on a rank other than 0, which only repeats rank 0's steps."""

    def follow(self) -> None:
        """On a rank other than 0, run the forward passes that rank 0 broadcasts. This never returns."""


@runtime_checkable
class BlockExchanger(Protocol):
    """An engine that can compute a prompt's KV blocks for another, or take them from one."""

    kv_identity: str  # Engines with the same one can use each other's blocks.

    def count_cached(self, job: Job) -> int:
        """Return how many leading blocks of a job's prompt are cached here."""

    def take_exports(self) -> list[tuple[Any, list[tuple[bytes, bytes]]]]:
        """Return and clear the KV blocks that this prefill worker has ready for a decode worker.

        Each entry is a job's key, with the (key, content) pairs of its new blocks.
        """

    def receive_blocks(self, moved: list[tuple[bytes, bytes]]) -> None:
        """Add another engine's blocks to the prefix cache."""


@runtime_checkable
class ExternalEngine(Protocol):
    """An engine in another process, which runs on by itself. Its `step` waits for that one's output."""

    @property
    def is_unanswered(self) -> bool:
        """Whether a health check of the engine's process, such as vLLM, still waits for its reply."""

    def wake(self) -> None:
        """Make `step` return now, since there are jobs to add or to drop. Call it from any thread."""
