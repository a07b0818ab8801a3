"""Meters one request's tokens as it runs, and enforces its key's budgets."""

import asyncio
import math
import random
import secrets
import time
from dataclasses import replace

from aviary.config.service import ApiKey, digest_key
from aviary.engine.request import Allowance, Delta, Request, TokenCounts
from aviary.errors import BudgetHeld, RateLimited, UpstreamBusy
from aviary.remote.estimates import UPSTREAM_ANSWER_TOKENS, measure_prompts
from aviary.service.accounts.budgets import UNLIMITED, Claim, Grant
from aviary.service.accounts.usage import Spend, Usage, User
from aviary.service.backend import Backend, ModelCard, Run

GRACE_TOKENS = 128  # How far a request may overrun a budget, so the last one is not cut off after a word.
_EFFECTIVELY_UNLIMITED = UNLIMITED >> 8
_TOKENS_AHEAD = 256  # How many tokens are reserved at a time, for each choice.
_RETRY_TIMEOUT_S, _MAX_PAUSE_S = 60, 1  # For retries while other requests hold the rest of a budget.
_RENEWAL_S = 120  # A reservation lapses unless it is renewed.


class Meter:
    """Meters one request. Call `open`, `count_prompt`, `count` for each delta, and then `close`."""

    _counts: TokenCounts | None = None  # A remote model's own counts, which replace the ones made here.

    def __init__(self, backend: Backend, key: ApiKey | None, card: ModelCard, request: Request) -> None:
        """Prepare to count a request's tokens and cost on `card`'s model, and charge them to `key`."""
        self._backend, self._key, self._request = backend, key, request
        self._user, self._price = User.of(key, card.id), card.config.price
        self._claim_id = secrets.token_hex(8) if key and key.is_budgeted else ""
        self._reserved, self._reserved_at = Spend(), 0.0
        self._requests = self._prompt_tokens = self._output_tokens = 0
        self._audio_seconds = 0.0
        self._cached: dict[int, int] = {}  # The cached tokens of each prompt.

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    @property
    def usage(self) -> Usage:
        """What the request has used so far, with its cost."""
        if own := self._counts:
            return Usage(1, own.prompt, own.cached, own.completion).priced(self._price, own.cache_written)
        counts = self._prompt_tokens, self.cached_tokens, self._output_tokens, math.ceil(self._audio_seconds)
        return Usage(self._requests, *counts).priced(self._price)

    async def open(self) -> Request:
        """Make a first reservation from the API key's monthly budgets, or raise BudgetSpent.

        Return the request with `allowances`, which cap its tokens at what the budgets have left, or unchanged
        if the key has no budget.
        """
        if not self._claim_id:
            return self._request
        grant = await self._reserve(self._output_spend(GRACE_TOKENS).plus(Spend(1, 1)))
        prompt = Usage(prompt_tokens=1).priced(self._price).spend
        units = zip(grant.ceiling, prompt, self._output_spend(1), strict=True)
        allowances = (Allowance(*unit) for unit in units if unit[0] < _EFFECTIVELY_UNLIMITED)
        return replace(self._request, allowances=tuple(allowances))

    async def count_prompt(self, run: Run) -> None:
        """Count an accepted run's prompt tokens towards its usage and rate limits.

        Raise BudgetSpent if the budget has no room for them.
        """
        tokens = 0 if self._request.task == "transcribe" else run.prepared.prompt_tokens
        self._counts = run.counts
        if self._claim_id and not self._counts:
            await self._ensure_reserved(Usage(prompt_tokens=tokens))
        self._requests, self._prompt_tokens = 1, tokens
        self._charge_rate(tokens)

    async def count(self, index: int, delta: Delta) -> None:
        """Add the tokens and audio of job `index`'s delta to the usage, extending the reservation.

        Raise BudgetSpent if the budget has no room for them.
        """
        if self._counts:
            return await self._keep_upstream_within_budget(delta)
        request = self._request
        if index % request.choices == 0:
            self._cached[index] = max(self._cached.get(index, 0), delta.cached_tokens)
        tokens = 0 if request.task == "transcribe" else len(delta.tokens)
        if request.beam_width > 1 and index % request.choices == 0:  # The beams that lost were computed too.
            tokens *= request.beam_width - request.choices + 1
        if self._claim_id:
            await self._ensure_reserved(
                Usage(completion_tokens=tokens, audio_seconds=math.ceil(delta.audio_seconds))
            )
        self._output_tokens += tokens
        self._audio_seconds += delta.audio_seconds
        return None

    def count_abandoned(self) -> None:
        """Do nothing: a request that is cancelled before a local model accepts it is free."""

    def close(self) -> None:
        """Record the final usage, charge the remaining tokens to the rate limits, and end the reservation."""
        usage = self.usage
        self._charge_rate(usage.spend.tokens - self._prompt_tokens)
        if usage.requests or self._claim_id:
            self._backend.record_usage(self._user, usage, self._claim_id)

    def _charge_rate(self, tokens: int) -> None:
        """Count tokens against the key's limits on tokens per minute, if it has any."""
        if self._key and tokens and self._key.has_token_rate:
            self._backend.charge(self._key, tokens)

    def _output_spend(self, tokens: int) -> Spend:
        """Return what so many output tokens take from a budget."""
        return Usage(completion_tokens=tokens).priced(self._price).spend

    async def _keep_upstream_within_budget(self, delta: Delta) -> None:
        """Extend the reservation for a remote answer, or raise if the budget is used up.

        A finished answer is already paid for, so it is always delivered.
        """
        if self._claim_id and not delta.finish:
            is_stale = time.monotonic() - self._reserved_at > _RENEWAL_S
            if is_stale or not self.usage.spend.is_within(self._reserved):
                await self._reserve(self.usage.spend, self._reserved)

    async def _ensure_reserved(self, more: Usage) -> None:
        """Extend the request's budget reservation if it does not cover its usage so far plus `more`."""
        needed = self.usage.spend.plus(more.priced(self._price).spend)
        if not needed.is_within(self._reserved):
            await self._reserve(needed)

    async def _reserve(self, needed: Spend, at_least: Spend = Spend()) -> Grant:  # noqa: B008
        """Reserve `needed` from the key's budgets, plus up to 256 more tokens for each sequence if possible.

        It asks for no less than `at_least`, but only `needed` must be granted.
        """
        request = self._request
        ahead = min(request.sampling.max_tokens or _TOKENS_AHEAD, _TOKENS_AHEAD)
        wanted = needed.plus(self._output_spend(ahead), len(request.prompts) * request.choices)
        return await self._claim(needed, Spend(*map(max, wanted, at_least)))

    async def _claim(self, needed: Spend, wanted: Spend, *, is_whole: bool = False) -> Grant:
        """Reserve from `needed` up to `wanted` of the key's budgets, and return the grant.

        With `is_whole`, it settles only for all of `wanted`, or all that is left. While other requests hold
        the budget, retry with backoff for a minute, and then raise BudgetHeld.
        """
        assert self._key
        grace = self._output_spend(GRACE_TOKENS)
        claim = Claim(self._claim_id, self.usage.spend, needed, wanted, grace, is_whole)
        deadline, pause_s = time.monotonic() + _RETRY_TIMEOUT_S, 0.02
        while True:
            try:
                grant = await self._backend.reserve(self._key, claim)
            except BudgetHeld:
                if time.monotonic() > deadline:
                    raise
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)
                # The jitter keeps waiters from retrying together.
                await asyncio.sleep(random.uniform(0.5, 1) * pause_s)
            else:
                self._reserved, self._reserved_at = grant.reserved, time.monotonic()
                return grant


