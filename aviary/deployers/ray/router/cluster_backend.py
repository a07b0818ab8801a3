"""The API's backend in a router: the cluster's models."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError

from aviary.config.service import ApiKey, Directory, ServiceConfig
from aviary.deployers.ray.router.dispatch import Dispatcher
from aviary.deployers.ray.router.run import RoutedRun
from aviary.engine.request import Conversation, Request, Spans, Tokens
from aviary.errors import AviaryError, BudgetSpent, Unavailable
from aviary.service.backend import ModelCard
from aviary.service.metrics import Series
from aviary.service.rate_limits import RateLimiter
from aviary.workers.messages import Detokenize, Locate, Query, Tokenize

_COORDINATOR_WAIT_S = 2


async def _ask(call: Awaitable[Any], subject: str) -> Any:
    try:
        return await call
    except RayError:
        raise Unavailable(f"{subject} cannot be read just now.", headers={"retry-after": "1"}) from None


class ClusterBackend:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._coordinator = dispatcher.coordinator
        self._limiter = RateLimiter()  # It follows the coordinator's, and stands in while that restarts.
        self.counters = dispatcher.counters

    @property
    def directory(self) -> Directory:
        return self._dispatcher.table.directory

    async def open_state(self, service: ServiceConfig) -> None:
        opening = self._coordinator.open_state.options(max_task_retries=-1)
        if error := await opening.remote(service.state_location, False, service.on_demand_gb):
            raise error

    def models(self) -> Mapping[str, ModelCard]:
        return self._dispatcher.cards

    async def status(self) -> dict[str, Any]:
        return dict((await _ask(self._coordinator.status.remote(), "The status"))["models"])

    async def totals(self) -> dict[Series, float]:
        return dict(await _ask(self._coordinator.totals.remote(), "The metrics"))

    def _deployed_as(self, model: str) -> str:
        card = None if model in self._dispatcher.table.routes else self.models().get(model)
        return (card and card.parent) or model

    async def start(self, model: str, request: Request) -> RoutedRun:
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

    async def _query(self, model: str, query: Query) -> Any:
        return await RoutedRun(self._dispatcher, self._deployed_as(model), query).answer()

    async def admit(self, key: ApiKey) -> dict[str, str]:
        verdict: dict[str, str] | AviaryError
        try:
            verdict = await asyncio.wait_for(self._coordinator.admit.remote(key), _COORDINATOR_WAIT_S)
        except (RayError, TimeoutError):
            return self._limiter.admit(key, time.monotonic())
        headers: dict[str, str] = verdict.headers if isinstance(verdict, AviaryError) else verdict
        if not isinstance(verdict, BudgetSpent):
            self._limiter.follow(key, headers, time.monotonic())
        if isinstance(verdict, AviaryError):
            raise verdict
        return headers

    async def usage(self, tenant: str, since: str, until: str) -> list[dict[str, Any]]:
        rows = await _ask(self._coordinator.administer.remote("usage", tenant, since, until), "The usage")
        if isinstance(rows, AviaryError):
            raise rows
        return list(rows)

    def charge(self, key: ApiKey, tokens: int) -> None:
        self._limiter.charge(key, tokens, time.monotonic())
        self._coordinator.charge.remote(key, tokens)

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        with suppress(RayError, TimeoutError):  # An answer is not held up while the coordinator restarts.
            await asyncio.wait_for(
                self._coordinator.remember.remote(owner, name, content), _COORDINATOR_WAIT_S
            )

    async def recall(self, owner: str, name: str) -> bytes | None:
        content: bytes | None = await _ask(self._coordinator.recall.remote(owner, name), "Earlier responses")
        return content
