"""The API's `Backend` for a service that runs in the same process."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from aviary.config.service import ApiKey, Directory
from aviary.deployers.embedded.deployer import EmbeddedDeployer
from aviary.engine.request import Conversation, Request, Spans, Tokens
from aviary.errors import ModelNotFound, Unavailable, WeightsGone
from aviary.service.accounts.budgets import Claim, Grant
from aviary.service.accounts.usage import Usage, User
from aviary.service.backend import ModelCard, Run
from aviary.service.control import Command, Result
from aviary.service.core import Service
from aviary.service.metrics import FAILOVERS, Series
from aviary.service.models.card import ModelCards
from aviary.workers.client import EngineClient
from aviary.workers.messages import Detokenize, KeepLoaded, Locate, Query, Tokenize
from aviary.workers.resuming import ClientRun


class LocalBackend:
    def __init__(self, service: Service, deployer: EmbeddedDeployer) -> None:
        self.service, self.deployer, self.counters = service, deployer, service.counters
        self._cards_key: list[object] = []  # The state from which the cached cards were built.
        self._cards = ModelCards()

    @classmethod
    def around(cls, client: EngineClient) -> Self:
        """Make a backend that serves one engine client that the caller owns, with no API keys or storage."""
        backend = cls(service := Service(), EmbeddedDeployer(service))
        backend.deployer.serve(client)
        return backend

    @property
    def directory(self) -> Directory:
        """The API keys and aliases in force."""
        return self.service.directory

    def models(self) -> Mapping[str, ModelCard]:
        """Return the metadata and state of each model and LoRA adapter by id, cached until a change."""
        deployer, table = self.deployer, self.deployer.table
        cards_key = [deployer.changed, *(replica.client.changes for replica in deployer.replicas.values())]
        if cards_key != self._cards_key:
            self._cards_key = cards_key
            self._cards = ModelCards(map(table.card, table.entries))
        return self._cards

    async def status(self) -> dict[str, Any]:
        """Return each model's state, load and replicas by id, as in `aviary status --json`."""
        return self.deployer.table.describe(self.deployer.waiting())

    async def control(self, command: Command[Result], actor: str = "") -> Result:
        """Run an admin command in the service, on behalf of `actor`."""
        return await command.send_to(self.service, actor)

    async def totals(self) -> Mapping[Series, float]:
        """Return the whole service's metrics."""
        return await self.service.totals()

    async def start(self, model: str, request: Request) -> Run:
        """Submit a request to a local or remote model, and return its run once it is accepted."""
        card = self._card(model)
        if card.config.is_remote:
            version, deployment, _ = self.deployer.table.entries[model]
            return await self.deployer.upstreams.start(deployment, card.config, version.upstream_key, request)
        base, settings = card.parent or card.id, card.config.deployment_config
        request = replace(request, adapter=model) if card.parent else request
        # The engine client's own bound begins once its workers are ready.
        is_waiting = card.state != "ready" and not request.background
        with self.deployer.admissions[base].hold(
            request.tenant, int(is_waiting), settings if is_waiting else None
        ):
            await (run := await self._begin(model, request)).accepted()
        return run

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens:
        return tuple(await self._ask(model, Tokenize(prompt, add_special_tokens, model)))

    async def locate_tokens(self, model: str, text: str) -> Spans:
        """Tokenize a text, and return each token with its start and end offsets."""
        return tuple(await self._ask(model, Locate(text)))

    async def detokenize(self, model: str, tokens: Tokens) -> str:
        return str(await self._ask(model, Detokenize(tokens)))

    async def keep_loaded(self, model: str, seconds: float | None) -> None:
        """Load a model, and keep an on-demand one loaded until it has been idle for `seconds`.

        The model's configured idle delay is both the upper limit and the value for None.
        """
        await self._ask(model, KeepLoaded(seconds))

    async def admit(self, key: ApiKey) -> dict[str, str]:
        """Count a request against a key's limits, and return the x-ratelimit headers or raise RateLimited."""
        return self.service.accounts.admit(key)

    def charge(self, key: ApiKey, tokens: int) -> None:
        """Count tokens against a key's rate limits."""
        self.service.accounts.rate_limiter.charge(key, tokens, time.monotonic())

    async def reserve(self, key: ApiKey, claim: Claim) -> Grant:
        """Reserve tokens and cost for a request from a key's monthly budgets, or raise BudgetSpent."""
        return self.service.accounts.budgets.reserve(key, claim)

    def record_usage(self, user: User, usage: Usage, claim_id: str) -> None:
        """Record a finished request's tokens and cost, and release its budget reservation `claim_id`."""
        self.service.record_usage(user, usage)
        self.service.release_claim(claim_id)

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        """Cache API response data under `name` in the caller `owner`'s namespace, in memory for an hour.

        A `content` of None deletes the entry.
        """
        self.service.held_answers.put(owner, name, content, time.monotonic())

    async def recall(self, owner: str, name: str) -> bytes | None:
        """Return the API response data cached for `owner` under `name`, or None if missing or expired."""
        return self.service.held_answers.get(owner, name, time.monotonic())

    def _card(self, model: str) -> ModelCard:
        """Return a model's card. Raise if it has been removed, or the service is shutting down."""
        if self.deployer.table.is_closing:
            raise Unavailable("The service is shutting down.")
        if not (card := self.models().get(model)):
            raise ModelNotFound(f"The model {model!r} has been removed.", param="model")
        return card

    async def _ask(self, model: str, query: Query) -> Any:
        """Send a tokenizer or keep-loaded query to a model's replica, and return the answer."""
        return await (await self._begin(model, query)).answer()

    async def _begin(self, model: str, work: Request | Query) -> ClientRun:
        """Submit a request or a query to a model's replica, and return the handle to its output.

        While the old version is stopped to make room for a new one, wait up to `worker_wait_timeout_s`.
        """
        card = self._card(model)
        base, patience_s = card.parent or card.id, card.config.deployment_config.worker_wait_timeout_s
        deadline = asyncio.get_running_loop().time() + patience_s
        while not (deployment := self.deployer.table.entries[base].deployment):
            try:
                async with asyncio.timeout_at(deadline):
                    await self.deployer.changed.wait()
            except TimeoutError:
                raise Unavailable(f"No worker of {base} was ready within {patience_s:g} s.") from None
            self._card(model)
        if deployment not in self.deployer.replicas:
            raise WeightsGone(f"{base} is now a remote model. Send the request again.")
        return self.deployer.replicas[deployment].begin(work, partial(self.counters.add, FAILOVERS, base))
