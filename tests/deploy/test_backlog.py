"""A server that stops accepting answers the connections that the kernel had already taken for it."""

import asyncio
import socket

import pytest
from starlette.responses import PlainTextResponse

from aviary.api import servers


@pytest.mark.parametrize("turns", range(4))
def test_a_connection_is_answered_however_far_its_accept_has_come(turns, monkeypatch):
    monkeypatch.setattr(servers, "_LAST_REQUESTS_S", 60)

    async def ask_as_it_stops(listener):
        async with servers.serving_http(PlainTextResponse("Hoot"), listener, has_lifespan=False) as server:
            with socket.create_connection(listener.getsockname(), timeout=30) as client:
                client.sendall(b"GET /owl HTTP/1.1\r\nhost: nest\r\n\r\n")
                for _ in range(turns):
                    await asyncio.sleep(0)
                stopping = asyncio.create_task(server.stop_accepting())
                try:
                    return await asyncio.to_thread(client.recv, 1000)
                finally:
                    stopping.cancel()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(ask_as_it_stops(listener)).startswith(b"HTTP/1.1 200")
