"""Starts a service on Ray, and sends it commands. The process must have joined its cluster."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayError

from aviary.addresses import url_of
from aviary.cluster import ray_private
from aviary.cluster.version import ModelVersion
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import ROUTER_APP, Owner
from aviary.deployers.ray.uplink import COORDINATOR_NAME, NAMESPACE, find_coordinator
from aviary.errors import AviaryError, SetupError
from aviary.service.control import Command, Drain, GetStatus, Result, StartModels, Watcher, local_actor
from aviary.service.models.models import Applied

_POLL_S = 0.5
_JETSTREAM = "aviary.backend.add_jetstream"


def _start_coordinator(url: str, trace_folder: Path | None, *, get_if_exists: bool = False) -> Any:
    """Create the detached coordinator actor on the head node, and return its handle."""
    from aviary.deployers.ray.coordinator.actor import Coordinator

    actor_class: Any = ray.remote(Coordinator)
    return actor_class.options(
        name=COORDINATOR_NAME,
        namespace=NAMESPACE,
        lifetime="detached",
        num_cpus=0,
        resources=ray_private.HEAD_NODE,
        max_restarts=-1,
        get_if_exists=get_if_exists,
    ).remote(url, trace_folder)


class RayControl:
    def __init__(self, coordinator: Any, listener: SharedListener | None = None) -> None:
        """Wrap the coordinator's actor. With a `listener`, routers take connections themselves."""
        self._coordinator, self._listener = coordinator, listener
        self._events_seen = 0

    @classmethod
    def find(cls) -> "RayControl | None":
        """Connect to the cluster's coordinator. Return None if Aviary is not running there."""
        with suppress(ValueError):
            return cls(find_coordinator())
        return None

    @classmethod
    def for_serve(cls) -> "RayControl":
        """Connect to the coordinator, starting it if necessary. Serve must already be running."""
        listening = ray_private.serve_http_address()
        assert listening
        return cls(_start_coordinator(url_of(*listening), None, get_if_exists=True))

    @classmethod
    def create_behind(cls, listener: SharedListener, url: str, trace_folder: Path | None) -> "RayControl":
        """Start the coordinator, and Serve without proxies if it is not running. Return a client for them.

        The routers, which `start` deploys, will take connections on `listener` themselves, as on a private
        cluster or with TLS.
        """
        from ray import serve

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        running = None if listener.keeper else ray_private.serve_http_address()
        if running and running[1] == listener.port and ray_private.serve_has_proxies():
            raise SetupError(
                f"Serve's proxy has port {listener.port} on this cluster, and no TLS. Choose another --port, "
                "or run `serve shutdown` first."
            )
        coordinator = _start_coordinator(url, trace_folder)
        if not running:
            serve.start("Disabled", logging_config={"enable_access_log": False})
        return cls(coordinator, listener)

    @classmethod
    def create(cls, host: str, port: int, grpc_port: int | None, trace_folder: Path | None) -> "RayControl":
        """Start the coordinator, and Serve with its proxies if it is not running. Return a client for them.

        Raise SetupError if a running Serve has another host or port, or if the ports cannot be bound.
        """
        from ray import serve

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        if (listening := ray_private.serve_http_address()) and not ray_private.serve_has_proxies():
            return cls.create_behind(SharedListener(host, port), url_of(host, port), trace_folder)
        if listening and listening != (host, port):
            raise SetupError(
                f"Serve already listens on {listening[0]}:{listening[1]} on this cluster. "
                f"Use --host {listening[0]} --port {listening[1]}."
            )
        if listening and grpc_port and ray_private.serve_grpc_port(_JETSTREAM) != grpc_port:
            raise SetupError(
                f"Serve is already running on this cluster, without JetStream on port {grpc_port}, and "
                "cannot add it. Leave out --grpc-port, or run `serve shutdown` first."
            )
        coordinator = _start_coordinator(url_of(host, port), trace_folder)
        try:
            if not listening:
                http, quiet = {"host": host, "port": port}, {"enable_access_log": False}
                grpc = ray_private.grpc_options(host, grpc_port, _JETSTREAM) if grpc_port else None
                serve.start("EveryNode", http_options=http, grpc_options=grpc, logging_config=quiet)
        except BaseException as error:
            ray.kill(coordinator)
            if not isinstance(error, Exception):
                raise
            serve.shutdown()
            raise SetupError(
                f"Serve could not listen on {host}:{port}{f' and {grpc_port}' if grpc_port else ''}. "
                f"Choose another --port{', --grpc-port' if grpc_port else ''} or --host, "
                "or try again if the nodes were too busy to start its proxies."
            ) from None
        return cls(coordinator)

    def start(self, settings: ServiceConfig, command: StartModels, watch: Watcher) -> Applied:
        """Open the state, start the routers and first models, and pass `watch` the status meanwhile."""
        self.open_state(settings, ROUTER_APP)
        routers = self._coordinator.start_routers.remote(settings, self._listener)
        applied, note = self._await([self._coordinator.run.remote(command, local_actor()), routers], watch)
        applied.notes += [note] if note else []
        return cast(Applied, applied)

    def open_state(self, settings: ServiceConfig, owner: str | None) -> None:
        """Have the coordinator load the service's stored keys, aliases and usage, if it has not yet.

        With a Serve app's name as `owner`, the API keys in `settings` are activated too.
        """
        self._await([self._coordinator.open_state.options(max_task_retries=-1).remote(settings, owner)])

    def run(self, command: Command[Result]) -> Result:
        """Run an admin command in the coordinator, and return its result or raise its error.

        A read-only command is retried if the coordinator restarts.
        """
        method = self._coordinator.run.options(max_task_retries=-1 if command.IS_QUERY else 0)
        return cast(Result, self._await([method.remote(command, local_actor())])[0])

    def shut_down(self, drain_s: float | None) -> None:
        """Let requests finish for up to `drain_s` seconds, remove the service, and disconnect from Ray."""
        self.run(Drain(drain_s))
        self.delete()
        ray.shutdown()  # Ray ends a process whose cluster goes away under it.

    def enter(self, owner: Owner, build: str) -> list[ModelVersion] | None:
        """Register a router's Serve app, and return the running models that stay whatever that app lists.

        Return None if the app's revision `build` has been applied already.
        """
        call = self._coordinator.enter.options(max_task_retries=-1).remote(owner, build)
        staying: list[ModelVersion] | None = self._await([call])[0]
        return staying

    def declare(self, owner: Owner, build: str, versions: Sequence[ModelVersion]) -> None:
        """Deploy the models that the Serve app `owner` lists, and remove those that it has dropped.

        `build` identifies the app's revision, which is applied only once.
        """
        self._await([self._coordinator.declare.remote(owner, build, versions)])

    def defer_start(self, owner: Owner, cause: str) -> bool:
        """Record why a Serve app cannot start, and return whether to retry it."""
        return bool(self._await([self._coordinator.defer_start.remote(owner, cause)])[0])

    def await_events(self) -> None:
        """Long-poll until there are new log lines or a replica's state changes."""
        call = self._coordinator.await_events.options(max_task_retries=-1).remote(self._events_seen)
        [self._events_seen] = self._await([call])

    def take_lines(self) -> list[str]:
        """Return the requests' log lines since the last call."""
        return list(self._await([self._coordinator.take_lines.options(max_task_retries=-1).remote()])[0])

    def delete(self) -> None:
        """Delete Aviary's Serve apps without draining, and kill the coordinator. Other apps stay."""
        self._await([self._coordinator.delete_apps.remote()])
        ray.kill(self._coordinator)

    def _await(self, calls: list[Any], watch: Watcher | None = None) -> list[Any]:
        """Wait for actor calls, and return their results or raise the first error.

        `watch` is given the service's status meanwhile.
        """
        try:
            pending = calls
            while pending:
                done, pending = ray.wait(pending, timeout=_POLL_S)
                for result in ray.get(done):
                    if isinstance(result, AviaryError):
                        raise result
                if watch:
                    watch(self.run(GetStatus()))
            return list(ray.get(calls))
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise SetupError(f"The service's coordinator did not finish: {reason}") from None
