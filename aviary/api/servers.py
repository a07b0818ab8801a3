"""The HTTP and gRPC servers of an embedded service, and of a router that takes its own connections."""

import asyncio
import selectors
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aviary.addresses import BACKLOG, with_port
from aviary.api.health import is_probe
from aviary.api.observability.journal import RequestJournal
from aviary.api.tls import Certificate, open_certificate
from aviary.api.wire.events import UNREAD_S
from aviary.config.service import ServiceConfig

_GRACE_S = 2  # Time at shutdown for ended streams to send their last events.
_IDLE_CONNECTION_S = 90  # Longer than load balancers keep theirs.
# By default, the kernel would hold megabytes for a client that does not read, and for ever.
# Without TCP_NODELAY, which asyncio's own loop does not set on our sockets, a body waits 40 ms for its head.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_NOTSENT_LOWAT": 1 << 17, "TCP_USER_TIMEOUT": 2000 * UNREAD_S}
_QUIET_UVICORN: dict[str, Any] = {
    "log_config": None,
    "log_level": "critical",
    "access_log": False,
    "server_header": False,
    "date_header": False,
    "ws": "none",
    "backlog": BACKLOG,
    "timeout_keep_alive": _IDLE_CONNECTION_S,
}
_LAST_REQUESTS_S = 1  # Time at shutdown for requests already on their way over open connections.


class HttpServer(uvicorn.Server):
    """A server that can leave a load balancer without failing a request."""

    def __init__(self, app: ASGIApp, listener: socket.socket, **options: Any) -> None:
        """Create a server for `app` on a listening socket. `options` go to uvicorn's config."""
        super().__init__(uvicorn.Config(self._handle_request, interface="asgi3", **_QUIET_UVICORN, **options))
        self.ending = asyncio.Event()
        self._app, self._listener, self._is_leaving = app, listener, False

    async def main_loop(self) -> None:
        """Wait until `ending` is set. This replaces uvicorn's loop, which wakes ten times a second."""
        await self.ending.wait()

    async def give_notice(self, seconds: float) -> None:
        """Begin to drain for shutdown, and wait `seconds` for load balancers to notice.

        From now on, health checks get a 503, and other requests are served with `Connection: close`.
        """
        self._is_leaving = True
        await asyncio.sleep(seconds)

    async def stop_accepting(self) -> None:
        """Close the listener, and after a moment each connection once it is idle. Running requests go on.

        A proxy then tries new connections elsewhere. After `give_notice`, this does nothing.
        """
        if self._is_leaving:
            return
        self._is_leaving = True
        await self._accept_backlog()
        for server in self.servers:
            server.close()
        await self.give_notice(_LAST_REQUESTS_S)
        for connection in list(self.server_state.connections):
            connection.shutdown()  # An idle one closes now, and a busy one after its answer.

    async def _accept_backlog(self) -> None:
        """Wait until the listening socket's backlog has been accepted, since closing it would drop that.

        asyncio accepts a connection in one loop iteration and sets it up in the next, so the backlog must be
        seen empty twice in a row.
        """
        with selectors.DefaultSelector() as waiting:
            waiting.register(self._listener, selectors.EVENT_READ)
            was_empty = False
            for _ in range(BACKLOG):
                is_empty = not waiting.select(0)
                if was_empty and is_empty:
                    return
                was_empty = is_empty
                await asyncio.sleep(0)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the ASGI app. During shutdown, fail health checks and close connections after answering."""
        if not self._is_leaving or scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_as_last(message: Message) -> None:
            """Send an ASGI message, adding `Connection: close` to the response's start."""
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["connection"] = "close"
            await send(message)

        app = JSONResponse({"status": "stopping"}, 503) if is_probe(scope["path"]) else self._app
        return await app(scope, receive, send_as_last)


@asynccontextmanager
async def serving_http(
    app: ASGIApp,
    listener: socket.socket,
    certificate: Certificate | None = None,
    *,
    grace_s: int | None = _GRACE_S,
    has_lifespan: bool = True,
) -> AsyncIterator[HttpServer]:
    """Serve an ASGI app on a listening socket for the duration of the block, and yield the server.

    On exit, running requests get `grace_s` to end, or with None as long as they need.
    """
    for name in _TCP_OPTIONS.keys() & dir(socket):
        listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_OPTIONS[name])
    server = HttpServer(
        app, listener, lifespan="auto" if has_lifespan else "off", timeout_graceful_shutdown=grace_s
    )
    if certificate:
        server.config.load()
        server.config.ssl = certificate.server_context()
    running = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started and not running.done():
            await asyncio.sleep(0.01)
        if running.done():
            running.result()
        yield server
    finally:
        server.ending.set()
        await running


class _JournaledJetStream:
    """Wraps the JetStream servicer, so that each Decode call is in the request log."""

    def __init__(self, orchestrator: Any, journal: RequestJournal) -> None:
        """Wrap an `Orchestrator`. Its health checks pass through unlogged."""
        self._orchestrator, self._journal, self.HealthCheck = orchestrator, journal, orchestrator.HealthCheck

    async def Decode(self, request: bytes, context: Any) -> AsyncIterator[Any]:
        """Stream the orchestrator's responses, and log the request when it ends."""
        with self._journal.request("grpc", "Decode", dict(context.invocation_metadata())):
            async with aclosing(self._orchestrator.Decode(request, context)) as responses:
                async for response in responses:
                    yield response


@asynccontextmanager
async def serving_grpc(
    servicer: Any,
    address: str,
    max_message_bytes: int,
    certificate: Certificate | None = None,
    *,
    is_shared: bool = False,
) -> AsyncIterator[int]:
    """Serve a JetStream servicer over gRPC for the duration of the block, and yield the port.

    `is_shared` lets other processes listen on the same port.
    """
    import grpc
    from grpc_reflection.v1alpha import reflection

    from aviary.api.jetstream.stubs import SERVICE, add_to_server

    options = {
        "grpc.max_receive_message_length": max(max_message_bytes, 1 << 20),
        "grpc.so_reuseport": int(is_shared),
    }
    server = grpc.aio.server(options=list(options.items()))
    add_to_server(servicer, server)
    reflection.enable_server_reflection([SERVICE, reflection.SERVICE_NAME], server)
    if certificate:
        port = server.add_secure_port(address, certificate.grpc_credentials())
    else:
        port = server.add_insecure_port(address)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_GRACE_S)


@asynccontextmanager
async def serving_jetstream(
    backend: Any, service: ServiceConfig, journal: RequestJournal, host: str, *, is_shared: bool = False
) -> AsyncIterator[None]:
    """Serve JetStream's gRPC API for the duration of the block, if the service has a gRPC port."""
    if not service.grpc_port:
        yield
        return
    from aviary.api.jetstream.orchestrator import Orchestrator

    servicer, address = (
        _JournaledJetStream(Orchestrator(backend, service), journal),
        with_port(host, service.grpc_port),
    )
    async with serving_grpc(
        servicer, address, service.max_body_bytes, open_certificate(service), is_shared=is_shared
    ):
        yield
