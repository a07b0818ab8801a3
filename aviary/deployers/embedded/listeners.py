"""Serves an embedded service's HTTP and gRPC APIs."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import Any

from aviary.api.app import create_app
from aviary.api.observability.journal import JournalMiddleware, open_journal
from aviary.api.observability.observed import ObservedBackend
from aviary.api.servers import serving_http, serving_jetstream
from aviary.api.tls import open_certificate
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.local_backend import LocalBackend


@asynccontextmanager
async def listening(
    local: LocalBackend, settings: ServiceConfig, listener: socket.socket, log: Callable[[str], None]
) -> AsyncIterator[None]:
    """Serve HTTP on `listener`, and gRPC if it has a port, for the duration of the block."""
    with closing(open_journal(log, settings, local.counters)) as journal:
        backend: Any = ObservedBackend(local, journal)
        app, host = (
            JournalMiddleware(create_app(backend, settings), journal, sends_id=True),
            listener.getsockname()[0],
        )
        async with (
            serving_http(app, listener, open_certificate(settings)) as server,
            serving_jetstream(backend, settings, journal, host),
        ):
            local.service.stop_accepting = server.stop_accepting
            yield
