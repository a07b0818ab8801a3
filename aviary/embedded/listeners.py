"""The HTTP and gRPC servers of an embedded service."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from aviary.addresses import with_port
from aviary.api.app import create_app
from aviary.api.observability.journal import JournalMiddleware, RequestJournal, open_journal
from aviary.api.observability.observed import ObservedBackend
from aviary.config.service import ServiceConfig
from aviary.workers.backend import LocalBackend

_GRACE_S = 2  # For the last events of streams that have been ended.
_IDLE_CONNECTION_S = 90  # Longer than load balancers keep theirs.


@asynccontextmanager
async def serving_http(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="critical",
        access_log=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=_IDLE_CONNECTION_S,
        timeout_graceful_shutdown=_GRACE_S,
    )
    server = uvicorn.Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started and not running.done():
            await asyncio.sleep(0.01)
        if running.done():
            running.result()
        yield
    finally:
        server.should_exit = True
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
async def serving_grpc(servicer: Any, address: str, most_bytes: int) -> AsyncIterator[int]:
    """Yields the port."""
    import grpc

    from aviary.api.jetstream.stubs import add_to_server

    options = {"grpc.max_receive_message_length": max(most_bytes, 1 << 20), "grpc.so_reuseport": 0}
    server = grpc.aio.server(options=list(options.items()))
    add_to_server(servicer, server)
    port = server.add_insecure_port(address)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_GRACE_S)


@asynccontextmanager
async def listening(
    local: LocalBackend, settings: ServiceConfig, listener: socket.socket, log: Callable[[str], None]
) -> AsyncIterator[None]:
    async with AsyncExitStack() as servers:
        journal = open_journal(log, settings)
        servers.callback(journal.close)
        backend: Any = ObservedBackend(local, local.tally, journal, local.totals)
        app = create_app(backend, settings)
        app.add_middleware(JournalMiddleware, journal=journal, sends_id=True)
        await servers.enter_async_context(serving_http(app, listener))
        if settings.grpc_port:
            from aviary.api.jetstream.orchestrator import Orchestrator

            servicer = _JournaledJetStream(Orchestrator(backend, settings), journal)
            address = with_port(listener.getsockname()[0], settings.grpc_port)
            await servers.enter_async_context(serving_grpc(servicer, address, settings.max_body_bytes))
        yield
