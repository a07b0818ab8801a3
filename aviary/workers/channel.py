"""Pickled messages over TCP. Tokens travel this way, so that a step makes no Ray call.

Both ends prove that they know the listener's secret before anything is unpickled. The secret is handed out
through Ray, whose own authentication therefore decides who can connect, or else through a pipe or a file
that only its owner can read.
"""

import asyncio
import hmac
import pickle
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol

_PROOF_BYTES = 32
_HEADER_BYTES = 8
_HANDSHAKE_TIMEOUT_S = 30


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    secret: bytes = field(repr=False)

    def proof(self, role: bytes) -> bytes:
        return sha256(role + self.secret).digest()

    def verify(self, role: bytes, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self.proof(role)):
            raise ConnectionError(f"The other end of port {self.port} is not Aviary.")


def _frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(_HEADER_BYTES, "little") + payload


class Channel(Protocol):
    """A closed channel ends its messages and drops what is sent, so only the reader handles a loss."""

    def send(self, message: object) -> None: ...

    def close(self) -> None: ...

    def __aiter__(self) -> AsyncIterator[Any]: ...


class BlockingChannel(Protocol):
    """The same for threads: any may send, and one reads."""

    def send(self, message: object) -> None: ...

    def __iter__(self) -> Iterator[Any]: ...


class _SocketChannel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    def close(self) -> None:
        self._writer.close()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with suppress(EOFError, OSError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(_HEADER_BYTES), "little")
                yield pickle.loads(await self._reader.readexactly(size))
        self.close()


async def listen(host: str, attend: Callable[[Channel], Awaitable[None]]) -> tuple[asyncio.Server, Address]:
    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                address.verify(b"caller", await reader.readexactly(_PROOF_BYTES))
        except (EOFError, OSError):
            writer.close()
            return
        writer.write(address.proof(b"listener"))
        await attend(_SocketChannel(reader, writer))

    server = await asyncio.start_server(greet, host, 0)
    address = Address(host, server.sockets[0].getsockname()[1], secrets.token_bytes())
    return server, address


async def connect(address: Address) -> Channel:
    """Raises OSError if the listener is gone."""
    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(address.proof(b"caller"))
        try:
            address.verify(b"listener", await reader.readexactly(_PROOF_BYTES))
        except EOFError:
            raise ConnectionError(f"Port {address.port} hung up.") from None
    return _SocketChannel(reader, writer)


class BlockingSocketChannel:
    def __init__(self, address: Address) -> None:
        self._socket = socket.create_connection((address.host, address.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming = self._socket.makefile("rb")
        self._sending = threading.Lock()
        self._socket.sendall(address.proof(b"caller"))
        address.verify(b"listener", self._incoming.read(_PROOF_BYTES))

    def send(self, message: object) -> None:
        frame = _frame(message)
        with self._sending, suppress(OSError):
            self._socket.sendall(frame)

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()

    def __iter__(self) -> Iterator[Any]:
        with suppress(OSError):
            while size := int.from_bytes(self._incoming.read(_HEADER_BYTES), "little"):
                if len(payload := self._incoming.read(size)) < size:
                    return
                yield pickle.loads(payload)
