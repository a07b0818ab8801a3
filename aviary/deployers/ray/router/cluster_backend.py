"""The API's `Backend` in a Ray router, which reaches the models across the cluster."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from aviary.config.service import ApiKey, Directory
from aviary.deployers.ray.router.coordinator_client import CoordinatorAway
from aviary.deployers.ray.router.dispatch import Dispatcher
from aviary.deployers.ray.router.run import RoutedRun
from aviary.deployers.ray.router.stand_in import StandInAccounts
from aviary.engine.request import Conversation, Request, Spans, Tokens
from aviary.errors import AviaryError, RateLimited, Unavailable
from aviary.remote.upstreams import Upstreams
from aviary.service.accounts.budgets import Claim, Grant
from aviary.service.accounts.usage import Usage, User
from aviary.service.backend import ModelCard, Run
from aviary.service.control import Command, GetStatus, Result
from aviary.service.metrics import Series
from aviary.service.models.table import why_runs_end
from aviary.workers.messages import Detokenize, KeepLoaded, Locate, Query, Tokenize


class ClusterBackend:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._coordinator = dispatcher, dispatcher.coordinator
        self._stand_in = StandInAccounts(dispatcher.table)
        self._usage: dict[User, Usage] = {}  # This and the ended claims accumulate until the next report.
        self._ended_claims: list[str] = []
        self.counters, self.upstreams = dispatcher.counters, Upstreams(self._coordinator.report_now)

    @property
    def directory(self) -> Directory:
        """The API keys and aliases in force, from the routing table."""
        return self._dispatcher.table.directory

    def models(self) -> Mapping[str, ModelCard]:
        """Return the metadata and state of each model and LoRA adapter by id, from the routing table."""
        return self._dispatcher.cards

    async def status(self) -> dict[str, Any]:
        """Ask the coordinator for each model's state, load and replicas, as in `aviary status --json`."""
        return dict((await self.control(GetStatus()))["models"])

    async def control(self, command: Command[Result], actor: str = "") -> Result:
        """Run an admin command in the coordinator, on behalf of `actor`."""
        outcome = await self._coordinator.ask(lambda coordinator: coordinator.run.remote(command, actor))
        if isinstance(outcome, AviaryError):
            raise outcome
        return cast(Result, outcome)

    async def totals(self) -> dict[Series, float]:
        """Ask the coordinator for the whole service's metrics."""
        return dict(await self._coordinator.ask(lambda coordinator: coordinator.totals.remote()))

    def _deployed_as(self, model: str) -> str:
        """Return the id of the model that serves a name: an adapter's base, or else the name itself."""
        card = None if model in self._dispatcher.table.routes else self.models().get(model)
        return (card and card.parent) or model

    def close_old_upstreams(self) -> None:
        """Close the connections of remote models that have left the routing table, failing their requests."""
        table = self._dispatcher.table

        def why(model: str) -> AviaryError:
            """Return the error for a model's requests that outlast their deployment."""
            return why_runs_end(model, is_closing=table.closing, is_listed=model in table.routes)

        self.upstreams.keep_only(table.apps, why)

    async def start(self, model: str, request: Request) -> Run:
        """Route a request to a replica or a remote server, and return its run once it is accepted."""
        table = self._dispatcher.table
        if (route := table.routes.get(model)) and (card := route.card).config.is_remote:
            if table.closing:
                raise Unavailable("The service is shutting down.")
            return await self.upstreams.start(
                route.app, card.config, route.upstream_key, request, card.cooldown
            )
        base = self._deployed_as(model)
        run = RoutedRun(self._dispatcher, base, request if base == model else replace(request, adapter=model))
        await run.accepted()
        return run

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens:
        return tuple(await self._query(model, Tokenize(prompt, add_special_tokens, model)))

    async def locate_tokens(self, model: str, text: str) -> Spans:
        """Tokenize a text, and return each token with its start and end offsets."""
        return tuple((token, start, stop) for token, start, stop in await self._query(model, Locate(text)))

    async def detokenize(self, model: str, tokens: Tokens) -> str:
        return str(await self._query(model, Detokenize(tokens)))

    async def keep_loaded(self, model: str, seconds: float | None) -> None:
        """Load a model, and keep an on-demand one loaded until it has been idle for `seconds`.

        The model's configured idle delay is both the upper limit and the value for None.
        """
        await self._query(model, KeepLoaded(seconds))

    async def _query(self, model: str, query: Query) -> Any:
        """Send a tokenizer or keep-loaded query to one of a model's replicas, and return the answer."""
        return await RoutedRun(self._dispatcher, self._deployed_as(model), query).answer()

    async def admit(self, key: ApiKey) -> dict[str, str]:
        """Count a request against a key's limits, and return the x-ratelimit headers or raise RateLimited.

        The coordinator decides, or while it is away, this router's own copy of the limits.
        """
        verdict: dict[str, str] | AviaryError
        try:
            verdict = await self._coordinator.ask_quickly(lambda coordinator: coordinator.admit.remote(key))
        except CoordinatorAway:
            return self._stand_in.admit(key)
        headers: dict[str, str] = verdict.headers if isinstance(verdict, AviaryError) else verdict
        if type(verdict) in (dict, RateLimited):
            self._stand_in.rate_limiter.follow(key, headers, time.monotonic())
        if isinstance(verdict, AviaryError):
            raise verdict
        return headers

    async def reserve(self, key: ApiKey, claim: Claim) -> Grant:
        """Reserve tokens and cost for a request from a key's monthly budgets, or raise BudgetSpent.

        The coordinator decides. While it is unreachable, this router reserves from its own share.
        """
        verdict: Grant | AviaryError
        try:
            verdict = await self._coordinator.ask_quickly(
                lambda coordinator: coordinator.reserve.remote(key, claim)
            )
        except CoordinatorAway:
            return self._stand_in.reserve(key, claim)
        if isinstance(verdict, AviaryError):
            raise verdict
        return Grant(*verdict)

    def record_usage(self, user: User, usage: Usage, claim_id: str) -> None:
        """Queue a finished request's tokens and cost for this router's next report to the coordinator.

        If it had a budget reservation, `claim_id`, the report is sent at once, to release that.
        """
        self._usage[user] = self._usage.get(user, Usage()).plus(usage)
        if claim_id:  # Other requests may be waiting for what it had reserved.
            self._stand_in.record_usage(user, usage, claim_id)
            self._ended_claims.append(claim_id)
            self._coordinator.report_now()

    def take_usage(self) -> tuple[dict[User, Usage], tuple[str, ...]]:
        """Return and clear the unreported usage, and the ids of the budget reservations that have ended.

        While the coordinator is unresponsive, return nothing and keep them, since a report could be lost.
        """
        if not self._coordinator.is_responsive:
            return {}, ()
        taken = self._usage, tuple(self._ended_claims)
        self._usage, self._ended_claims = {}, []
        return taken

    def charge(self, key: ApiKey, tokens: int) -> None:
        """Count tokens against a key's rate limits, here and at the coordinator."""
        self._stand_in.rate_limiter.charge(key, tokens, time.monotonic())
        self._coordinator.tell(lambda coordinator: coordinator.charge.remote(key, tokens))

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        """Cache API response data under `name` in the caller `owner`'s namespace, in the coordinator.

        A `content` of None deletes the entry. If the coordinator is unreachable, nothing is cached or raised.
        """
        with suppress(CoordinatorAway):  # An answer is not held up meanwhile.
            await self._coordinator.ask_quickly(
                lambda coordinator: coordinator.remember.remote(owner, name, content)
            )

    async def recall(self, owner: str, name: str) -> bytes | None:
        """Return the API response data that the coordinator caches for `owner` under `name`, or None."""
        content: bytes | None = await self._coordinator.ask(
            lambda coordinator: coordinator.recall.remote(owner, name)
        )
        return content
