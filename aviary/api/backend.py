"""What the API needs from whatever runs the models."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from aviary.config.service import ApiKey
from aviary.engine.request import Conversation, Delta, Prepared, Request, Tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCard:
    id: str
    created: int
    context: int | None  # Unknown while the checkpoint cannot be read.
    description: str | None
    url: str | None
    state: str
    healthy: bool


class Run(Protocol):
    """A request that a model has accepted."""

    prepared: Prepared

    def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each job's index and news until all have finished. Raises if one cannot."""

    def close(self) -> None:
        """Stop whatever is still running."""


class Backend(Protocol):
    def models(self) -> Mapping[str, ModelCard]: ...

    async def start(self, model: str, request: Request) -> Run:
        """Return once the request is validated and queued."""

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens: ...

    async def detokenize(self, model: str, tokens: Tokens) -> str: ...

    async def admit(self, key: ApiKey) -> dict[str, str]:
        """Count a request against a key's rate limits, and return the headers that report them."""

    def charge(self, key: ApiKey, tokens: int) -> None: ...
