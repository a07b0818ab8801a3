"""The router's Serve deployment: the protocols, with the cluster's models behind them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ray
from fastapi import APIRouter
from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from aviary.api.app import create_app
from aviary.api.observability.journal import JournalMiddleware, open_journal
from aviary.api.observability.observed import ObservedBackend
from aviary.api.servers import serving_http, serving_jetstream
from aviary.api.tls import open_certificate
from aviary.cluster import ray_private
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.health import HeldHealthCheck
from aviary.deployers.ray.router.cluster_backend import ClusterBackend
from aviary.deployers.ray.router.coordinator_client import CoordinatorClient
from aviary.deployers.ray.router.dispatch import Dispatcher
from aviary.deployers.ray.router.request_log import RequestLog
from aviary.deployers.ray.routers import notice_s
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import RouterReport, TableChange
from aviary.deployers.ray.uplink import Uplink, find_coordinator

if TYPE_CHECKING:
    from aviary.api.jetstream.orchestrator import Orchestrator


class Router(HeldHealthCheck):
    async def __init__(self, service: ServiceConfig, listener: SharedListener | None) -> None:  # type: ignore[misc]
        """Connect to the coordinator, and wait for the first routing table before serving."""
        ray_private.keep_replica_on_node_address()
        logging.getLogger("aviary").handlers = logging.getLogger("ray.serve").handlers
        context = serve.get_replica_context()
        self._service, self._listener = service, listener
        self._actor_name = str(ray.get_runtime_context().get_actor_name())
        await _open_state(service, context.app_name)
        self._uplink = Uplink(self._describe, self._adopt, hears_pulse=True)
        self._dispatcher = dispatcher = Dispatcher(CoordinatorClient(self._uplink))
        name = f"aviary-requests-{context.replica_id.unique_id}.log"
        self._log = RequestLog(ray_private.session_folder() / "logs" / name)
        self._journal = open_journal(self._log.write, service, dispatcher.counters)
        self._cluster = ClusterBackend(dispatcher)
        self._backend = ObservedBackend(self._cluster, self._journal)
        await asyncio.wait([dispatcher.changed])

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Build the HTTP app for Serve's proxy. With a listener, it is served there too."""
        app = create_app(self._backend, self._service)
        if listener := self._listener:
            direct = JournalMiddleware(app, self._journal, sends_id=True)
            app.include_router(APIRouter(lifespan=lambda _: self._answering_at(listener, direct)))
        return _BelowRoutePrefix(JournalMiddleware(app, self._journal))

    @asynccontextmanager
    async def _answering_at(self, listener: SharedListener, app: ASGIApp) -> AsyncIterator[None]:
        """Serve HTTP and gRPC directly on the shared listener. Serve's own timeout bounds the shutdown."""
        certificate = open_certificate(self._service)
        async with (
            serving_http(app, listener.open(), certificate, grace_s=None, has_lifespan=False) as server,
            serving_jetstream(self._backend, self._service, self._journal, listener.host, is_shared=True),
        ):
            yield
            await server.give_notice(notice_s(self._service))

    def __del__(self) -> None:
        """Send a last report with any unreported usage, and close the journal."""
        if hasattr(self, "_backend"):  # Serve calls this after a failed start too.
            self._uplink.report()
            self._journal.close()

    async def Decode(self, request: bytes, grpc_context: Any) -> AsyncIterator[Any]:
        """Stream the responses to JetStream's Decode call, which Serve's gRPC proxy has passed on."""
        metadata = dict(grpc_context.invocation_metadata()) | {"x-request-id": ray_private.request_id()}
        with self._journal.request("grpc", "Decode", metadata):
            async with aclosing(self._jetstream.Decode(request, grpc_context)) as responses:  # type: ignore[type-var]
                async for response in responses:
                    yield response

    async def HealthCheck(self, request: bytes, grpc_context: Any) -> Any:
        """Answer JetStream's HealthCheck call, which Serve's gRPC proxy has passed on."""
        return await self._jetstream.HealthCheck(request, grpc_context)

    @cached_property
    def _jetstream(self) -> "Orchestrator":
        """The JetStream service, which is imported and created at its first use."""
        from aviary.api.jetstream.orchestrator import Orchestrator  # It claims JetStream's protobuf names.

        return Orchestrator(self._backend, self._service)

    def _describe(self) -> RouterReport:
        """Return this router's report, and reset the counters, log lines and usage that it carries."""
        dispatcher = self._dispatcher
        requests = dict(dispatcher.requests)
        return RouterReport(
            dispatcher.table.revision,
            requests,
            dispatcher.counters.take(),
            self._log.take(),
            self._actor_name,
            *self._cluster.take_usage(),
            {
                model: queue.size
                for (model, background), queue in dispatcher.waiting.items()
                if queue.size and not background
            },
            self._cluster.upstreams.reports(),
        )

    def _adopt(self, change: TableChange) -> None:
        """Apply a change of the routing table, and acknowledge it with a report."""
        self._dispatcher.update(change)
        self._cluster.close_old_upstreams()
        self._uplink.report()


async def _open_state(settings: ServiceConfig, app: str) -> None:
    """Have the coordinator load the service's stored state, and activate the Serve app's API keys.

    Raise if that fails, or if this node cannot see the head's state folder.
    """
    coordinator, node_id = find_coordinator(), ray.get_runtime_context().get_node_id()
    for method, argument in ((coordinator.check_router_node, node_id), (coordinator.open_state, app)):
        if error := await method.options(max_task_retries=-1).remote(settings, argument):
            raise error


class _BelowRoutePrefix:
    """ASGI middleware that strips Serve's route prefix, since the gate's rules expect bare paths."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app with the route prefix removed from the request's path."""
        if prefix := scope.get("root_path"):
            path = scope["path"].removeprefix(prefix) or "/"
            scope = {**scope, "path": path, "root_path": "", "app_root_path": prefix}
        await self._app(scope, receive, send)
