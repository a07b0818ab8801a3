"""Calls an OpenAI-compatible server."""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx
from httpx_sse import EventSource

from aviary.addresses import is_loopback
from aviary.errors import AviaryError

Json = dict[str, Any]

_CONNECT_S = 10
_RESUME_S, _RESUME_PAUSE_S = 60, 0.25  # How long to try to resume a stream, and how often.
_MAX_FRESH_TRIES = 3  # For a stream that broke before its first event.
_GATEWAY_STATUSES = (500, 502, 503, 504)  # Without a JSON body, from a proxy that has lost its router.
_OWN_ID = "av1."  # Prefixes Aviary's event ids. Another server would restart the answer, not resume it.


class ResponseError(AviaryError):
    """A request got no answer, or an error. `status_code` is None if there was no HTTP status."""

    def __init__(self, message: str, status_code: int | None = None, param: str | None = None) -> None:
        """Create the error. `param` names the request's field at fault, if the server said."""
        super().__init__(message, param=param)
        self.status_code = status_code


class NoService(ResponseError):
    """Nothing answers at the URL."""


class _ConnectionLost(ResponseError):
    """The connection ended before the answer did."""


class URLNotSetException(AviaryError):
    """The service's URL is not one that can be used."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server and the key for it. `backend_url` ends in /v1."""

    backend_url: str
    token: str = field(default="", repr=False)
    # What to tell the user when nothing answers, and when the key is refused.
    url_hint: str = field(default="", repr=False)
    key_hint: str = field(default="", repr=False)
    timeout_s: float = field(default=3600, repr=False)  # A model may have to wake before it answers.

    @property
    def bearer(self) -> str:
        """The Authorization header's value, or "" if there is no key."""
        return f"Bearer {self.token}" if self.token else ""

    def call(self, path: str, body: Json | None = None) -> Json:
        """GET a path, or POST `body` to it, and return the JSON answer. A failure raises ResponseError."""
        with self._open(path, body, {}) as response:
            return self._parse(response.read())

    def events(self, path: str, body: Json) -> Iterator[Json]:
        """POST `body`, and yield the stream's chunks. Closing the iterator stops the answer.

        A broken stream is resumed if the server is Aviary, and sent again if it had not begun.
        """
        last_id, has_begun, tries, deadline = "", False, 0, None
        while True:
            tries += 1
            try:
                for event_id, chunk in self._read_events(path, body, last_id):
                    last_id, has_begun, deadline = event_id, True, None
                    yield chunk
                return
            except ResponseError as error:
                deadline = deadline or time.monotonic() + _RESUME_S
                is_transient = isinstance(error, _ConnectionLost | NoService) or error.status_code in (
                    429,
                    *_GATEWAY_STATUSES,
                )
                may_resume = last_id.startswith(_OWN_ID) and is_transient and time.monotonic() < deadline
                may_repeat = not has_begun and isinstance(error, _ConnectionLost) and tries < _MAX_FRESH_TRIES
                if not (may_resume or may_repeat):
                    raise
            time.sleep(_RESUME_PAUSE_S)

    def _read_events(self, path: str, body: Json, last_id: str) -> Iterator[tuple[str, Json]]:
        """Open a stream once, resuming after `last_id` if set, and yield each event's id and chunk.

        Raise _ConnectionLost if it ends before `[DONE]`.
        """
        headers = {"last-event-id": last_id} if last_id else {"x-aviary-resumable": "1"}
        with self._open(path, body, headers) as response:
            response.headers["content-type"] = "text/event-stream"  # Not every server says so.
            for event in EventSource(response).iter_sse():
                if event.data.strip() == "[DONE]":
                    return
                if event.data:
                    yield event.id, self._parse(event.data)
        raise _ConnectionLost(f"The stream from {self.backend_url} ended before its answer did.")

    def foreign(self) -> ResponseError:
        """Return the error for an answer that is not in OpenAI's format."""
        return ResponseError(f"{self.backend_url} does not answer in OpenAI's format. {self.url_hint}")

    @contextmanager
    def _open(self, path: str, body: Json | None, headers: dict[str, str]) -> Iterator[httpx.Response]:
        """GET a path, or POST `body`, and yield the response. Any failure raises ResponseError."""
        if not (self.token.isascii() and self.token.isprintable()):
            raise ResponseError(f"The API key has a character that HTTP cannot carry. {self.key_hint}")
        headers = (
            headers
            | {"content-type": "application/json"}
            | ({"authorization": self.bearer} if self.token else {})
        )
        method, content = ("GET", None) if body is None else ("POST", _encode(body))
        try:
            with (
                self._client() as client,
                client.stream(method, self.backend_url + path, content=content, headers=headers) as response,
            ):
                if response.status_code != 200:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
            if "SSL" in str(error):
                raise NoService(f"No secure connection to {self.backend_url}: {error}") from None
            raise NoService(f"No service answers at {self.backend_url}. {self.url_hint}") from None
        except httpx.HTTPError as error:
            kind = (
                _ConnectionLost
                if isinstance(error, httpx.NetworkError | httpx.ProtocolError)
                else ResponseError
            )
            raise kind(f"The connection to {self.backend_url} broke ({type(error).__name__}).") from None

    def _client(self) -> httpx.Client:
        """Return a new HTTP client with this endpoint's timeout. A loopback URL bypasses any proxy."""
        url = urlsplit(self.backend_url)
        try:
            return httpx.Client(
                verify=_ssl_context(has_tls=url.scheme == "https"),
                trust_env=not is_loopback(url.hostname or ""),  # A proxy cannot reach this machine.
                timeout=httpx.Timeout(self.timeout_s, connect=min(_CONNECT_S, self.timeout_s)),
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise ResponseError("A proxy variable, such as all_proxy, is not an HTTP proxy's URL.") from None

    def _parse(self, data: bytes | str) -> Json:
        """Return a response or an event as a dict. Raise ResponseError if it is no object, or an error."""
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            raise self.foreign() from None
        if not isinstance(body, dict):
            raise self.foreign()
        if error := body.get("error"):
            details = error if isinstance(error, dict) else {}
            raise ResponseError(str(details.get("message") or error), param=details.get("param"))
        return body

    def _refusal(self, response: httpx.Response) -> ResponseError:
        """Return the error for a response whose status is not 200."""
        status, data = response.status_code, next(response.iter_bytes(100_000), b"")
        if status == 401:
            problem = "refused the API key" if self.token else "needs an API key"
            return ResponseError(f"{self.backend_url} {problem}. {self.key_hint}", status)
        if response.has_redirect_location:
            location = response.headers["location"]
            return ResponseError(f"{self.backend_url} redirects to {location}. Use that address.", status)
        try:
            error = json.loads(data)["error"]
            return ResponseError(str(error["message"]), status, error.get("param"))
        except (ValueError, LookupError, TypeError, RecursionError):
            text = " ".join(data.decode(errors="replace").split())[:200]
            kind = _ConnectionLost if status in _GATEWAY_STATUSES else ResponseError
            return kind(f"{self.backend_url} answered {status}: {text}", status)


def api_root(url: str, source: str) -> str:
    """Return a URL normalized to end in /v1, or raise URLNotSetException if it cannot be used.

    `source` is the flag or variable that it came from, for that error.
    """
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        has_host = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        has_extras = parts.query or parts.fragment or "@" in parts.netloc or " " in url
        usable = has_host and not has_extras
    except ValueError:
        usable = False
    if not usable:
        raise URLNotSetException(f"{source} must look like http://HOST:PORT, with no password or query.")
    return parts.geturl().rstrip("/").removesuffix("/v1") + "/v1"


def _encode(body: Json) -> bytes:
    """Encode a body as UTF-8 JSON, or raise ResponseError if its text is not valid Unicode."""
    try:
        return json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ResponseError("The prompt has bytes that are not UTF-8 text. Convert it to UTF-8.") from None


@cache
def _ssl_context(*, has_tls: bool) -> ssl.SSLContext:
    """Return an SSL context, which has the system's certificates only if `has_tls`: they are slow to load."""
    return ssl.create_default_context() if has_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
