"""The HTTP and gRPC servers of an embedded service, and of a router that takes its own connections."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from aviary.addresses import BACKLOG, with_port
from aviary.api.observability.journal import RequestJournal
from aviary.api.wire.events import UNREAD_S
from aviary.config.service import ServiceConfig

_GRACE_S = 2  # For the last events of streams that have been ended.
_IDLE_CONNECTION_S = 90  # Longer than load balancers keep theirs.
# Left to itself, the system would hold megabytes for a client that does not read, and for ever.
# Without TCP_NODELAY, which asyncio's own loop does not set on our sockets, a body waits 40 ms for its head.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_NOTSENT_LOWAT": 1 << 17, "TCP_USER_TIMEOUT": 2000 * UNREAD_S}


class _Server(uvicorn.Server):
    """uvicorn's own wakes ten times a second, to see whether to end and to renew the Date header."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.ending = asyncio.Event()

    async def main_loop(self) -> None:
        await self.ending.wait()


@asynccontextmanager
async def serving_http(
    app: ASGIApp, listener: socket.socket, *, grace_s: int | None = _GRACE_S, has_lifespan: bool = True
) -> AsyncIterator[None]:
    for name in _TCP_OPTIONS.keys() & dir(socket):
        listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_OPTIONS[name])
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="critical",
        access_log=False,
        server_header=False,
        ws="none",
        date_header=False,
        backlog=BACKLOG,
        lifespan="auto" if has_lifespan else "off",
        timeout_keep_alive=_IDLE_CONNECTION_S,
        timeout_graceful_shutdown=grace_s,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started and not running.done():
            await asyncio.sleep(0.01)
        if running.done():
            running.result()
        yield
    finally:
        server.ending.set()
        await running


class _JournaledJetStream:
    def __init__(self, orchestrator: Any, journal: RequestJournal) -> None:
        self._orchestrator, self._journal, self.HealthCheck = orchestrator, journal, orchestrator.HealthCheck

    async def Decode(self, request: bytes, context: Any) -> AsyncIterator[Any]:
        with self._journal.request("grpc", "Decode", dict(context.invocation_metadata())):
            async with aclosing(self._orchestrator.Decode(request, context)) as responses:
                async for response in responses:
                    yield response


@asynccontextmanager
async def serving_grpc(
    servicer: Any, address: str, most_bytes: int, *, is_shared: bool = False
) -> AsyncIterator[int]:
    """Yields the port."""
    import grpc
    from grpc_reflection.v1alpha import reflection

    from aviary.api.jetstream.stubs import SERVICE, add_to_server

    options = {
        "grpc.max_receive_message_length": max(most_bytes, 1 << 20),
        "grpc.so_reuseport": int(is_shared),
    }
    server = grpc.aio.server(options=list(options.items()))
    add_to_server(servicer, server)
    reflection.enable_server_reflection([SERVICE, reflection.SERVICE_NAME], server)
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
    """If the service has a port for it."""
    if not service.grpc_port:
        yield
        return
    from aviary.api.jetstream.orchestrator import Orchestrator

    servicer, address = (
        _JournaledJetStream(Orchestrator(backend, service), journal),
        with_port(host, service.grpc_port),
    )
    async with serving_grpc(servicer, address, service.max_body_bytes, is_shared=is_shared):
        yield
