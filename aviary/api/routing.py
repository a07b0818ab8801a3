"""Joins FastAPI's routes to what the gate has already done."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from aviary.api.bodies import Body
from aviary.api.call import Call
from aviary.api.notices import reporting_ignored


async def _current_call(request: Request) -> Call:
    call: Call = request.scope["aviary.call"]
    return call


CurrentCall = Annotated[Call, Depends(_current_call)]


class _ParsedRequest(Request):
    async def body(self) -> bytes:
        return b"{}"  # FastAPI asks for `json` only if there is a body.

    async def json(self) -> Any:
        return (await _current_call(self)).body


class _ParsedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        kind = get_type_hints(self.endpoint).get("body")
        body_type = kind if isinstance(kind, type) and issubclass(kind, Body) else None

        async def handle_parsed(request: Request) -> Response:
            call = await _current_call(request)
            if body_type and not call.service.strict_requests:
                call.body, unknown = body_type.set_aside_unknown(call.body)
                call.ignore(*unknown)
            with reporting_ignored(call.headers):
                return await handle(_ParsedRequest(request.scope, request.receive))

        return handle_parsed


def new_router() -> APIRouter:
    return APIRouter(route_class=_ParsedRoute)
