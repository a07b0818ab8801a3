"""What every HTTP request goes through: its key, its body, and its end if the client leaves."""

import asyncio
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aviary.api.admin import routes as admin
from aviary.api.call import Call
from aviary.api.failures import as_known_error
from aviary.api.keys import Keyring
from aviary.api.mount import Mount
from aviary.api.origins import check_host_and_origin
from aviary.api.records import annotate
from aviary.api.shedding import Shedder
from aviary.api.wire.positions import StreamPosition
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError, BodyTooLarge
from aviary.json_text import parse_body
from aviary.service.backend import Backend


class Gate:
    """Middleware that authenticates a request, parses its body, sheds load and cancels on disconnect.

    It is plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects.
    """

    def __init__(
        self,
        app: ASGIApp,
        backend: Backend,
        service: ServiceConfig,
        mounts: Sequence[Mount],
        render: Callable[[str, AviaryError], Response],
    ) -> None:
        """Wrap `app`. `render` turns a path and an error into a response in that path's protocol."""
        self._mounts, self._shedder = mounts, Shedder()
        self._keyring = Keyring(service)
        self._open_file = next(filter(None, (mount.open_file for mount in mounts)), None)
        self._app, self._backend, self._service, self._render = app, backend, service, render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate a request, parse its body and run its route, rendering any error as a response."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers, path = Headers(scope=scope), scope["path"]
        call = Call(self._backend, self._service, open_file=self._open_file)
        inner = {**scope, "aviary.call": call}
        started = False

        async def send_with_headers(message: Message) -> None:
            """Send an ASGI message, adding the call's headers to the response's start."""
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                if call.headers:
                    MutableHeaders(scope=message).update(call.headers)
            await send(message)

        try:
            self._authenticate(call, scope["method"], path, headers)
            if scope["method"] == "POST" and any(mount.reads_body(path) for mount in self._mounts):
                with call.cleanup:
                    return await self._run_while_connected(inner, receive, send_with_headers, has_body=True)
            with call.cleanup:
                if scope["method"] in ("POST", "PUT"):
                    call.body = parse_body(await self._read_body(Request(scope, receive)))
                    # `curl -d` labels a JSON body as a form.
                    MutableHeaders(scope=inner)["content-type"] = "application/json"
                    last_id = headers.get("last-event-id")
                    call.position = StreamPosition.parse(last_id) if last_id else None
                    call.wants_ids = bool(last_id) or headers.get("x-aviary-resumable") == "1"
                    call.cleanup.enter_context(self._shedder.hold(call))
                    await self._shedder.take_turn()
                await self._run_while_connected(inner, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = self._render(path, as_known_error(error))
            if not started:
                await response(scope, receive, send_with_headers)
        finally:
            annotate(route=getattr(inner.get("route"), "path", ""))

    def _authenticate(self, call: Call, method: str, path: str, headers: Headers) -> None:
        """Check the request's API key or admin credential, and set `call.key`, or raise.

        Reading an open path needs neither. A service without keys checks Host and Origin instead.
        """
        is_change = method not in ("GET", "HEAD")
        # Anthropic's clients send x-api-key, and some send a placeholder in the other header.
        given = f"Bearer {headers.get('x-api-key', '')}", headers.get("authorization", "")
        if not is_change and any(mount.is_open(path) for mount in self._mounts):
            return
        if path.startswith(f"{admin.PREFIX}/"):
            self._keyring.authenticate_admin(*given, is_change=is_change)
        elif is_change or path not in admin.READABLE_PATHS or not self._keyring.is_admin(*given):
            call.key = self._keyring.authenticate(self._backend.directory, *given)
            if not call.key:
                check_host_and_origin(headers, self._service, is_change=is_change)

    async def _read_body(self, request: Request) -> bytearray:
        """Read the whole body, and raise BodyTooLarge as soon as it passes `max_body_bytes`."""
        limit, declared = self._service.max_body_bytes, request.headers.get("content-length", "")
        too_large = BodyTooLarge(
            f"The body is larger than the limit of {limit:,} bytes. Send less at a time."
        )
        if declared.isdecimal() and int(declared) > limit:
            raise too_large
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return body

    async def _run_while_connected(
        self, scope: Scope, receive: Receive, send: Send, *, has_body: bool = False
    ) -> None:
        """Run the route, and cancel it if the client disconnects.

        `has_body` means that the request body is still unread, and that the route reads it itself.
        """
        body_is_read = asyncio.Event()
        if not has_body:
            body_is_read.set()

        async def receive_body() -> Message:
            """Return the request body's next ASGI message, or block for ever once the body has been read."""
            if body_is_read.is_set():
                return await asyncio.Future()
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                body_is_read.set()
            return message

        async def cancel_on_disconnect() -> None:
            await body_is_read.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            handler.cancel()

        handler = asyncio.ensure_future(self._app(scope, receive_body, send))
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await asyncio.wait([handler])
            if not handler.cancelled():
                handler.result()
        finally:
            watcher.cancel()
            handler.cancel()
