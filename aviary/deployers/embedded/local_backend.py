"""The API's backend over engine clients of this process."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from aviary.config.service import ApiKey, Directory
from aviary.engine.request import Conversation, Request, Spans, Tokens
from aviary.errors import AviaryError, ModelNotFound, Unavailable
from aviary.service.administration import Administration
from aviary.service.backend import ModelCard, Run
from aviary.service.held_answers import HeldAnswers
from aviary.service.metrics import FAILOVERS, Counters, Series
from aviary.service.rate_limits import RateLimiter
from aviary.service.status import (
    add_gauges,
    count_changes,
    describe_model,
    is_healthy,
    model_card,
)
from aviary.workers.admission import Admission
from aviary.workers.client import EngineClient
from aviary.workers.messages import Detokenize, Locate, Query, Tokenize
from aviary.workers.reports import ReplicaReport
from aviary.workers.resuming import ClientRun
from aviary.workers.worker import Site


class LocalReplica:
    """One version of a model, and its unfinished runs."""

    def __init__(self, client: EngineClient) -> None:
        self.client, self.config = client, client.version.config
        self.runs: set[ClientRun] = set()
        self.waiting = Admission()  # For workers. The client's own bound begins once they are ready.
        self.created = int(time.time())
        self.id = secrets.token_hex(4)
        self._counted = self.report()

    def report(self) -> ReplicaReport:
        return self.client.report(self.id, Site().node)

    def count(self, counters: Counters) -> None:
        """Add what has happened since the last call."""
        before, self._counted = self._counted, self.report()
        count_changes(counters, self.config.model_id, before, self._counted)

    async def drain(self, timeout_s: float | None, error: AviaryError) -> None:
        """Wait for the runs, and end with `error` those that outlast the wait."""
        limit = self.config.deployment_config.graceful_shutdown_timeout_s
        with suppress(TimeoutError):
            async with asyncio.timeout(limit if timeout_s is None else min(limit, timeout_s)):
                while self.runs:
                    await asyncio.wait([run.task for run in self.runs])
        for run in self.runs:
            run.fail(error)
        if self.runs:
            await asyncio.wait([run.task for run in self.runs], timeout=2)


class LocalBackend:
    def __init__(self) -> None:
        self.replicas: dict[str, LocalReplica] = {}  # By model id. New requests go to these.
        self.passing: set[LocalReplica] = set()  # Versions that are starting or draining.
        self.counters = Counters()
        self.is_closing = False
        self._limiter, self._memory = RateLimiter(), HeldAnswers()
        self.administration = Administration(lambda: [replica.config for replica in self.replicas.values()])
        self._carded: list[object] = []
        self._cards: dict[str, ModelCard] = {}

    @property
    def directory(self) -> Directory:
        return self.administration.directory

    def models(self) -> Mapping[str, ModelCard]:
        carded: list[object] = [
            self.is_closing,
            *((each, each.client.changes) for each in self.replicas.values()),
        ]
        if carded != self._carded:
            cards = map(self._card, self.replicas.values())
            self._carded, self._cards = (
                carded,
                {each.id: each for card in cards for each in card.with_adapters()},
            )
        return self._cards

    async def status(self) -> dict[str, Any]:
        return {
            model: describe_model(
                replica.client.version,
                self._state(replica),
                [replica.report()],
                self._passing(model),
                replica.waiting.size,
            )
            for model, replica in self.replicas.items()
        }

    async def totals(self) -> dict[Series, float]:
        self.count()
        totals = Counters()
        totals.merge(self.counters.values)
        for model, replica in self.replicas.items():
            reports = [replica.report(), *self._passing(model)]
            add_gauges(totals, model, reports, healthy=self._card(replica).healthy)
        return totals.take()

    def count(self) -> None:
        """An engine's counts end with it, so call this now and then."""
        for replica in (*self.replicas.values(), *self.passing):
            replica.count(self.counters)
        self.administration.add_usage(self.counters.take_usage())

    async def start(self, model: str, request: Request) -> Run:
        replica = self._find(model)
        request = request if model == replica.config.model_id else replace(request, adapter=model)
        is_waiting = replica.client.state != "ready" and not request.background
        with replica.waiting.hold(
            request.tenant, int(is_waiting), replica.client.bounds if is_waiting else None
        ):
            await (run := self._begin(replica, request)).accepted()
        return run

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens:
        return tuple(
            await self._begin(self._find(model), Tokenize(prompt, add_special_tokens, model)).answer()
        )

    async def locate_tokens(self, model: str, text: str) -> Spans:
        return tuple(await self._begin(self._find(model), Locate(text)).answer())

    async def detokenize(self, model: str, tokens: Tokens) -> str:
        return str(await self._begin(self._find(model), Detokenize(tokens)).answer())

    async def admit(self, key: ApiKey) -> dict[str, str]:
        self.administration.add_usage(self.counters.take_usage())
        self.administration.check_budget(key)
        return self._limiter.admit(key, time.monotonic())

    async def usage(self, tenant: str, since: str, until: str) -> list[dict[str, Any]]:
        self.count()
        return await self.administration.usage(tenant, since, until)

    def charge(self, key: ApiKey, tokens: int) -> None:
        self._limiter.charge(key, tokens, time.monotonic())

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        self._memory.put(owner, name, content, time.monotonic())

    async def recall(self, owner: str, name: str) -> bytes | None:
        return self._memory.get(owner, name, time.monotonic())

    def _find(self, model: str) -> LocalReplica:
        if self.is_closing:
            raise Unavailable("The service is shutting down.")
        for replica in self.replicas.values():
            if model in replica.config.served_ids:
                return replica
        raise ModelNotFound(f"The model {model!r} has been removed.", param="model")

    def _begin(self, replica: LocalReplica, work: Request | Query) -> ClientRun:
        run = ClientRun(replica.client, work, partial(self.counters.add, FAILOVERS, replica.config.model_id))
        replica.runs.add(run)
        run.task.add_done_callback(lambda _: replica.runs.discard(run))
        return run

    def _state(self, replica: LocalReplica) -> str:
        state = replica.client.state
        return "stopping" if self.is_closing else "idle" if state == "parked" else state

    def _passing(self, model: str) -> list[ReplicaReport]:
        return [replica.report() for replica in self.passing if replica.config.model_id == model]

    def _card(self, replica: LocalReplica) -> ModelCard:
        client, state = replica.client, self._state(replica)
        loaded = [client.limits] if client.limits else []
        return model_card(
            client.version, replica.created, state, loaded, healthy=is_healthy(client.version, state)
        )
