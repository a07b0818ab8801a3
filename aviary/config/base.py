"""The number types and the base class that all settings files' schemas share."""

from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator


def _read_number(value: Any) -> Any:
    """Refuse a boolean where a number is expected, and parse text such as "1e3"."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


Integer = Annotated[int, BeforeValidator(_read_number)]
Count = Annotated[Integer, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[Integer, Field(ge=1, lt=2**31)]
Number = Annotated[float, BeforeValidator(_read_number), Field(allow_inf_nan=False)]
Amount = Annotated[Number, Field(ge=0)]
PositiveAmount = Annotated[Number, Field(gt=0)]
# With at most 15 digits, a JSON number gives back the same decimal.
Money = Annotated[
    Decimal,
    Field(ge=0, max_digits=15, decimal_places=6, allow_inf_nan=False),
    PlainSerializer(float, return_type=float, when_used="json"),
]


class Conflict(ValueError):
    """Raised by a section's validator, to blame one of its keys."""

    def __init__(self, key: str, message: str) -> None:
        """Make a validation error about `key`, a dotted path within the config section being validated."""
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_left_out(cls, data: Any) -> Any:
        """Drop known keys whose value is null, so that they get their defaults."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
