"""Token buckets for API keys. One instance serves all routers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from aviary.config.service import ApiKey
from aviary.errors import RateLimited


@dataclass(slots=True)
class _TokenBucket:
    """Holds a minute's worth. It can go into debt, since an answer's size is known only afterwards."""

    limit: int
    level: float
    updated: float

    def seconds_until(self, level: float) -> float:
        return max(level - self.level, 0) * 60 / self.limit


class RateLimiter:
    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], _TokenBucket] = {}

    def admit(self, key: ApiKey, now: float) -> dict[str, str]:
        buckets = self._refill(key, now)
        empty = {kind: bucket for kind, bucket in buckets.items() if bucket.level < 1}
        if not empty and "requests" in buckets:
            buckets["requests"].level -= 1
        headers = {}
        for kind, bucket in buckets.items():
            headers[f"x-ratelimit-limit-{kind}"] = str(bucket.limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(int(bucket.level), 0))
            headers[f"x-ratelimit-reset-{kind}"] = f"{round(bucket.seconds_until(bucket.limit), 3):g}s"
        if empty:
            wait = math.ceil(max(bucket.seconds_until(1) for bucket in empty.values()))
            limits = " and ".join(f"{bucket.limit} {kind}" for kind, bucket in empty.items())
            raise RateLimited(
                f"This key has used its {limits} a minute. Try again in {wait} s.",
                headers=headers | {"retry-after": str(wait)},
            )
        return headers

    def charge(self, key: ApiKey, tokens: int, now: float) -> None:
        if bucket := self._refill(key, now).get("tokens"):
            bucket.level -= tokens

    def follow(self, key: ApiKey, headers: Mapping[str, str], now: float) -> None:
        """Take over the counts in another limiter's verdict."""
        for kind, bucket in self._refill(key, now).items():
            full_in_s = float(headers[f"x-ratelimit-reset-{kind}"].removesuffix("s"))
            bucket.level = bucket.limit * (1 - full_in_s / 60)

    def _refill(self, key: ApiKey, now: float) -> dict[str, _TokenBucket]:
        buckets = {}
        for kind, limit in (("requests", key.requests_per_minute), ("tokens", key.tokens_per_minute)):
            if limit:
                bucket = buckets[kind] = self._buckets.setdefault(
                    (key.tenant, kind), _TokenBucket(limit, limit, now)
                )
                bucket.level = min(bucket.level + (now - bucket.updated) * limit / 60, limit)
                bucket.updated = now
        return buckets
