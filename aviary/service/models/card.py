"""What the API knows of a model."""

from dataclasses import dataclass, field, replace

from aviary.config.schema import ModelConfig
from aviary.remote.health import Rest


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
    rest: Rest | None = None  # Of a remote model's upstream.
    size_bytes: int = 0  # Of one replica.
    family: str = ""
    abilities: tuple[str, ...] = ()  # "vision" and "thinking", where its files show them.

    def with_adapters(self) -> list["ModelCard"]:
        adapters = self.config.served_ids[1:]
        return [self, *(replace(self, id=adapter, parent=self.id) for adapter in adapters)]
