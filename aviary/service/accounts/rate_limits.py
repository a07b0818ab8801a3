"""Token buckets for keys and teams. One instance serves all routers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from aviary.config.service import ApiKey
from aviary.errors import RateLimited


@dataclass(slots=True)
class _TokenBucket:
    """A minute's allowance. It can go into debt, since an answer's size is known only afterwards."""

    limit: int
    level: float
    updated: float
    is_teams: bool

    def seconds_until(self, level: float) -> float:
        """Return how long the bucket takes to refill to `level`."""
        return max(level - self.level, 0) * 60 / self.limit


class RateLimiter:
    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], _TokenBucket] = {}

    def admit(self, key: ApiKey, now: float) -> dict[str, str]:
        """Count a request against the key's and its team's limits, or raise RateLimited.

        Return the x-ratelimit headers of the tighter limit.
        """
        buckets = self._refill(key, now)
        empty = [
            (kind, bucket) for kind, of_kind in buckets.items() for bucket in of_kind if bucket.level < 1
        ]
        for bucket in () if empty else buckets.get("requests", ()):
            bucket.level -= 1
        headers = {}
        for kind, of_kind in buckets.items():
            bucket = min(of_kind, key=lambda bucket: bucket.level)
            headers[f"x-ratelimit-limit-{kind}"] = str(bucket.limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(int(bucket.level), 0))
            headers[f"x-ratelimit-reset-{kind}"] = f"{round(bucket.seconds_until(bucket.limit), 3):g}s"
        if empty:
            wait = math.ceil(max(bucket.seconds_until(1) for _, bucket in empty))
            limits = " and ".join(f"{bucket.limit} {kind}" for kind, bucket in empty)
            holder = "This key's team" if all(bucket.is_teams for _, bucket in empty) else "This key"
            raise RateLimited(
                f"{holder} has used its {limits} a minute. Try again in {wait} s.",
                headers=headers | {"retry-after": str(wait)},
            )
        return headers

    def charge(self, key: ApiKey, tokens: int, now: float) -> None:
        """Take `tokens` from the key's and its team's per-minute token buckets, which may go into debt."""
        for bucket in self._refill(key, now).get("tokens", ()):
            bucket.level -= tokens

    def follow(self, key: ApiKey, headers: Mapping[str, str], now: float) -> None:
        """Set a key's bucket levels from the x-ratelimit headers of another limiter, to mirror that one."""
        for kind, of_kind in self._refill(key, now).items():
            full_in_s = float(headers[f"x-ratelimit-reset-{kind}"].removesuffix("s"))
            level = int(headers[f"x-ratelimit-limit-{kind}"]) * (1 - full_in_s / 60)
            for bucket in of_kind:
                bucket.level = level

    def _refill(self, key: ApiKey, now: float) -> dict[str, list[_TokenBucket]]:
        """Create or refill the key's and its team's buckets, and return them by "requests" and "tokens"."""
        buckets: dict[str, list[_TokenBucket]] = {}
        for account, quota in key.quotas.items():
            for kind, limit in (("requests", quota.requests_per_minute), ("tokens", quota.tokens_per_minute)):
                if limit:
                    fresh = _TokenBucket(limit, limit, now, is_teams=quota is not key)
                    bucket = self._buckets.setdefault((account, kind), fresh)
                    bucket.level = min(bucket.level + (now - bucket.updated) * limit / 60, limit)
                    bucket.limit, bucket.updated = limit, now
                    buckets.setdefault(kind, []).append(bucket)
        return buckets
