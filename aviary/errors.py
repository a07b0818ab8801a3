"""Failures whose messages are safe to show. Any other exception is a bug of ours."""

from http import HTTPStatus
from typing import ClassVar


class AviaryError(Exception):
    status: ClassVar[HTTPStatus] = HTTPStatus.INTERNAL_SERVER_ERROR
    code: ClassVar[str | None] = "internal_error"

    def __init__(
        self, message: str, *, param: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        """Set the message, the request field at fault (`param`), and extra response `headers`."""
        super().__init__(message)  # The message alone, so that the error survives pickling.
        self.param = param
        self.headers = headers or {}


class InvalidRequest(AviaryError):
    status, code = HTTPStatus.BAD_REQUEST, "invalid_value"


class UnsupportedParameter(InvalidRequest):
    code = "unsupported_parameter"


class ContextTooLong(InvalidRequest):
    code = "context_length_exceeded"


class BodyTooLarge(AviaryError):
    status, code = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "request_too_large"


class BadKey(AviaryError):
    status, code = HTTPStatus.UNAUTHORIZED, "invalid_api_key"


class Forbidden(AviaryError):
    status, code = HTTPStatus.FORBIDDEN, "forbidden"


class ModelNotFound(AviaryError):
    status, code = HTTPStatus.NOT_FOUND, "model_not_found"


class NotFound(AviaryError):
    status, code = HTTPStatus.NOT_FOUND, "not_found"


class Overloaded(AviaryError):
    status, code = HTTPStatus.TOO_MANY_REQUESTS, "queue_full"


class UpstreamBusy(Overloaded):
    """The server behind a remote model is at its limit, or at the one that its model file sets."""

    code = "upstream_rate_limited"


class RateLimited(AviaryError):
    status, code = HTTPStatus.TOO_MANY_REQUESTS, "rate_limit_exceeded"


class BudgetSpent(RateLimited):
    code = "insufficient_quota"


class BudgetHeld(BudgetSpent):
    """Running requests have reserved the rest of a budget. They may not use it all."""


class Unavailable(AviaryError):
    status, code = HTTPStatus.SERVICE_UNAVAILABLE, "model_unavailable"


class UpstreamFailed(Unavailable):
    """The server behind a remote model gave no proper answer."""

    status, code = HTTPStatus.BAD_GATEWAY, "upstream_error"


class UpstreamTimeout(UpstreamFailed):
    status, code = HTTPStatus.GATEWAY_TIMEOUT, "upstream_timeout"


class WeightsGone(Unavailable):
    """A replica does not have the weights that an answer began on."""


class SetupError(Unavailable):
    """A file, a checkpoint or the cluster keeps a model from being served. The operator can fix it."""


class NameTaken(SetupError):
    """A model, key, team or alias cannot be created or removed, because it conflicts with another."""


class NotSaved(Unavailable):
    """A change holds in the running service, but could not be written to its state yet."""

    code = "not_saved"
