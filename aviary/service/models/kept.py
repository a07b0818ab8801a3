"""A service's list of models, as the state keeps it under the service's name."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.service.documents import FIRST_FOLDER, FOLDER, MARKERS, Content, DocumentFile
from aviary.storage.store import Store
from aviary.weights.fetch import Commits

DEFAULT_NAME = "port-8000"
_PREFIX, _SUFFIX, _FIRST_VERSION = "models.", ".json", "models.json"


class KeptModels(Content):
    serving: dict[str, ModelConfig] = Field(default_factory=dict)  # The most recently applied come last.
    # Each model's previous version, for a rollback.
    before: dict[str, ModelConfig] = Field(default_factory=dict)
    # The Hub commits that each of those versions found when it was applied.
    commits: dict[str, dict[str, str]] = Field(default_factory=dict)
    commits_before: dict[str, dict[str, str]] = Field(default_factory=dict)
    # The id of each model's last apply to a running service. Other services of the same name replay it.
    apply_ids: dict[str, str] = Field(default_factory=dict)
    on_demand: bool = False
    key_file: Path | None = None

    @classmethod
    def from_first_version(cls, data: Any) -> Self:
        """Build the list from `service-v1` JSON. A model with no runner gets `torch`, its old default."""
        for config in (*data.get("serving", {}).values(), *data.get("before", {}).values()):
            config["engine_config"].setdefault("runner", "torch")
        return super().from_first_version(data)

    def with_model(self, config: ModelConfig, commits: Commits, apply_id: str | None = None) -> Self:
        """Return a copy of the model list with `config`, at the Hub `commits`, as its model's version.

        A different earlier version is kept for a rollback. A new `apply_id` tells other services that share
        the list to repeat the change.
        """
        model, kept = config.model_id, self
        old, old_commits = self.serving.get(model), self.commits.get(model, {})
        has_moved = any(commits.get(source, commit) != commit for source, commit in old_commits.items())
        if old and (has_moved or old.model_dump() != config.model_dump()):
            kept = self.changed(
                before=self.before | {model: old}, commits_before=self.commits_before | {model: old_commits}
            )
        others = {name: other for name, other in self.serving.items() if name != model}
        apply_ids = self.apply_ids | ({model: apply_id} if apply_id else {})
        return kept.changed(
            serving=others | {model: config},
            commits=self.commits | {model: dict(commits)},
            apply_ids=apply_ids,
        )

    def without(self, models: Collection[str]) -> Self:
        """Return a copy with no record of these models, their earlier versions included."""
        parts: dict[str, dict[str, Any]] = {
            "serving": self.serving,
            "before": self.before,
            "commits": self.commits,
            "commits_before": self.commits_before,
            "apply_ids": self.apply_ids,
        }
        return self.changed(
            **{
                name: {model: value for model, value in part.items() if model not in models}
                for name, part in parts.items()
            }
        )


def models_file(store: Store, service_name: str) -> DocumentFile[KeptModels]:
    """Return the accessor of the stored list of models of the service named `service_name`.

    For the default name, it falls back to the one shared list of the older `service-v1` format.
    """
    first_version = _FIRST_VERSION if service_name == DEFAULT_NAME else None
    return DocumentFile(store, f"{_PREFIX}{service_name}{_SUFFIX}", KeptModels, first_version)


def find_kept_models(store: Store, service_name: str) -> KeptModels:
    """Read the stored list of models to restore: `service_name`'s, or else the only one in `store`.

    Raise SetupError if that name has none and there are several others.
    """
    stored = {*store.names(FOLDER), *store.names(MARKERS)}
    names = {name[len(_PREFIX) : -len(_SUFFIX)] for name in stored if name.startswith(_PREFIX)}
    names |= {DEFAULT_NAME} if _FIRST_VERSION in store.names(FIRST_FOLDER) else set()
    if service_name not in names and len(names) > 1:
        raise SetupError(
            f"No model was serving as {service_name}. The state has lists for {', '.join(sorted(names))}: "
            "choose one with --port or --service-name, or name a model."
        )
    return models_file(store, min(names) if names and service_name not in names else service_name).read()
