"""TGI's error envelope. Its clients choose an exception by `error_type`."""

from http import HTTPStatus

from fastapi import Response

from aviary.api.wire.encoding import Json, json_response
from aviary.errors import AviaryError

_KINDS = {
    HTTPStatus.BAD_REQUEST: (HTTPStatus.UNPROCESSABLE_ENTITY, "validation"),
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "validation"),
    HTTPStatus.TOO_MANY_REQUESTS: (HTTPStatus.TOO_MANY_REQUESTS, "overloaded"),
    HTTPStatus.INTERNAL_SERVER_ERROR: (HTTPStatus.FAILED_DEPENDENCY, "generation"),
}


def _status_and_type(error: AviaryError) -> tuple[HTTPStatus, str | None]:
    """Return the HTTP status and the `error_type` that TGI gives such an error."""
    return _KINDS.get(error.status, (error.status, error.code))


def error_body(error: AviaryError) -> Json:
    """Return an error in TGI's format."""
    return {"error": str(error), "error_type": _status_and_type(error)[1]}


def error_response(error: AviaryError) -> Response:
    """Return an error as an HTTP response, with TGI's format and status."""
    return json_response(error_body(error), _status_and_type(error)[0], error.headers)
