"""The HTTP client for one upstream. To protect the key, it follows no redirect and keeps no cookie."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from aviary.addresses import is_loopback
from aviary.config.remote import Remote
from aviary.remote.answers import ProtocolViolation

if TYPE_CHECKING:
    import aiohttp

_CONNECT_S = 10
_ANTHROPIC_VERSION, _ANTHROPIC_HOST = "2023-06-01", "api.anthropic.com"


class Broken(Exception):
    """The connection failed. The message is a predicate that follows "The server behind MODEL"."""


class Connection:
    """A pool of HTTP connections to one upstream, opened at the first request."""

    def __init__(self, remote: Remote, key: str) -> None:
        """Prepare to call the server that `remote` describes. `key` is its API key, or empty."""
        self._remote, self._key = remote, key

    @cached_property
    def _session(self) -> "aiohttp.ClientSession":
        """The aiohttp session, with the API key in the headers that the upstream's protocol uses."""
        import aiohttp  # Imported late, since it would add a tenth to every router's start.

        headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "aviary"}
        if self._remote.protocol == "anthropic":
            headers["anthropic-version"] = _ANTHROPIC_VERSION
            headers |= {"x-api-key": self._key} if self._key else {}
        # vLLM takes only a bearer token, in Anthropic's protocol too. Anthropic takes no API key as one.
        is_anthropic_api = "x-api-key" in headers and urlsplit(self._remote.url).hostname == _ANTHROPIC_HOST
        if self._key and not is_anthropic_api:
            headers["authorization"] = f"Bearer {self._key}"
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=headers | self._remote.headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
        )

    @cached_property
    def _proxy(self) -> str | None:
        """The URL of the environment's proxy for this upstream, or None to connect directly.

        aiohttp's own lookup would run for each request, and send .netrc passwords.
        """
        from urllib.request import getproxies, proxy_bypass

        url = urlsplit(self._remote.url)
        is_direct = is_loopback(url.hostname or "") or proxy_bypass(url.netloc)
        return None if is_direct else getproxies().get(url.scheme)

    async def post(self, path: str, body: bytes) -> "aiohttp.ClientResponse":
        """POST a body, and return the response once its headers arrive, whatever its status.

        It is retried once if the server closes the connection first. A connection failure raises Broken.
        """
        session, url = self._session, self._remote.url + path
        with _as_broken():
            try:
                return await session.post(url, data=body, allow_redirects=False, proxy=self._proxy)
            except _disconnect_errors():
                return await session.post(url, data=body, allow_redirects=False, proxy=self._proxy)

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()


async def read_some(response: "aiohttp.ClientResponse", deadline: float) -> bytes:
    """Return the next bytes of a response's body, or b"" at its end.

    Raise TimeoutError if none come by `deadline`, on the event loop's clock, and Broken if the connection
    fails.
    """
    with _as_broken():
        if content := response.content.read_nowait():
            return content
        async with asyncio.timeout_at(deadline):
            return await response.content.readany()


async def read_all(response: "aiohttp.ClientResponse", deadline: float, max_bytes: int) -> bytes:
    """Read a response's whole body by `deadline`, or raise if it exceeds `max_bytes`."""
    body = bytearray()
    while content := await read_some(response, deadline):
        body += content
        if len(body) > max_bytes:
            raise ProtocolViolation(f"it has more than {max_bytes:,} bytes")
    return bytes(body)


class EventSplitter:
    """Splits a byte stream into the data of its server-sent events."""

    def __init__(self, max_bytes: int) -> None:
        """Start an empty buffer. An event of more than `max_bytes` is a protocol violation."""
        self._max_bytes = max_bytes
        self._unfinished, self._data = bytearray(), bytearray()

    def push(self, content: bytes) -> Iterator[bytes]:
        """Add received bytes, and yield the data of each event that they complete."""
        lines, has_newline, rest = content.rpartition(b"\n")
        if has_newline:
            if self._unfinished:
                lines, self._unfinished = bytes(self._unfinished) + lines, bytearray()
            for line in lines.split(b"\n"):
                if line.startswith(b"data:"):
                    self._data += line[5:]
                elif self._data and not line.strip():
                    data, self._data = bytes(self._data.strip()), bytearray()
                    if data:
                        yield data
        self._unfinished += rest
        if len(self._unfinished) + len(self._data) > self._max_bytes:
            raise ProtocolViolation(f"an event has more than {self._max_bytes:,} bytes")


def _disconnect_errors() -> tuple[type[Exception], ...]:
    """Return the exception types that mean that the server closed the connection."""
    import aiohttp

    return aiohttp.ServerDisconnectedError, ConnectionResetError


@contextmanager
def _as_broken() -> Iterator[None]:
    """Raise `Broken` in place of aiohttp's errors, whose texts can hold the request's headers."""
    try:
        yield
    except Exception as error:
        import aiohttp

        if isinstance(error, aiohttp.ClientSSLError):
            raise Broken("could not be reached: its TLS handshake or certificate failed") from None
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            raise Broken("could not be reached") from None
        if isinstance(error, aiohttp.ClientResponseError):
            raise Broken("did not answer in HTTP") from None
        if isinstance(error, aiohttp.ClientError | aiohttp.http.HttpProcessingError | ConnectionError):
            raise Broken("closed the connection before its answer ended") from None
        raise
