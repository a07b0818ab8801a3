"""The interface between the HTTP API and whatever runs the models."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, Protocol

from aviary.config.service import ApiKey, Directory
from aviary.engine.request import Conversation, Delta, Prepared, Request, Spans, TokenCounts, Tokens
from aviary.service.accounts.budgets import Claim, Grant
from aviary.service.accounts.usage import Usage, User
from aviary.service.control import Command, Result
from aviary.service.metrics import Counters, Series
from aviary.service.models.card import ModelCard as ModelCard


class Run(Protocol):
    """A request that a model has accepted."""

    prepared: Prepared
    replica: str  # The replica that accepted it, where there are several.

    @property
    def counts(self) -> TokenCounts | None:
        """A remote model's token counts so far. None for a local run, whose deltas carry them."""

    def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each sequence's index and new output until all have finished, or raise the error."""

    def close(self) -> None:
        """Abort the request's unfinished sequences."""


class Backend(Protocol):
    counters: Counters  # This process's part of the metrics.

    @property
    def directory(self) -> Directory:
        """The API keys and aliases in force."""

    def models(self) -> Mapping[str, ModelCard]:
        """Return the metadata and state of each model and LoRA adapter by id.

        The other methods take either kind of id.
        """

    async def status(self) -> dict[str, Any]:
        """Return each model's state, load and replicas by id, as in `aviary status --json`."""

    async def control(self, command: Command[Result], actor: str = "") -> Result:
        """Run an admin command in the service. `actor` is who asked for it, if it changes anything."""

    async def totals(self) -> Mapping[Series, float]:
        """Return the whole service's metrics."""

    async def start(self, model: str, request: Request) -> Run:
        """Submit a request to a model, and return once it is validated and queued."""

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens: ...

    async def locate_tokens(self, model: str, text: str) -> Spans:
        """Tokenize a text, and return each token with its start and end offsets."""

    async def detokenize(self, model: str, tokens: Tokens) -> str: ...

    async def keep_loaded(self, model: str, seconds: float | None) -> None:
        """Load a model, and keep an on-demand one loaded until it has been idle for `seconds`.

        The model's configured idle delay is both the upper limit and the value for None.
        """

    async def admit(self, key: ApiKey) -> dict[str, str]:
        """Count a request against a key's rate limits, and return the x-ratelimit headers.

        Raise RateLimited if a rate limit or a monthly budget is used up.
        """

    def charge(self, key: ApiKey, tokens: int) -> None:
        """Count tokens against a key's rate limits."""

    async def reserve(self, key: ApiKey, claim: Claim) -> Grant:
        """Reserve tokens and cost for a request from a key's monthly budgets, or raise BudgetSpent."""

    def record_usage(self, user: User, usage: Usage, claim_id: str) -> None:
        """Record a finished request's tokens and cost, and release its budget reservation `claim_id`."""

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        """Cache API response data under `name` in the caller `owner`'s namespace, in memory for an hour.

        A `content` of None deletes the entry.
        """

    async def recall(self, owner: str, name: str) -> bytes | None:
        """Return the API response data cached for `owner` under `name`, or None if missing or expired."""
