"""The facts recorded about a request for its log line and trace. They hold no prompt or answer."""

import secrets
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from aviary.errors import Unavailable

OK, CANCELLED = "ok", "cancelled"  # Any other outcome is an error's code.


@dataclass(slots=True, kw_only=True)
class RunRecord:
    """One run of a model. `queue_s`, `first_token_s` and `duration_s` count from `began`."""

    model: str
    task: str
    is_chat: bool = False
    began: float = field(default_factory=time.monotonic)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queue_s: float | None = None
    first_token_s: float | None = None
    duration_s: float = 0
    outcome: str | None = None


@dataclass(slots=True, kw_only=True)
class RequestRecord:
    """One request, with the model runs that it started."""

    method: str  # The HTTP method, or else how the request arrived: "grpc", "handle" or "batch".
    path: str = ""
    route: str = ""  # The path's template.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    key: str | None = None  # The API key's name.
    model: str | None = None
    error: str | None = None
    runs: list[RunRecord] = field(default_factory=list)
    is_over: bool = False

    @property
    def outcome(self) -> str:
        """The request's outcome for logs: "ok", "cancelled", or the code of its first error."""
        failures = (run.outcome or CANCELLED for run in self.runs if run.outcome != OK)
        return self.error or next(failures, None) or _outcome_of_status(self.status or 0)


def _outcome_of_status(status: int) -> str:
    """Return "ok" or an error code for the HTTP status of a response that raised no exception."""
    if status == Unavailable.status:
        return str(Unavailable.code)
    return "invalid_value" if status >= 400 else OK


current_request: ContextVar[RequestRecord | None] = ContextVar("current_request", default=None)


def annotate(**fields: str | None) -> None:
    """Set fields of the current request's log record, such as `model`. Do nothing if it has no record."""
    if record := current_request.get():
        for name, value in fields.items():
            setattr(record, name, value)
