"""Reports a replica's load to Serve's autoscaler, which does not see the requests on our sockets."""

import time
from typing import Any

METRIC = "requests"


class Occupancy:
    """The time-weighted mean number of requests. A sample would miss short ones, and scale to zero."""

    def __init__(self) -> None:
        self._count, self._seconds = 0, 0.0
        self._changed = self._taken = time.monotonic()

    def add(self, count: int) -> None:
        """Change the number of requests by `count`, after accounting for the time at the old number."""
        now = time.monotonic()
        self._seconds += self._count * (now - self._changed)
        self._count, self._changed = self._count + count, now

    def take_mean(self) -> float:
        """Return the time-weighted mean number of requests since the last call, and start a new period."""
        self.add(0)
        mean = self._seconds / max(self._changed - self._taken, 1e-9)
        self._seconds, self._taken = 0, self._changed
        return mean


def count_replicas(context: Any) -> tuple[float, dict[str, Any]]:
    """Return the number of replicas that the load calls for, unrounded, and an empty policy state.

    This is Serve's autoscaling policy. Serve adds the delays, factors and bounds, and counts the requests
    that wait for a replica.
    """
    if not context.current_num_replicas:
        return context.target_num_replicas, {}
    reported = (context.aggregated_metrics or {}).get(METRIC, {})
    requests = context.total_num_requests + sum(reported.values())
    if len(reported) < context.current_num_replicas and not requests:  # A new one has yet to report.
        return context.target_num_replicas, {}
    return requests / context.config.get_target_ongoing_requests(), {}
