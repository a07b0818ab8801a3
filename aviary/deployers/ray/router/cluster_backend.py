"""The API's backend in a router: the cluster's models."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from ray.exceptions import RayError

from aviary.config.service import ApiKey, Directory, ServiceConfig
from aviary.deployers.ray.router.dispatch import Dispatcher
from aviary.deployers.ray.router.run import RoutedRun
from aviary.engine.request import Conversation, Request, Spans, Tokens
from aviary.errors import AviaryError, RateLimited, Unavailable
from aviary.remote.upstreams import Upstreams
from aviary.service.accounts.budgets import Claim, Grant, least
from aviary.service.accounts.rate_limits import RateLimiter
from aviary.service.accounts.usage import Spend, Usage, User
from aviary.service.backend import ModelCard, Run
from aviary.service.control import Command, GetStatus, Result
from aviary.service.metrics import Series
from aviary.service.models.table import why_runs_end
from aviary.workers.messages import Detokenize, KeepLoaded, Locate, Query, Tokenize

_COORDINATOR_WAIT_S = 2
_RESTARTING = "The service's coordinator is restarting. Try again shortly."


async def _ask(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RayError:
        raise Unavailable(_RESTARTING, headers={"retry-after": "1"}) from None


class ClusterBackend:
    def __init__(
        self, dispatcher: Dispatcher, settings: ServiceConfig, report_now: Callable[[], None]
    ) -> None:
        self._dispatcher, self._settings, self._report_now = dispatcher, settings, report_now
        self._coordinator = dispatcher.coordinator
        self._limiter = RateLimiter()  # It follows the coordinator's, and stands in while that restarts.
        self._budget_shares: dict[str, Spend] = {}  # By tenant: what this router may spend meanwhile.
        self._usage: dict[User, Usage] = {}  # Since the last report, as are the claims.
        self._ended_claims: list[str] = []
        self.counters, self.upstreams = dispatcher.counters, Upstreams(report_now)

    @property
    def directory(self) -> Directory:
        return self._dispatcher.table.directory

    async def open_state(self, app: str) -> None:
        opening = self._coordinator.open_state.options(max_task_retries=-1)
        if error := await opening.remote(self._settings, app):
            raise error

    def models(self) -> Mapping[str, ModelCard]:
        return self._dispatcher.cards

    async def status(self) -> dict[str, Any]:
        return dict((await self.control(GetStatus()))["models"])

    async def control(self, command: Command[Result], actor: str = "") -> Result:
        outcome = await _ask(self._coordinator.run.remote(command, actor))
        if isinstance(outcome, AviaryError):
            raise outcome
        return cast(Result, outcome)

    async def totals(self) -> dict[Series, float]:
        return dict(await _ask(self._coordinator.totals.remote()))

    def _deployed_as(self, model: str) -> str:
        card = None if model in self._dispatcher.table.routes else self.models().get(model)
        return (card and card.parent) or model

    def close_old_upstreams(self) -> None:
        """Close the upstreams of deployments that have left the table, and end their unfinished runs."""
        table = self._dispatcher.table

        def why(model: str) -> AviaryError:
            return why_runs_end(model, is_closing=table.closing, is_listed=model in table.routes)

        self.upstreams.keep_only(table.apps, why)

    async def start(self, model: str, request: Request) -> Run:
        table = self._dispatcher.table
        if (route := table.routes.get(model)) and (card := route.card).config.is_remote:
            if table.closing:
                raise Unavailable("The service is shutting down.")
            return await self.upstreams.start(route.app, card.config, route.upstream_key, request, card.rest)
        base = self._deployed_as(model)
        run = RoutedRun(self._dispatcher, base, request if base == model else replace(request, adapter=model))
        await run.accepted()
        return run

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens:
        return tuple(await self._query(model, Tokenize(prompt, add_special_tokens, model)))

    async def locate_tokens(self, model: str, text: str) -> Spans:
        return tuple((token, start, stop) for token, start, stop in await self._query(model, Locate(text)))

    async def detokenize(self, model: str, tokens: Tokens) -> str:
        return str(await self._query(model, Detokenize(tokens)))

    async def keep_loaded(self, model: str, seconds: float | None) -> None:
        await self._query(model, KeepLoaded(seconds))

    async def _query(self, model: str, query: Query) -> Any:
        return await RoutedRun(self._dispatcher, self._deployed_as(model), query).answer()

    async def admit(self, key: ApiKey) -> dict[str, str]:
        verdict: dict[str, str] | AviaryError
        try:
            verdict = await asyncio.wait_for(self._coordinator.admit.remote(key), _COORDINATOR_WAIT_S)
        except (RayError, TimeoutError):
            return self._limiter.admit(key, time.monotonic())
        headers: dict[str, str] = verdict.headers if isinstance(verdict, AviaryError) else verdict
        if type(verdict) in (dict, RateLimited):
            self._limiter.follow(key, headers, time.monotonic())
        if isinstance(verdict, AviaryError):
            raise verdict
        return headers

    async def reserve(self, key: ApiKey, claim: Claim) -> Grant:
        verdict: Grant | AviaryError
        try:
            verdict = await asyncio.wait_for(
                self._coordinator.reserve.remote(key, claim), _COORDINATOR_WAIT_S
            )
        except (RayError, TimeoutError):
            return self._reserve_from_share(key, claim)
        if isinstance(verdict, AviaryError):
            self._budget_shares.pop(key.tenant, None)
            raise verdict
        left = verdict.ceiling.plus(verdict.reserved, -1)
        self._budget_shares[key.tenant] = Spend(*(amount // self._settings.routers for amount in left))
        return Grant(*verdict)

    def _reserve_from_share(self, key: ApiKey, claim: Claim) -> Grant:
        """Without the coordinator, spend no more than this router's share of what the key last had left."""
        ceiling = claim.used.plus(self._budget_shares.get(key.tenant, Spend()))
        if not claim.needed.is_within(ceiling):
            raise Unavailable(_RESTARTING, headers={"retry-after": "1"})
        reserved = least(claim.wanted, ceiling)
        self._budget_shares[key.tenant] = ceiling.plus(reserved, -1)
        return Grant(reserved, ceiling)

    def record_usage(self, user: User, usage: Usage, claim_id: str) -> None:
        self._usage[user] = self._usage.get(user, Usage()).plus(usage)
        if claim_id:  # Other requests may be waiting for what it had reserved.
            self._ended_claims.append(claim_id)
            self._report_now()

    def take_usage(self) -> tuple[dict[User, Usage], tuple[str, ...]]:
        """Return the usage and the ended claims that the coordinator has yet to hear of."""
        taken = self._usage, tuple(self._ended_claims)
        self._usage, self._ended_claims = {}, []
        return taken

    def charge(self, key: ApiKey, tokens: int) -> None:
        self._limiter.charge(key, tokens, time.monotonic())
        self._coordinator.charge.remote(key, tokens)

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        with suppress(RayError, TimeoutError):  # An answer is not held up while the coordinator restarts.
            await asyncio.wait_for(
                self._coordinator.remember.remote(owner, name, content), _COORDINATOR_WAIT_S
            )

    async def recall(self, owner: str, name: str) -> bytes | None:
        content: bytes | None = await _ask(self._coordinator.recall.remote(owner, name))
        return content
