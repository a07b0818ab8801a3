"""OpenAI's error envelope."""

from collections.abc import Sequence
from typing import Any

from fastapi import Response

from aviary.api.openai.wire import json_response
from aviary.errors import AviaryError, InvalidRequest, UnsupportedParameter


def error_body(error: AviaryError, **overrides: Any) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code} | overrides
    }


def error_response(error: AviaryError) -> Response:
    return json_response(error_body(error), error.status, error.headers)


def explain_invalid(mistakes: Sequence[Any]) -> InvalidRequest:
    """Word pydantic's complaint. Of a union's alternatives, the one that got furthest is the one meant."""
    field = mistakes[0]["loc"][:2]
    mistake = max((m for m in mistakes if m["loc"][:2] == field), key=lambda m: len(_path(m["loc"])))
    steps = (f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in _path(mistake["loc"]))
    param = "".join(steps)[1:]
    if mistake["type"] == "missing":
        return InvalidRequest(f"The parameter {param} is required.", param=param)
    if mistake["type"] == "extra_forbidden":
        return UnsupportedParameter(f"The parameter {param} is not known. Remove it.", param=param)
    return InvalidRequest(
        f"{param or 'The body'}: {mistake['msg'].removeprefix('Value error, ')}.", param=param or None
    )


def _path(location: Sequence[str | int]) -> list[str | int]:
    """Drop "body", and the names that pydantic gives to a union's alternatives."""
    return [
        key
        for index, key in enumerate(location[1:])
        if index == 0 or isinstance(key, int) or not ("[" in key or key[:1].isupper() or key in _TYPE_NAMES)
    ]


_TYPE_NAMES = ("str", "int", "float", "bool", "constrained-str")
