"""Decides which requests may join a model's queue."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from aviary.config.schema import DeploymentConfig
from aviary.errors import Overloaded

_REQUESTS_TO_FILL = 8  # However large requests are, it takes this many to fill the queue.


def capacity_of(settings: DeploymentConfig) -> int:
    """Return how many sequences a replica takes, running and queued together."""
    return settings.max_ongoing_requests + settings.max_queued_requests


class Admission:
    """Counts admitted sequences by tenant.

    A full queue still takes a tenant up to its equal share, so one that floods cannot shut others out.
    """

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    @property
    def size(self) -> int:
        """The number of sequences that count against the queue's capacity, over all tenants."""
        return self._held.total()

    def check(self, tenant: str, capacity: int) -> None:
        """Raise Overloaded if the queue is at `capacity` and the tenant already has its equal share."""
        is_full = self._held.total() >= capacity
        if is_full and self._held[tenant] >= capacity / len(self._held.keys() | {tenant}):
            raise Overloaded("The model's queue is full. Try again shortly.", headers={"retry-after": "1"})

    @contextmanager
    def hold(self, tenant: str, sequences: int, settings: DeploymentConfig | None) -> Iterator[None]:
        """Hold queue places for a request's sequences for the length of the block, or raise Overloaded.

        One request counts for at most an eighth of the capacity. Without `settings` there is no bound, as for
        a request that was admitted before.
        """
        weight = sequences
        if settings:
            self.check(tenant, capacity_of(settings))
            weight = min(sequences, max(capacity_of(settings) // _REQUESTS_TO_FILL, 1))
        self._held[tenant] += weight
        try:
            yield
        finally:
            self._held[tenant] -= weight
            if not self._held[tenant]:
                del self._held[tenant]


class ReplicaAdmission:
    """A replica's queues. Background work has its own, so that it takes no places of live requests."""

    def __init__(self, bounds: DeploymentConfig | None) -> None:
        """Create the queues with the limits in `bounds`, or with None unlimited."""
        self._bounds = bounds
        self._queues = {False: Admission(), True: Admission()}
        self._probation = asyncio.Lock()

    def admit(self, tenant: str, sequences: int, *, background: bool = False) -> AbstractContextManager[None]:
        """Return a context manager that holds a new request's queue places, or raises Overloaded on entry."""
        return self._queues[background].hold(tenant, sequences, self._bounds)

    def readmit(self, tenant: str, sequences: int, *, background: bool) -> AbstractContextManager[None]:
        """Return a context manager that holds a resumed request's queue places, even if the queue is full."""
        return self._queues[background].hold(tenant, sequences, None)

    async def await_probation(self, probation: ExitStack) -> None:
        """Take the lock that lets only one request suspected of crashing workers run at a time.

        The next crash then shows which is to blame. The lock is released when `probation` closes.
        """
        await self._probation.acquire()
        probation.callback(self._probation.release)
