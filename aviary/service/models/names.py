"""Checks that fallbacks and aliases lead to models that can answer their requests."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from aviary.cluster.version import ModelVersion
from aviary.errors import SetupError
from aviary.service.suggestions import unknown_name_message

_PURPOSES = {
    "chat": "generates text",
    "complete": "generates text",
    "embed": "embeds",
    "rerank": "reranks",
    "transcribe": "transcribes",
}


def purposes_of(versions: Iterable[ModelVersion]) -> dict[str, str | None]:
    """Map each model's and adapter's id to a phrase for its task, such as "embeds", or None if unknown."""
    return {
        name: _PURPOSES.get(version.task or "") for version in versions for name in version.config.served_ids
    }


def check_interchangeable(subject: str, models: Collection[str], purposes: dict[str, str | None]) -> None:
    """Raise SetupError unless all the models behind one alias or fallback list exist and share a task.

    `purposes` maps each known model to its task, and `subject` begins the message.
    """
    if unknown := [model for model in models if model not in purposes]:
        raise SetupError(f"{subject}: {unknown_name_message('model', unknown[0], purposes)}")
    examples = {purpose: model for model in models if (purpose := purposes[model])}
    if len(examples) > 1:
        mixed = ", and ".join(f"{model} {purpose}" for purpose, model in examples.items())
        raise SetupError(f"{subject}: {mixed}. Name only models that do the same.")


def check_names(new: Collection[ModelVersion], staying: Collection[ModelVersion]) -> None:
    """Raise SetupError if the new versions' aliases or fallbacks name unknown models or mix tasks.

    An alias may not be a model's id either. `staying` are the other models that will be served.
    """
    purposes, members = purposes_of([*staying, *new]), defaultdict[str, list[str]](list)
    for version in (*staying, *new):
        for alias in version.config.aliases:
            members[alias].append(version.config.model_id)
    for config in (version.config for version in new):
        fallbacks = [model for name in config.fallbacks for model in members.get(name, [name])]
        check_interchangeable(f"{config.model_id}: fallbacks", [config.model_id, *fallbacks], purposes)
        for alias in config.aliases:
            if alias in purposes:
                raise SetupError(
                    f"{config.model_id}: aliases: {alias!r} is a model's own id. Choose another."
                )
            check_interchangeable(f"The alias {alias!r}", members[alias], purposes)
