"""`aviary check`."""

from collections.abc import Sequence
from typing import Any

from aviary.cli.console import note, say, say_json
from aviary.config.loader import load_models
from aviary.config.schema import ModelConfig
from aviary.machine import format_bytes


def check_files(arguments: Sequence[str], address: str | None, *, config_only: bool, as_json: bool) -> None:
    configs = load_models(arguments)
    models: dict[str, dict[str, Any]] = {config.model_id: {"config": config.public()} for config in configs}
    notes = [] if config_only else _check_fit(configs, address, models)
    if as_json:
        return say_json({"ok": True, "models": models, "notes": notes})
    for model, found in models.items():
        if config_only:
            say(f"{model}: valid")
        else:
            sizes = " + ".join(map(format_bytes, found["worker_bytes"]))
            say(f"{model}: fits. Context: {found['context']} tokens. Memory for each replica: {sizes}.")
    for line in notes:
        note(f"Note: {line}")
    return None


def _check_fit(
    configs: Sequence[ModelConfig], address: str | None, models: dict[str, dict[str, Any]]
) -> list[str]:
    from aviary.serving.connection import join_cluster
    from aviary.serving.environment import prepare_for_private_cluster

    joined, _ = join_cluster(address)
    if not joined:
        prepare_for_private_cluster()
    from aviary.serving.cluster import connected_cluster, this_machine
    from aviary.serving.preflight import check_models
    from aviary.serving.service import Service

    service = Service.find() if joined else None
    capacity = connected_cluster() if joined else this_machine()
    preflight = check_models(configs, capacity, service.releases() if service else ())
    for release in preflight.releases:
        assert release.footprint
        needs = {"context": release.footprint.limits.context, "worker_bytes": release.footprint.worker_bytes}
        models[release.config.model_id] |= needs
    return preflight.notes
