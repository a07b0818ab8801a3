"""The model card: a served model's metadata and state, as the API sees them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from aviary.config.adapter_names import split_adapter_id
from aviary.config.schema import ModelConfig
from aviary.remote.health import Cooldown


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
    is_from_source: bool = False  # Whether it names an on-demand adapter, which may not exist.
    cooldown: Cooldown | None = None  # The cooldown of a remote model's upstream.
    size_bytes: int = 0  # The memory that one replica needs.
    family: str = ""
    abilities: tuple[str, ...] = ()  # "vision" and "thinking", where its files show them.

    @property
    def counted_as(self) -> str:
        """The model label for metrics. On-demand adapters count under their base, to bound cardinality."""
        return str(self.parent) if self.is_from_source else self.id

    def with_adapters(self) -> list["ModelCard"]:
        """Return this card, followed by one for each of the model's LoRA adapters."""
        adapters = self.config.served_ids[1:]
        return [self, *(replace(self, id=adapter, parent=self.id) for adapter in adapters)]


class ModelCards(Mapping[str, ModelCard]):
    """Models and their adapters, by id. An adapter on demand is found, but not listed."""

    def __init__(self, models: Iterable[ModelCard] = ()) -> None:
        self._listed = {card.id: card for model in models for card in model.with_adapters()}

    def __getitem__(self, name: str) -> ModelCard:
        """Return a listed card, or make one for BASE:NAME if BASE has a `lora_source`."""
        if card := self._listed.get(name):
            return card
        base = self._listed.get(split_adapter_id(name)[0])
        if not base or base.parent or not base.config.engine_config.lora_source:
            raise KeyError(name)
        return replace(base, id=name, parent=base.id, is_from_source=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)
