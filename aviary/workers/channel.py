"""Messages over TCP. Requests and tokens travel this way, so that neither makes a Ray call.

Each end answers a fresh challenge with the listener's secret before any message is read. The secret is handed
out through Ray, whose own authentication therefore decides who can connect, or else through a pipe or a file
that only its owner can read.
"""

import asyncio
import hmac
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from aviary.workers.wire import decode, encode

_PROOF_BYTES = 32
_HEADER_BYTES, _LARGE_BYTES = 8, 1 << 20
_HANDSHAKE_TIMEOUT_S = 30
_HOST_PROBES = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": 15_000}  # The last is in ms.


@dataclass(frozen=True, slots=True)
class Address:
    """Where a listener is, and the secret that both ends of a connection must prove to know."""

    host: str
    port: int
    secret: bytes = field(repr=False)

    def proof(self, role: bytes, challenges: bytes) -> bytes:
        """Return the HMAC with which the end that has `role` proves that it knows the secret."""
        return hmac.digest(self.secret, role + challenges, "sha256")

    def verify(self, role: bytes, challenges: bytes, proof: bytes) -> None:
        """Raise ConnectionError unless the other end's proof is right."""
        if not hmac.compare_digest(proof, self.proof(role, challenges)):
            raise ConnectionError(f"The other end of port {self.port} is not Aviary.")

    def answer(self, challenge: bytes) -> tuple[bytes, bytes]:
        """Answer a listener's authentication `challenge` with a challenge of our own and an HMAC of both.

        Return the two challenges joined, for verifying the listener, and the reply to send.
        """
        own = secrets.token_bytes(_PROOF_BYTES)
        return challenge + own, own + self.proof(b"caller", challenge + own)


def _frame(message: object) -> list[bytes | memoryview]:
    """Encode a message with its length header. A large payload stays a separate buffer, to avoid a copy."""
    payload = encode(message)
    header = len(payload).to_bytes(_HEADER_BYTES, "little")
    return [header + payload] if len(payload) < _LARGE_BYTES else [header, memoryview(payload)]


class Channel(Protocol):
    """A message connection. Once closed, iteration ends and sends are dropped, so only the reader reacts."""

    def send(self, message: object) -> None: ...

    def close(self) -> None: ...

    def __aiter__(self) -> AsyncIterator[Any]: ...


class BlockingChannel(Protocol):
    """A `Channel` for threads: any thread may send, and one reads."""

    def send(self, message: object) -> None: ...

    def __iter__(self) -> Iterator[Any]: ...


class _SocketChannel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        """Queue a message for writing, or drop it if the connection is closing."""
        if not self._writer.is_closing():
            for part in _frame(message):
                self._writer.write(part)

    def close(self) -> None:
        self._writer.close()

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Yield incoming messages until the connection ends, and then close it."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(_HEADER_BYTES), "little")
                yield decode(await self._reader.readexactly(size))
        except (EOFError, OSError):
            pass
        finally:
            self.close()


async def listen(host: str, attend: Callable[[Channel], Awaitable[None]]) -> tuple[asyncio.Server, Address]:
    """Listen on a free TCP port, and call `attend` with a channel for each authenticated connection.

    Return the server, and its address, which includes a new secret for connecting.
    """

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Authenticate a new connection by challenge and response, and hand it to `attend`."""
        writer.write(challenges := secrets.token_bytes(_PROOF_BYTES))
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                challenges += await reader.readexactly(_PROOF_BYTES)
                address.verify(b"caller", challenges, await reader.readexactly(_PROOF_BYTES))
        except (EOFError, OSError):
            writer.close()
            return
        writer.write(address.proof(b"listener", challenges))
        await attend(_SocketChannel(reader, writer))

    server = await asyncio.start_server(greet, host, 0)
    address = Address(host, server.sockets[0].getsockname()[1], secrets.token_bytes())
    return server, address


async def connect(address: Address, *, watches_host: bool = False) -> Channel:
    """Open an authenticated channel. Raise OSError if the listener is gone.

    With `watches_host`, the channel closes if the other machine vanishes.
    """
    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        if watches_host:
            _close_when_unanswered(writer.get_extra_info("socket"))
        try:
            challenges, reply = address.answer(await reader.readexactly(_PROOF_BYTES))
            writer.write(reply)
            address.verify(b"listener", challenges, await reader.readexactly(_PROOF_BYTES))
        except EOFError:
            raise ConnectionError(f"Port {address.port} hung up.") from None
    return _SocketChannel(reader, writer)


def _close_when_unanswered(connection: socket.socket) -> None:
    """Turn on TCP keepalive, since a machine that loses power or its network closes nothing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _HOST_PROBES.keys() & dir(socket):
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _HOST_PROBES[name])


class BlockingSocketChannel:
    def __init__(self, address: Address) -> None:
        """Connect to a listener, and authenticate both ends. Raise OSError if either step fails."""
        self._socket = socket.create_connection((address.host, address.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming = self._socket.makefile("rb")
        self._sending = threading.Lock()
        challenges, reply = address.answer(self._incoming.read(_PROOF_BYTES))
        self._socket.sendall(reply)
        address.verify(b"listener", challenges, self._incoming.read(_PROOF_BYTES))

    def send(self, message: object) -> None:
        """Send a message from any thread, or drop it if the connection is broken."""
        frame = _frame(message)
        with self._sending, suppress(OSError):
            for part in frame:
                self._socket.sendall(part)

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()

    def __iter__(self) -> Iterator[Any]:
        """Yield incoming messages until the connection ends."""
        with suppress(OSError):
            while size := int.from_bytes(self._incoming.read(_HEADER_BYTES), "little"):
                if len(payload := self._incoming.read(size)) < size:
                    return
                message = decode(payload)
                del payload  # It may be large, and the next may be long in coming.
                yield message
