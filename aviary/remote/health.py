"""A circuit breaker: puts an upstream into a cooldown after failures, or on Retry-After."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aviary.config.remote import Remote

_MAX_COOLDOWN_S = 60  # Cooldowns double up to this.


class Cooldown(NamedTuple):
    """An upstream's cooldown, during which the model's fallbacks answer.

    A model without fallbacks is still tried, unless its server sent Retry-After. Users see a cooldown as the
    state `resting`, and set its length with `rest_s`.
    """

    until: float  # Seconds since the epoch, so that other routers can follow it.
    cause: str
    is_asked: bool = False  # The server asked for it, with Retry-After.
    is_busy: bool = False  # That response had the status 429.

    @property
    def seconds_left(self) -> float:
        return self.until - time.time()


class UpstreamReport(NamedTuple):
    """An upstream's request counts and cooldown, as seen by one router or summed over all."""

    running: int = 0
    queued: int = 0
    cooldown: Cooldown | None = None


def add_up(reports: Iterable[UpstreamReport]) -> UpstreamReport:
    """Merge the routers' reports on one upstream: sum the running and queued requests, and keep one cooldown.

    A cooldown from Retry-After wins, and otherwise the one that ends last.
    """
    running, queued, cooldowns = zip(UpstreamReport(), *reports, strict=True)
    strongest = max(
        filter(None, cooldowns), key=lambda cooldown: (cooldown.is_asked, cooldown.until), default=None
    )
    return UpstreamReport(sum(running), sum(queued), strongest)


class Health:
    """Counts an upstream's consecutive failures, and starts and ends its cooldowns."""

    def __init__(self, remote: Remote, on_change: Callable[[], None]) -> None:
        """Start with no failures. `on_change` is called when a cooldown starts or ends."""
        self.cooldown: Cooldown | None = None
        self._remote, self._on_change = remote, on_change
        self._failures, self._cooldown_s, self._cause = 0, remote.rest_s, ""
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def _is_failing(self) -> bool:
        """Whether the consecutive failures exceed `allowed_failures`."""
        return self._failures > self._remote.allowed_failures

    def note_attempt(self) -> None:
        """Record that a request is being sent. If it probes a failing upstream, start a doubled cooldown.

        A probe is the first attempt after a cooldown. The new one keeps other requests on the fallback
        models.
        """
        if self._is_failing and not self.cooldown:
            self._cooldown_s = max(min(2 * self._cooldown_s, _MAX_COOLDOWN_S), self._remote.rest_s)
            self._set_cooldown(Cooldown(time.time() + self._cooldown_s, self._cause))

    def note_answer(self) -> None:
        """End a cooldown caused by failures, since the upstream has started to answer.

        One more failure starts another, unless `note_success` comes first.
        """
        if self.cooldown and not self.cooldown.is_asked:
            self._failures = self._remote.allowed_failures
            self._set_cooldown(None)

    def note_success(self) -> None:
        """Record a complete answer: reset the count of consecutive failures, and the cooldown's backoff."""
        self._failures, self._cooldown_s = 0, self._remote.rest_s

    def note_failure(self, cause: str, asked_s: float = 0, *, is_busy: bool = False) -> None:
        """Count a failure, and start a cooldown if there are too many in a row.

        With `asked_s`, the server's Retry-After, a cooldown of that length starts instead, and the failure is
        not counted. `is_busy` marks a 429.
        """
        if asked_s:
            self._set_cooldown(Cooldown(time.time() + asked_s, cause, is_asked=True, is_busy=is_busy))
            return
        self._failures, self._cause = self._failures + 1, cause
        if self._is_failing and not (self.cooldown and self.cooldown.is_asked):
            self._set_cooldown(Cooldown(time.time() + self._cooldown_s, cause))

    def _set_cooldown(self, cooldown: Cooldown | None) -> None:
        """Replace or end the cooldown, schedule its expiry, and report the change."""
        if self._expiry:
            self._expiry.cancel()
        self.cooldown = cooldown
        self._expiry = cooldown and asyncio.get_running_loop().call_later(
            cooldown.seconds_left, self._set_cooldown, None
        )
        self._on_change()
