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
        """The models' configs: those named on the command line, then those restored from the last run."""
        return [*self.named, *self.kept.serving.values()]

    def check(self, capacity: Capacity) -> StartModels:
        """Check that the startup models fit `capacity`, print any notes, and return the start command.

        A model named on the command line that does not fit raises SetupError. One restored from the last run
        is loaded on demand instead, or left out.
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
        """Print the startup's errors and warnings. Raise if a command-line model, or every model, failed."""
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
    """Add a model from the last run to the startup plan `preflight`, on demand if it does not fit now.

    If it fails the check on demand too, it is left out, with a note that says why.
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
