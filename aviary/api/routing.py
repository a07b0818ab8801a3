"""Gives FastAPI's routes the `Call` and the parsed body that the gate has made."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError

from aviary.api.bodies import Body
from aviary.api.call import Call
from aviary.api.notices import reporting_ignored


async def _current_call(request: Request) -> Call:
    """Return the request's context (API key, parsed body, response headers), which middleware attached."""
    call: Call = request.scope["aviary.call"]
    return call


CurrentCall = Annotated[Call, Depends(_current_call)]


class _ParsedRequest(Request):
    """A request whose JSON body the gate has already read and parsed."""

    async def body(self) -> bytes:
        """Return a placeholder, since FastAPI asks for `json` only if there is a body."""
        return b"{}"

    async def json(self) -> Any:
        """Return the JSON body, which the `Gate` middleware has already parsed."""
        return (await _current_call(self)).body


class _ParsedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Wrap FastAPI's handler to use the body that middleware parsed, and to report ignored fields."""
        handle = super().get_route_handler()
        hints = get_type_hints(self.endpoint)
        kind = hints.get("body")
        body_type = kind if isinstance(kind, type) and issubclass(kind, Body) else None
        # FastAPI's search for dependencies takes a tenth of a short request's time. These routes have none.
        is_plain = hints == {"body": body_type, "call": Call, "return": Response} and not self.dependencies

        async def handle_parsed(request: Request) -> Response:
            """Drop the body's ignorable unknown fields, unless requests are strict, and run the route."""
            call = await _current_call(request)
            if body_type and not call.service.strict_requests:
                call.body, unknown = body_type.set_aside_unknown(call.body)
                call.ignore(*unknown)
            with reporting_ignored(call.headers):
                if not (body_type and is_plain):
                    return await handle(_ParsedRequest(request.scope, request.receive))
                response: Response = await self.endpoint(body=_validate(body_type, call.body), call=call)
                return response

        return handle_parsed


def _validate(body_type: type[Body], fields: dict[str, Any]) -> Body:
    """Validate a body, and report its mistakes as FastAPI would."""
    try:
        return body_type.model_validate(fields, from_attributes=True)
    except ValidationError as error:
        mistakes = [each | {"loc": ("body", *each["loc"])} for each in error.errors(include_url=False)]
        raise RequestValidationError(mistakes) from None


def new_router() -> APIRouter:
    """Return a FastAPI router whose routes use the JSON body that the `Gate` middleware has parsed."""
    return APIRouter(route_class=_ParsedRoute)
