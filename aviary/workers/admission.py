"""The bound on a queue. Pure."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from aviary.config.schema import DeploymentConfig
from aviary.errors import Overloaded

_REQUESTS_TO_FILL = 8  # However large a request is, it takes so many to fill the queue.


def capacity_of(settings: DeploymentConfig) -> int:
    return settings.max_ongoing_requests + settings.max_queued_requests


class Admission:
    """A full queue still takes a tenant up to its equal share, so one that floods cannot shut others out."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    @property
    def size(self) -> int:
        return self._held.total()

    def check(self, tenant: str, capacity: int) -> None:
        if self._held.total() >= capacity and self._held[tenant] >= capacity / len(
            self._held.keys() | {tenant}
        ):
            raise Overloaded("The model's queue is full. Try again shortly.", headers={"retry-after": "1"})

    @contextmanager
    def hold(self, tenant: str, sequences: int, settings: DeploymentConfig | None) -> Iterator[None]:
        """Without `settings` there is no bound: a request that was admitted once is never turned away."""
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
