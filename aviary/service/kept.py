"""The keys, aliases and models of a service, as they lie in its state: service-v1/NAME.json."""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from aviary.config.schema import ModelConfig
from aviary.config.service import ApiKey
from aviary.storage.store import Damaged, Store


class _Kept(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")
    NAME: ClassVar[str]

    @classmethod
    def read(cls, store: Store) -> Self:
        try:
            return cls.model_validate_json(store.read(cls.NAME) or "{}")
        except ValidationError:
            raise Damaged(cls.NAME) from None

    def write(self, store: Store) -> None:
        store.write(self.NAME, self.model_dump_json(exclude_unset=True, indent=1).encode())


class KeptKey(ApiKey):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    created: str
    revoked: str | None = None


class KeptKeys(_Kept):
    NAME = "service-v1/keys.json"
    keys: tuple[KeptKey, ...] = ()


class KeptAliases(_Kept):
    NAME = "service-v1/aliases.json"
    aliases: dict[str, dict[str, float]] = Field(default_factory=dict)


class KeptModels(_Kept):
    NAME = "service-v1/models.json"
    serving: dict[str, ModelConfig] = Field(default_factory=dict)
    before: dict[str, ModelConfig] = Field(default_factory=dict)  # For a rollback.
    on_demand: bool = False

    def with_model(self, config: ModelConfig) -> Self:
        model, before = config.model_id, dict(self.before)
        if (old := self.serving.get(model)) and old.model_dump() != config.model_dump():
            before[model] = old
        return self.model_copy(update={"serving": self.serving | {model: config}, "before": before})

    def with_only(self, models: set[str]) -> Self:
        parts = {"serving": self.serving, "before": self.before}
        return self.model_copy(
            update={
                name: {model: each for model, each in part.items() if model in models}
                for name, part in parts.items()
            }
        )
