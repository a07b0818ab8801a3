"""OpenAI's error envelope."""

from collections.abc import Sequence
from typing import Any

from fastapi import Response

from aviary.api.bodies import NearMiss, Refusal
from aviary.api.wire.encoding import json_response
from aviary.errors import AviaryError, InvalidRequest, UnsupportedParameter


def error_body(error: AviaryError, **overrides: Any) -> dict[str, Any]:
    """Return an error in OpenAI's format. `overrides` replace fields of its `error` object."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code} | overrides
    }


def error_response(error: AviaryError) -> Response:
    """Return an error as an HTTP response in OpenAI's format."""
    return json_response(error_body(error), error.status, error.headers)


def explain_invalid(mistakes: Sequence[Any]) -> InvalidRequest:
    """Turn pydantic's errors into one InvalidRequest, with a sentence for each field.

    The first field is its `param`.
    """
    by_field: dict[object, list[Any]] = {}
    for mistake in mistakes:
        by_field.setdefault(tuple(mistake["loc"][:2]), []).append(mistake)
    first, *others = map(_explain_field, by_field.values())
    return type(first)(" ".join(map(str, [first, *others])), param=first.param)


def _explain_field(mistakes: Sequence[Any]) -> InvalidRequest:
    """Return one InvalidRequest for a field's pydantic errors.

    Of a union's errors it takes the deepest, preferring one that is not about the value's type.
    """
    mistake = max(
        mistakes, key=lambda each: (len(_field_path(each["loc"])), not each["type"].endswith("_type"))
    )
    steps = (f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in _field_path(mistake["loc"]))
    param, given = "".join(steps)[1:], mistake.get("input")
    if mistake["type"] == "missing":
        return InvalidRequest(f"The parameter {param} is required.", param=param)
    if isinstance(given, Refusal):
        return UnsupportedParameter(f"{param} is not supported: {given.reason}.", param=param)
    if mistake["type"] == "extra_forbidden":
        advice = f"Did you mean {given.meant}?" if isinstance(given, NearMiss) else "Remove it."
        return UnsupportedParameter(f"The parameter {param} is not known. {advice}", param=param)
    return InvalidRequest(
        f"{param or 'The body'}: {mistake['msg'].removeprefix('Value error, ')}.", param=param or None
    )


def _field_path(location: Sequence[str | int]) -> list[str | int]:
    """Return an error's location without "body", and without pydantic's names for a union's members."""
    return [
        key
        for index, key in enumerate(location[1:])
        if index == 0 or isinstance(key, int) or not ("[" in key or key[:1].isupper() or key in _TYPE_NAMES)
    ]


_TYPE_NAMES = ("str", "int", "float", "bool", "constrained-str")
