"""`aviary run`."""

import json
import os
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from aviary.addresses import is_loopback, url_of
from aviary.cli.background import announce_ready, continue_in_background
from aviary.cli.console import Narrator, note, say
from aviary.cluster.connection import PrivateCluster, check_port, join_cluster
from aviary.cluster.environment import NO_CLOUD_METADATA, prepare_process, set_defaults
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.errors import SetupError
from aviary.kernels.select import instruction_sets

if TYPE_CHECKING:
    from aviary.cluster.version import ModelVersion
    from aviary.deployers.embedded.service import EmbeddedService
    from aviary.deployers.ray.coordinator.service import Service

# By SIGTERM or SIGHUP. An exception's class could not say so: Ray replaces one that interrupts its calls.
_terminated = False


def _terminate(*_: object) -> None:
    global _terminated
    _terminated = True
    raise KeyboardInterrupt


def _catch_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, _terminate)


def _ignore_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def run_service(
    configs: Sequence[ModelConfig],
    settings: ServiceConfig,
    *,
    host: str,
    port: int,
    address: str | None,
    blocking: bool,
    drain_s: float,
    profile: Path | None,
    embedded: bool = False,
    on_demand: bool = False,
) -> None:
    trace_folder = profile and profile.absolute()
    if embedded:
        _refuse_cluster_settings(configs, settings, address)
    if settings.grpc_port == port:
        raise SetupError(f"--port and --grpc-port are both {port}. Give each its own.")
    if not address:
        check_port(host, port)
    if not address and settings.grpc_port:
        check_port(host, settings.grpc_port, "--grpc-port")
    _warn(host, settings)
    if not address and not blocking:
        continue_in_background()
    for name in ("AVIARY_API_KEY", "AVIARY_API_KEYS", *settings.telemetry):  # Workers need none.
        os.environ.pop(name, None)
    _catch_signals()
    import_module("aviary.cluster.preload")
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        if embedded:
            local = _start_embedded(configs, settings, (host, port), trace_folder, cleanup, on_demand)
            _attend(*local, drain_s, show_requests=blocking)
            return
        private = None if address else PrivateCluster()
        if private:
            cleanup.callback(private.close)
            cleanup.callback(_ignore_signals)
        elif not join_cluster(address)[0]:
            raise SetupError(
                "No Ray cluster is running on this machine. Leave out --address for a private one."
            )
        from aviary.cluster.nodes import connected_cluster, this_machine
        from aviary.cluster.preflight import check_models
        from aviary.deployers.ray.coordinator.service import Service
        from aviary.deployers.ray.shared_listener import sharing_listener

        if not private and Service.find():
            raise SetupError(
                "Aviary is already running on this cluster. Use `aviary apply` or `aviary shutdown`."
            )
        capacity = this_machine() if private else connected_cluster()
        preflight = check_models(configs, capacity, strict=False)
        for line in preflight.notes:
            note(f"Note: {line}")
        if private:
            note("Starting a private Ray cluster on loopback.")
            needed_next = partial(import_module, "aviary.deployers.ray.coordinator.actor")
            cleanup.enter_context(private.running(url_of(host, port), capacity.nodes[0], needed_next))
        _catch_signals()  # Ray has put in its own.
        if private:
            listener = cleanup.enter_context(sharing_listener(host, port, private.folder))
            service = Service.create_behind(listener, trace_folder)
        else:
            service = Service.create(host, port, settings.grpc_port, trace_folder)
        narrator = Narrator()
        deletion = cleanup.enter_context(ExitStack())
        if not private:
            deletion.callback(service.delete)
        _start(service, settings, preflight.versions, narrator, url_of(host, port), on_demand)
        if not (private or blocking) or not _attend(service, narrator, drain_s, show_requests=blocking):
            deletion.pop_all()
        elif private:  # Its routers are about to be killed.
            _let_last_events_out(url_of(host, port))


def _refuse_cluster_settings(
    configs: Sequence[ModelConfig], settings: ServiceConfig, address: str | None
) -> None:
    from aviary.deployers.embedded.models import refuse_cluster_keys

    for flag, is_given in {"--address (or RAY_ADDRESS)": address, "--routers": settings.routers > 1}.items():
        if is_given:
            raise SetupError(f"{flag} needs a Ray cluster, and --embedded runs without one. Leave one out.")
    refuse_cluster_keys(configs)


