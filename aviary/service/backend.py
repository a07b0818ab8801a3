"""What the API needs from whatever runs the models."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from aviary.config.schema import ModelConfig
from aviary.config.service import ApiKey, Directory
from aviary.engine.request import Conversation, Delta, Prepared, Request, Spans, Tokens
from aviary.service.metrics import Counters


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCard:
    id: str
    created: int
    context: int | None  # Unknown while the checkpoint cannot be read.
    description: str | None
    url: str | None
    state: str
    healthy: bool
    config: ModelConfig = field(repr=False)  # Show only its `public()`.
    max_input: int | None
    task: str | None  # "chat", "complete" or "embed".
    revision: str | None = None
    parent: str | None = None  # The model that a LoRA adapter runs on.

    def with_adapters(self) -> list["ModelCard"]:
        adapters = self.config.served_ids[1:]
        return [self, *(replace(self, id=adapter, parent=self.id) for adapter in adapters)]


class Run(Protocol):
    """A request that a model has accepted."""

    prepared: Prepared
    replica: str  # The one that accepted it, where there are several.

    def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each job's index and delta until all have finished. Raises if one cannot."""

    def close(self) -> None:
        """Stop whatever is still running."""


class Backend(Protocol):
    counters: Counters  # This process's part of the metrics and of the usage.

    @property
    def directory(self) -> Directory: ...

    def models(self) -> Mapping[str, ModelCard]:
        """Adapters are among them. The other calls take an adapter's id as well."""

    async def status(self) -> dict[str, Any]:
        """Return the `models` of `aviary status --json`."""

    async def start(self, model: str, request: Request) -> Run:
        """Return once the request is validated and queued."""

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens: ...

    async def locate_tokens(self, model: str, text: str) -> Spans: ...

    async def detokenize(self, model: str, tokens: Tokens) -> str: ...

    async def admit(self, key: ApiKey) -> dict[str, str]:
        """Count a request against a key's rate limits, and return the headers that report them."""

    def charge(self, key: ApiKey, tokens: int) -> None: ...

    async def usage(self, tenant: str, since: str, until: str) -> list[dict[str, Any]]:
        """One key's rows, by day and model."""

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        """Hold it for a while in the service's memory. None removes it."""

    async def recall(self, owner: str, name: str) -> bytes | None: ...
