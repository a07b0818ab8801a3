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

from aviary.api.tls import open_certificate
from aviary.cli.background import announce_ready, continue_in_background
from aviary.cli.console import Narrator, note, say
from aviary.cli.kept_logs import keep_ray_logs
from aviary.cluster.connection import PrivateCluster, check_port, join_cluster
from aviary.cluster.environment import NO_CLOUD_METADATA, prepare_process, set_defaults
from aviary.config.schema import ModelConfig
from aviary.config.service import SECRET_VARIABLES, ServiceConfig
from aviary.errors import SetupError
from aviary.kernels.select import instruction_sets
from aviary.service.control import Drain, GetStatus, StartModels
from aviary.service.models.kept import KeptModels

if TYPE_CHECKING:
    from aviary.cli.first_models import FirstModels
    from aviary.cluster.version import ModelVersion
    from aviary.deployers.embedded.server import EmbeddedServer
    from aviary.deployers.ray.control import RayControl

# Set by SIGTERM or SIGHUP. It is a flag, since Ray replaces any exception that interrupts its calls.
_terminated = False


def _terminate(*_: object) -> None:
    """Handle SIGTERM or SIGHUP as Ctrl-C, but note that requests should be drained first."""
    global _terminated
    _terminated = True
    raise KeyboardInterrupt


def _catch_signals() -> None:
    """Make SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt. An ignored SIGHUP stays ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, _terminate)


def _ignore_signals() -> None:
    """Ignore SIGINT, SIGTERM and SIGHUP, so that they cannot interrupt the cleanup."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def run_service(
    named: Sequence[ModelConfig],
    kept: KeptModels,
    settings: ServiceConfig,
    *,
    port: int,
    address: str | None,
    blocking: bool,
    drain_s: float,
    profile: Path | None,
    embedded: bool = False,
) -> None:
    """Serve the models `named` on the command line and those `kept` from the last run, until stopped.

    It runs `embedded` without Ray, on the Ray cluster at `address`, or else on a new local one. Unless
    `blocking`, the command ends once the service is ready, and leaves it running.
    """
    host, url, trace_folder = settings.host, settings.url(port), profile and profile.absolute()
    open_certificate(settings)  # A mistake in it shows before any model starts.
    if embedded:
        _refuse_cluster_settings([*named, *kept.serving.values()], settings, address)
    if settings.grpc_port == port:
        raise SetupError(f"--port and --grpc-port are both {port}. Give each its own.")
    if not address:
        check_port(host, port)
    if not address and settings.grpc_port:
        check_port(host, settings.grpc_port, "--grpc-port")
    if not instruction_sets():
        note(
            "Warning: the native kernels were not built, so CPUs use slower ones. Install g++, and reinstall."
        )
    if kept.serving:
        note(f"Bringing back {', '.join(kept.serving)}.")
    if not address and not blocking:
        continue_in_background()
    # Workers inherit this environment, and need none of these variables.
    for name in (*SECRET_VARIABLES, *settings.key_file_content.variables, *settings.telemetry):
        os.environ.pop(name, None)
    _catch_signals()
    import_module("aviary.cluster.preload")
    prepare_process()
    from aviary.cli.first_models import FirstModels

    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        if embedded:
            local = _start_embedded(FirstModels(named, kept), settings, port, trace_folder, cleanup)
            _watch_service(*local, drain_s, show_requests=blocking)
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
        from aviary.deployers.ray.control import RayControl
        from aviary.deployers.ray.shared_listener import SharedListener, sharing_listener

        if not private and RayControl.find():
            raise SetupError(
                "Aviary is already running on this cluster. Use `aviary apply` or `aviary shutdown`."
            )
        capacity = this_machine() if private else connected_cluster()
        command = (first := FirstModels(named, kept)).check(capacity)
        if private:
            note("Starting a private Ray cluster on loopback.")
            needed_next = partial(import_module, "aviary.deployers.ray.coordinator.actor")
            cleanup.enter_context(private.running(url, capacity.nodes[0], needed_next))
            cleanup.callback(keep_ray_logs, private.logs, settings.log_folder / "ray")
        _catch_signals()  # Again, since Ray has installed its own handlers.
        if private:
            listener = cleanup.enter_context(sharing_listener(host, port, private.folder))
            service = RayControl.create_behind(listener, url, trace_folder)
        elif settings.tls_cert:
            service = RayControl.create_behind(SharedListener(host, port), url, trace_folder)
        else:
            service = RayControl.create(host, port, settings.grpc_port, trace_folder)
        narrator = Narrator()
        deletion = cleanup.enter_context(ExitStack())
        if not private:
            deletion.callback(service.delete)
        _start(service, settings, first, command, narrator, url)
        stays_attached = private or blocking
        if not stays_attached or not _watch_service(service, narrator, drain_s, show_requests=blocking):
            deletion.pop_all()
        elif private:  # Its routers are about to be killed.
            _let_last_events_out(url)


