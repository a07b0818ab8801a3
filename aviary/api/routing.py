"""Joins FastAPI's routes to what the gate has already done."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from aviary.api.call import Call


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

        async def handle_parsed(request: Request) -> Response:
            return await handle(_ParsedRequest(request.scope, request.receive))

        return handle_parsed


def new_router() -> APIRouter:
    return APIRouter(route_class=_ParsedRoute)
