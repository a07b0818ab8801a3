"""Counts one request's use of a model as it runs, and keeps that within its key's budgets."""

import asyncio
import math
import secrets
import time
from dataclasses import replace

from aviary.config.service import ApiKey
from aviary.engine.request import Allowance, Delta, Prepared, Request
from aviary.errors import BudgetHeld
from aviary.service.accounts.budgets import UNLIMITED, Claim, Grant
from aviary.service.accounts.usage import Spend, Usage, User
from aviary.service.backend import Backend, ModelCard

GRACE_TOKENS = 128  # The last request of a month may go so far over, and so is not cut after a word.
_AS_GOOD_AS_UNLIMITED = UNLIMITED >> 8
_TOKENS_AHEAD = 256  # Reserved at a time, for each choice.
_PATIENCE_S, _LONGEST_PAUSE_S = 60, 1  # While other requests hold the rest of a budget.


class Meter:
    """Call `open`, `count_prompt`, `count` for each delta, and at last `close`."""

    def __init__(self, backend: Backend, key: ApiKey | None, card: ModelCard, request: Request) -> None:
        self._backend, self._key, self._request = backend, key, request
        self._user, self._price = User.of(key, card.id), card.config.price
        self._claim_id = secrets.token_hex(8) if key and key.is_budgeted else ""
        self._reserved = Spend()
        self._requests = self._prompt_tokens = self._output_tokens = 0
        self._audio_seconds = 0.0
        self._cached: dict[int, int] = {}  # By prompt.

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    @property
    def usage(self) -> Usage:
        counts = self._prompt_tokens, self.cached_tokens, self._output_tokens, math.ceil(self._audio_seconds)
        return Usage(self._requests, *counts).priced(self._price)

    async def open(self) -> Request:
        """Reserve a first share of the budgets. Return the request, with the most that it may use."""
        if not self._claim_id:
            return self._request
        grant = await self._reserve(self._output_spend(GRACE_TOKENS).plus(Spend(1, 1)))
        prompt = Usage(prompt_tokens=1).priced(self._price).spend
        units = zip(grant.ceiling, prompt, self._output_spend(1), strict=True)
        allowances = (Allowance(*unit) for unit in units if unit[0] < _AS_GOOD_AS_UNLIMITED)
        return replace(self._request, allowances=tuple(allowances))

    async def count_prompt(self, prepared: Prepared) -> None:
        tokens = 0 if self._request.task == "transcribe" else prepared.prompt_tokens
        if self._claim_id:
            await self._make_room(Usage(prompt_tokens=tokens))
        self._requests, self._prompt_tokens = 1, tokens
        self._charge_rate(tokens)

    async def count(self, index: int, delta: Delta) -> None:
        """Count a delta, or raise if the budget has no room for it."""
        request = self._request
        if index % request.choices == 0:
            self._cached[index] = max(self._cached.get(index, 0), delta.cached_tokens)
        tokens = 0 if request.task == "transcribe" else len(delta.tokens)
        if request.beam_width > 1 and index % request.choices == 0:  # The beams that lost were computed too.
            tokens *= request.beam_width - request.choices + 1
        if self._claim_id:
            await self._make_room(
                Usage(completion_tokens=tokens, audio_seconds=math.ceil(delta.audio_seconds))
            )
        self._output_tokens += tokens
        self._audio_seconds += delta.audio_seconds

    def close(self) -> None:
        usage = self.usage
        self._charge_rate(usage.spend.tokens - self._prompt_tokens)
        if usage.requests or self._claim_id:
            self._backend.record_usage(self._user, usage, self._claim_id)

    def _charge_rate(self, tokens: int) -> None:
        if self._key and tokens and self._key.has_token_rate:
            self._backend.charge(self._key, tokens)

    def _output_spend(self, tokens: int) -> Spend:
        return Usage(completion_tokens=tokens).priced(self._price).spend

    async def _make_room(self, more: Usage) -> None:
        needed = self.usage.spend.plus(more.priced(self._price).spend)
        if not needed.is_within(self._reserved):
            await self._reserve(needed)

    async def _reserve(self, needed: Spend) -> Grant:
        assert self._key
        request = self._request
        ahead = min(request.sampling.max_tokens or _TOKENS_AHEAD, _TOKENS_AHEAD)
        wanted = needed.plus(self._output_spend(ahead), len(request.prompts) * request.choices)
        claim = Claim(self._claim_id, self.usage.spend, needed, wanted, self._output_spend(GRACE_TOKENS))
        deadline, pause_s = time.monotonic() + _PATIENCE_S, 0.02
        while True:
            try:
                grant = await self._backend.reserve(self._key, claim)
            except BudgetHeld:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(pause_s := min(2 * pause_s, _LONGEST_PAUSE_S))
            else:
                self._reserved = grant.reserved
                return grant
