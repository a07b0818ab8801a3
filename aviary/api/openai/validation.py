"""Validates a body that did not come through FastAPI, with the errors that it would have got there."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from aviary.api.openai.errors import explain_invalid

Model = TypeVar("Model", bound=BaseModel)


def validated(kind: type[Model], body: Mapping[str, Any]) -> Model:
    """Validate a body as `kind`, raising the same errors as a route would."""
    try:
        return kind.model_validate(dict(body))
    except ValidationError as error:
        raise explain_invalid([{**each, "loc": ("body", *each["loc"])} for each in error.errors()]) from None
