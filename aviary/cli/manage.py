"""`aviary apply`, `remove`, `status` and `shutdown`."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from aviary.cli.console import Narrator, note, say, say_json, say_table
from aviary.cluster.connection import join_cluster
from aviary.cluster.environment import NO_CLOUD_METADATA, prepare_process, set_defaults
from aviary.cluster.records import ServiceRecord, find_record
from aviary.config.loader import load_models
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.machine import format_bytes

if TYPE_CHECKING:
    from aviary.cluster.preflight import Preflight
    from aviary.deployers.embedded.control import RemoteService
    from aviary.deployers.ray.coordinator.service import Service


def find_service(address: str | None) -> tuple["Service | RemoteService", ServiceRecord | None]:
    if (record := find_record(address)) and record.is_embedded:
        from aviary.deployers.embedded.control import RemoteService

        return RemoteService(record), record
    joined, record = join_cluster(address)
    from aviary.deployers.ray.coordinator.service import Service

    if not joined or not (service := Service.find()):
        raise SetupError(
            "Aviary is not running here. Start it with `aviary run`, or name its cluster with --address."
        )
    return service, record


def check_for_embedded(configs: Sequence[ModelConfig], record: ServiceRecord) -> "Preflight":
    prepare_process()
    set_defaults(NO_CLOUD_METADATA)
    from aviary.cluster.capacity import without_ray
    from aviary.cluster.placement import total, worker_bundles
    from aviary.cluster.preflight import check_models
    from aviary.deployers.embedded.control import RemoteService
    from aviary.deployers.embedded.models import refuse_cluster_keys

    refuse_cluster_keys(configs)
    running = RemoteService(record).versions()
    # What is free now leaves out what the running models hold, and they are counted again.
    capacity, bundles = (
        without_ray(),
        [
            b
            for each in running
            if each.demand().replicas
            for b in worker_bundles(each.config, each.footprint)
        ],
    )
    capacity.nodes[0]["memory"] += total(bundles).get("memory", 0)
    return check_models(configs, capacity, running)


def apply_models(arguments: Sequence[str], address: str | None, *, force: bool) -> None:
    configs = load_models(arguments)
    service, record = find_service(address)
    if _is_on_demand(service):
        configs = [config.as_on_demand() for config in configs]
    _apply(service, record, configs, force=force)


def _is_on_demand(service: "Service | RemoteService") -> bool:
    with suppress(SetupError):  # A Serve app's routers have yet to start.
        return bool(service.administer("is_on_demand"))
    return False


def roll_back(model: str, address: str | None) -> None:
    service, record = find_service(address)
    _apply(service, record, [service.administer("version_before", model)], force=False)


def _apply(
    service: "Service | RemoteService",
    record: ServiceRecord | None,
    configs: Sequence[ModelConfig],
    *,
    force: bool,
) -> None:
    if record and record.is_embedded:
        preflight = check_for_embedded(configs, record)
    else:
        from aviary.cluster.nodes import connected_cluster
        from aviary.cluster.preflight import check_models

        preflight = check_models(configs, connected_cluster(), service.versions())
    for line in preflight.notes:
        note(f"Note: {line}")
    narrator = Narrator(known=service.status())
    for version in preflight.versions:
        say(f"{version.config.model_id}: {service.apply(version, force=force, watch=narrator)}")


def remove_models(models: Sequence[str], address: str | None) -> None:
    service, _ = find_service(address)
    known = service.status()["models"]
    for model in sorted(
        dict.fromkeys(models), key=known.__contains__
    ):  # A misspelling comes first, and stops it.
        service.remove(model)
        say(f"{model}: removed")


def shut_down(address: str | None, drain_s: float | None) -> None:
    service, record = find_service(address)
    service.drain(drain_s)
    service.delete()
    service.leave()
    while record and record.is_alive():  # A private cluster's owner now ends it.
        time.sleep(0.1)
    say("Aviary has stopped.")


def show_status(address: str | None, *, as_json: bool) -> None:
    service, record = find_service(address)
    status = service.status() | ({"logs": record.logs} if record and record.logs else {})
    if as_json:
        say_json(status)
    else:
        _print_table(status)


def _print_table(status: dict[str, Any]) -> None:
    headings = ("Model", "State", "Running", "Queued", "Rank", "PID", "Node", "Kernels", "Weights")
    table: list[list[object]] = []
    details = [f"The app {app} has yet to start: {cause}" for app, cause in status.get("delays", {}).items()]
    for model, description in status["models"].items():
        replicas = description["replicas"] + description["rollover_replicas"]
        rows: list[list[object]] = [] if replicas else [[model, description["state"]]]
        for replica in replicas:
            state = "idle" if description["state"] == "idle" else replica["state"]
            head = [model, state, replica["load"]["running"], replica["load"]["queued"]]
            tails = [
                [
                    each["rank"],
                    each["pid"],
                    each["node"][:8],
                    each["kernels"],
                    format_bytes(each["weight_bytes"]),
                ]
                for each in replica["workers"]
            ]
            rows += [(head if rank == 0 else [""] * 4) + tail for rank, tail in enumerate(tails or [[]])]
            details += [f"{model}: {replica['detail']}"] if replica["detail"] else []
        table += rows
        checkpoint, revision = description.get("checkpoint"), description.get("revision")
        details += [f"{model} is {checkpoint}" + f" at {revision}" * bool(revision)] * bool(checkpoint)
    say(f"Serving at {status['url']}" + (f", with logs in {status['logs']}" if "logs" in status else ""))
    say_table(headings, table)
    for line in details:
        say(line)