def _start_embedded(
    configs: Sequence[ModelConfig],
    settings: ServiceConfig,
    place: tuple[str, int],
    trace_folder: Path | None,
    cleanup: ExitStack,
    on_demand: bool,
) -> tuple["EmbeddedService", Narrator]:
    prepare_process()
    set_defaults(NO_CLOUD_METADATA)
    from aviary.cluster.capacity import without_ray
    from aviary.cluster.preflight import check_models
    from aviary.deployers.embedded.service import EmbeddedService

    preflight = check_models(configs, without_ray())
    for line in preflight.notes:
        note(f"Note: {line}")
    service, narrator = EmbeddedService(*place, trace_folder), Narrator()
    cleanup.callback(service.close)
    cleanup.callback(_ignore_signals)
    _start(service, settings, preflight.versions, narrator, url_of(*place), on_demand)
    return service, narrator


def _start(
    service: "Service | EmbeddedService",
    settings: ServiceConfig,
    versions: Sequence["ModelVersion"],
    narrator: Narrator,
    url: str,
    on_demand: bool,
) -> None:
    service.start(settings, versions, narrator)
    service.administer("keep_models", on_demand)
    say(
        _welcome(url, versions[0], settings, needs_key=bool(settings.keys or service.administer("list_keys")))
    )
    announce_ready()


def _attend(
    service: "Service | EmbeddedService", narrator: Narrator, drain_s: float, *, show_requests: bool
) -> bool:
    """Stay until told to stop. Returns whether the service is still there."""

    def show_lines() -> None:
        if show_requests and (lines := service.take_lines()):
            with suppress(OSError):  # Serving goes on though nobody reads.
                say("\n".join(lines))

    try:
        while True:
            time.sleep(1)
            service.await_events()
            narrator(service.status())
            show_lines()
    except SetupError:
        note("Aviary was shut down.")
        return False
    except KeyboardInterrupt:
        with suppress(OSError):  # The terminal may be gone.
            note("Stopping.")
        with suppress(SetupError):
            service.drain(drain_s if _terminated else 0)
            show_lines()
        return True


def _let_last_events_out(url: str) -> None:
    """A request that comes back has been through a router, behind the streams' last events."""
    import urllib3

    with suppress(urllib3.exceptions.HTTPError):
        urllib3.request("GET", f"{url}/health", timeout=10, retries=False)
    time.sleep(0.3)


def _warn(host: str, settings: ServiceConfig) -> None:
    if not instruction_sets():
        note(
            "Warning: the native kernels were not built, so CPUs use slower ones. Install g++, and reinstall."
        )
    if not is_loopback(host) and not settings.keys:
        note(f"Warning: anyone who can reach {host} can use the models. Set AVIARY_API_KEY or --api-keys.")


def _welcome(url: str, version: "ModelVersion", settings: ServiceConfig, *, needs_key: bool) -> str:
    route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    if version.embeds:
        route, body = "embeddings", {"input": "Hello!"}
    elif version.footprint and version.footprint.task == "rerank":
        route, body = "rerank", {"query": "Who hunts at night?", "documents": ["Wrens sing.", "Owls hunt."]}
    elif version.footprint and version.footprint.task == "complete":
        route, body = "completions", {"prompt": "Once upon a time"}
    key = ' -H "Authorization: Bearer $AVIARY_API_KEY"' if needs_key else ""
    data = "-d " + shlex.quote(json.dumps({"model": version.config.model_id} | body))
    if version.footprint and version.footprint.task == "transcribe":
        route, data = (
            "audio/transcriptions",
            f"-F {shlex.quote(f'model={version.config.model_id}')} -F file=@speech.mp3",
        )
    host = url.removeprefix("http://").rpartition(":")[0]
    grpc = f"JetStream's gRPC service is at {host}:{settings.grpc_port}\n" if settings.grpc_port else ""
    return (
        f"\nAviary is ready at {url}/v1\n{grpc}\n  curl {url}/v1/{route}{key} {data}\n\n"
        f"Or try it in a browser, at {url}/explorer\n"
    )