class UpstreamMeter(Meter):
    """Meters a remote model. Its usage may be unknown until the end, so all is reserved up front."""

    def __init__(self, backend: Backend, key: ApiKey | None, card: ModelCard, request: Request) -> None:
        super().__init__(backend, key, card, request)
        self._card, self._upstream_account = card, _account_of_upstream(card)

    async def open(self) -> Request:
        """Admit a request to a remote model, and return it with its output capped to what its budget covers.

        Under a budget, its maximum usage is reserved first. Raise UpstreamBusy if the model's own rate limits
        for the remote server are used up.
        """
        request = await self._reserve_whole() if self._claim_id else self._request
        if self._upstream_account:
            try:
                await self._backend.admit(self._upstream_account)
            except RateLimited as error:
                raise UpstreamBusy(
                    f"{self._card.id} has had all that its file allows in a minute.",
                    headers={"retry-after": error.headers["retry-after"]},
                ) from None
        return request

    def count_abandoned(self) -> None:
        """Charge a cancelled request for its estimated prompt tokens, which the remote server has seen."""
        self._counts = TokenCounts(prompt=measure_prompts(self._request).likely)

    def _charge_rate(self, tokens: int) -> None:
        """Count tokens against the key's rate limits, and against the upstream's."""
        super()._charge_rate(tokens)
        if tokens and self._upstream_account and self._upstream_account.has_token_rate:
            self._backend.charge(self._upstream_account, tokens)

    async def _reserve_whole(self) -> Request:
        """Reserve the request's maximum usage, or all that the budget has left.

        Return the request with `affordable_tokens` set to the output length that this covers.
        """
        request, size = self._request, measure_prompts(self._request)
        sequences = len(request.prompts) * request.choices * (request.task == "generate")
        in_file = self._card.config.engine_config.generation.generate_kwargs.max_tokens
        asked = request.sampling.max_tokens or in_file or request.fallback_max_tokens
        longest = asked or min(UPSTREAM_ANSWER_TOKENS, self._card.context or UPSTREAM_ANSWER_TOKENS)
        likely, most = (Usage(prompt_tokens=tokens).priced(self._price).spend for tokens in size)
        step = self._output_spend(sequences)
        grant = await self._claim(likely.plus(step), most.plus(step, longest), is_whole=True)
        limits = (
            left // each for left, each in zip(grant.reserved.plus(likely, -1), step, strict=True) if each
        )
        affordable = min([longest, *limits])
        is_bound_by_context = not asked and affordable == self._card.context
        return replace(request, affordable_tokens=None if is_bound_by_context else affordable)


def new_meter(backend: Backend, key: ApiKey | None, card: ModelCard, request: Request) -> Meter:
    """Return the right kind of meter for a request to a local or a remote model."""
    return (UpstreamMeter if card.config.is_remote else Meter)(backend, key, card, request)


def _account_of_upstream(card: ModelCard) -> ApiKey | None:
    """Return a pseudo-key under which all routers count a remote model's rate limits, or None without any."""
    requests, tokens = card.config.remote.requests_per_minute, card.config.remote.tokens_per_minute
    if not (requests or tokens):
        return None
    digest = digest_key(f"\0{card.id}".encode())
    return ApiKey(digest=digest, requests_per_minute=requests, tokens_per_minute=tokens)