def _refuse_cluster_settings(
    configs: Sequence[ModelConfig], settings: ServiceConfig, address: str | None
) -> None:
    """Raise SetupError for any flag or model setting that --embedded cannot honour without Ray."""
    from aviary.deployers.embedded.deployer import refuse_cluster_keys

    flags = {
        "--address (or RAY_ADDRESS)": address,
        "--routers": settings.routers > 1,
        "--router-nodes": settings.router_nodes,
    }
    for flag, is_given in flags.items():
        if is_given:
            raise SetupError(f"{flag} needs a Ray cluster, and --embedded runs without one. Leave one out.")
    refuse_cluster_keys(configs)


def _start_embedded(
    first: "FirstModels", settings: ServiceConfig, port: int, trace_folder: Path | None, cleanup: ExitStack
) -> tuple["EmbeddedServer", Narrator]:
    """Start the server without Ray, and load its models. Return it and the printer of replicas' states.

    Closing `cleanup` stops it.
    """
    set_defaults(NO_CLOUD_METADATA)
    from aviary.cluster.capacity import without_ray
    from aviary.deployers.embedded.server import EmbeddedServer

    command = first.check(without_ray())
    server, narrator = EmbeddedServer(settings.host, port, trace_folder), Narrator()
    cleanup.callback(server.close)
    cleanup.callback(_ignore_signals)
    _start(server, settings, first, command, narrator, settings.url(port))
    return server, narrator


def _start(
    service: "RayControl | EmbeddedServer",
    settings: ServiceConfig,
    first: "FirstModels",
    command: StartModels,
    narrator: Narrator,
    url: str,
) -> None:
    """Start the service's first models, print the welcome message, and announce that it is ready."""
    first.report(applied := service.start(settings, command, narrator))
    status = service.run(GetStatus())
    for problem in status["problems"]:
        note(f"Warning: {problem}")
    started = [version for version in command.versions if version.config.model_id in applied.outcomes]
    if started:
        say(_welcome(url, started[0], settings, needs_key=status["needs_key"]))
    else:
        say(f"\nAviary is ready at {url}/v1, with no model yet. `aviary apply` adds one.\n")
    announce_ready()


def _watch_service(
    service: "RayControl | EmbeddedServer", narrator: Narrator, drain_s: float, *, show_requests: bool
) -> bool:
    """Print replicas' state changes and the request log until the service stops or a signal comes.

    Return False if it was shut down elsewhere. After a signal, drain requests for `drain_s`, or not at all
    for Ctrl-C, and return True.
    """

    def show_lines() -> None:
        """Print the new lines of the request log, if those are shown."""
        if show_requests and (lines := service.take_lines()):
            with suppress(OSError):  # Serving goes on though nobody reads.
                say("\n".join(lines))

    try:
        while True:
            time.sleep(1)
            service.await_events()
            narrator(service.run(GetStatus()))
            show_lines()
    except SetupError:
        note("Aviary was shut down.")
        return False
    except KeyboardInterrupt:
        with suppress(OSError):  # The terminal may be gone.
            note("Stopping.")
        with suppress(SetupError):
            service.run(Drain(drain_s if _terminated else 0))
            show_lines()
        return True


def _let_last_events_out(url: str) -> None:
    """Give the HTTP routers time to send their streams' last events before they are killed.

    It waits for a health check, which queues behind those events, and then a moment more.
    """
    import httpx

    with suppress(httpx.HTTPError):  # It carries nothing, and a certificate need not name this address.
        httpx.get(f"{url}/health", timeout=10, verify=False, trust_env=False)
    time.sleep(0.3)


def _welcome(url: str, version: "ModelVersion", settings: ServiceConfig, *, needs_key: bool) -> str:
    """Return the message that says that the service is ready, with a curl example for this model."""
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
    host = url.partition("://")[2].rpartition(":")[0]
    grpc = f"JetStream's gRPC service is at {host}:{settings.grpc_port}\n" if settings.grpc_port else ""
    return (
        f"\nAviary is ready at {url}/v1\n{grpc}\n  curl {url}/v1/{route}{key} {data}\n\n"
        f"Or try it in a browser, at {url}/explorer\n"
    )
