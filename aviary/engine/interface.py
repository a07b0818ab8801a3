"""What a worker asks of an engine, whether it generates text or embeds it."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job


class Load(NamedTuple):
    running: int = 0
    queued: int = 0
    kv_tokens_in_use: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    moved_blocks: int = 0  # From prefill groups.
    restored_blocks: int = 0  # From the tiers behind the cache.


class Engine(Protocol):
    """`prepare` and `progress` may be called from any thread; the rest, from one."""

    limits: Limits
    kernels: str
    weight_bytes: int

    def prepare(self, job: Job) -> Any:
        """Do the slow part of adding a job."""

    def add(self, key: Hashable, prepared: Any, index: int = 0) -> None:
        """`index` is the job's place in its request."""

    def abort(self, key: Hashable) -> None:
        """Drop a job, if it is still here."""

    def step(self) -> list[tuple[Any, Delta]]:
        """Run one batch, and return the keys of the jobs that have output, each with its delta."""

    def load(self) -> Load: ...

    def progress(self) -> int:
        """Return a count that grows while a step is getting on, however long it takes."""
