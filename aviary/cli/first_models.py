"""The models that a service starts with: those that the command names, and those that its state kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aviary.cli.console import note
from aviary.cluster.capacity import Capacity
from aviary.cluster.preflight import Preflight, check_models
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.service.control import StartModels
from aviary.service.models.kept import KeptModels
from aviary.service.models.models import Applied
from aviary.service.models.names import check_names
from aviary.weights.fetch import Commits


@dataclass(frozen=True, slots=True)
class FirstModels:
    """The models to start with: those named on the command line, and those restored from the state.

    A named model that cannot start fails the command. A restored one does not block the others.
    """

    named: Sequence[ModelConfig]
    kept: KeptModels  # Its `serving` holds the models to restore.

    @property
    def configs(self) -> list[ModelConfig]:
        """The configs of the named models, and then of the restored ones."""
        return [*self.named, *self.kept.serving.values()]

    def check(self, capacity: Capacity) -> StartModels:
        """Check that the models fit `capacity`, print the notes, and return the command that starts them.

        A named model that does not fit raises SetupError. A restored one goes on demand, or is left out.
        """
        commits = {model: self.kept.commits.get(model, {}) for model in self.kept.serving}
        try:
            preflight = check_models(self.configs, capacity, (), commits, strict=False)
            checked = preflight.versions
        except SetupError:
            if not self.kept.serving:
                raise
            preflight = check_models(self.named, capacity, strict=False)
            checked = list(preflight.versions)
            for config in reversed(self.kept.serving.values()):  # The most recently applied get room first.
                _add_restored(config, capacity, preflight, commits)
            if not preflight.versions:
                raise
        check_names(preflight.versions[: len(self.named)], preflight.versions[len(self.named) :])
        for line in dict.fromkeys(preflight.notes):
            note(f"Note: {line}")
        serving = self.kept.serving | {version.config.model_id: version.config for version in checked}
        return StartModels(tuple(preflight.versions), self.kept.changed(serving=serving))

    def report(self, applied: Applied) -> None:
        """Raise if a named model or every model failed to start. Otherwise print the errors and warnings."""
        has_failed = any(config.model_id in applied.errors for config in self.named)
        if has_failed or (applied.errors and not applied.outcomes):
            applied.raise_failure()
        for line in (*applied.errors.values(), *applied.notes):
            note(f"Note: {line}")
        if applied.unsaved:
            note(f"Warning: the list of models could not be kept. {applied.unsaved}")
        if applied.unlisted:
            note(
                f"Note: the state also keeps {', '.join(applied.unlisted)}. `aviary run` with no model "
                "starts them all, and `aviary remove` takes one off the list."
            )


def _add_restored(
    config: ModelConfig, capacity: Capacity, preflight: Preflight, commits: Mapping[str, Commits]
) -> None:
    """Add a restored model to `preflight`: as it is if it fits, or else on demand, or else only a note.

    On demand, its requests get the cause if it still cannot start.
    """
    try:
        found = check_models([config], capacity, preflight.versions, commits, strict=False)
    except SetupError as error:
        try:
            found = check_models([config.as_on_demand()], capacity, preflight.versions, commits, strict=False)
        except SetupError:
            return preflight.notes.append(f"{config.model_id} is left out. {error}")
        found.notes[:] = [f"{config.model_id} is tried again at its first request. {error}"]
    preflight.versions.extend(found.versions)
    return preflight.notes.extend(found.notes)
