"""Writes one log line for each request, exports its trace, and counts refused requests."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aviary.api.health import is_probe
from aviary.api.records import CANCELLED, OK, RequestRecord, current_request
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError
from aviary.service.metrics import REFUSED, WHOLE_SERVICE, Counters

if TYPE_CHECKING:
    from aviary.api.observability.traces import Tracer

_MAX_TEXT_LENGTH = 200  # For the fields that a caller chooses, such as the id and the path.
_PLAIN = re.compile(r"[\w./:+@-]+", re.ASCII)


def outcome_of(error: BaseException) -> str:
    """Return the outcome label for a request that raised: its error code, or `cancelled`."""
    if not isinstance(error, Exception):
        return CANCELLED
    return str(error.code if isinstance(error, AviaryError) else AviaryError.code)


class RequestJournal:
    """Logs, traces and counts requests as they end."""

    def __init__(
        self,
        write: Callable[[str], None],
        log_format: str,
        counters: Counters,
        tracer: "Tracer | None" = None,
    ) -> None:
        """Set up the request log. `write` takes each line, as JSON or logfmt according to `log_format`."""
        self._write, self._counters, self._tracer = write, counters, tracer
        self._format = json.dumps if log_format == "json" else _as_text

    @contextmanager
    def request(self, method: str, path: str, headers: Mapping[str, str]) -> Iterator[RequestRecord]:
        """Yield a new log record for one request, and log it on exit with the tokens and latencies."""
        record = RequestRecord(
            method=method[:_MAX_TEXT_LENGTH], path=path[:_MAX_TEXT_LENGTH], headers=headers
        )
        record.route = "" if path.startswith("/") else path  # The gate sets an HTTP route once it matches.
        record.id = headers.get("x-request-id", "")[:_MAX_TEXT_LENGTH] or record.id
        current_request.set(record)  # Not reset: a generator may be closed from another task.
        try:
            yield record
        except BaseException as error:
            record.error = record.error or outcome_of(error)
            raise
        finally:
            self.finish(record)

    def finish(self, record: RequestRecord) -> None:
        """Log and trace an ended request, and count it if refused. Healthy probes and scrapes are skipped."""
        record.is_over = True
        if record.outcome == OK and (record.path == "/metrics" or is_probe(record.path)):
            return
        if _was_refused(record):
            self._counters.add(REFUSED, WHOLE_SERVICE, label=record.outcome)
        trace = self._tracer.export(record) if self._tracer else None
        fields = _log_fields(record) | {"trace_id": trace}
        self._write(self._format({name: value for name, value in fields.items() if value is not None}))

    def close(self) -> None:
        """Flush and stop the tracer, if there is one."""
        if self._tracer:
            self._tracer.close()


def open_journal(write: Callable[[str], None], service: ServiceConfig, counters: Counters) -> RequestJournal:
    """Return the request log, which sends its lines to `write`, and traces if telemetry is configured.

    The telemetry settings are put in this process's environment, where OpenTelemetry reads them.
    """
    if not service.telemetry:
        return RequestJournal(write, service.log_format, counters)
    os.environ.update(service.telemetry)
    from aviary.api.observability.traces import Tracer

    return RequestJournal(write, service.log_format, counters, Tracer())


class JournalMiddleware:
    def __init__(self, app: ASGIApp, journal: RequestJournal, *, sends_id: bool = False) -> None:
        """Wrap an app. `sends_id` adds the x-request-id header, which Serve's proxy adds otherwise."""
        self._app, self._journal, self._sends_id = app, journal, sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run an HTTP request and log it when it ends. One that sends no response counts as cancelled."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_and_note(message: Message) -> None:
            """Send an ASGI message, recording the response's status and adding its id if asked to."""
            if message["type"] == "http.response.start":
                record.status = message["status"]
                if self._sends_id:
                    MutableHeaders(scope=message)["x-request-id"] = record.id
            await send(message)

        with self._journal.request(scope["method"], scope["path"], Headers(scope=scope)) as record:
            await self._app(scope, receive, send_and_note)
            if record.status is None:
                record.error = CANCELLED
        return None


def _was_refused(record: RequestRecord) -> bool:
    """Return whether a request was rejected with an error, other than an internal one or a probe's.

    An HTTP request counts if its status is 400 or more, and any other if no prompt was accepted.
    """
    if record.outcome in (OK, CANCELLED, AviaryError.code) or is_probe(record.path):
        return False
    if record.status:
        return record.status >= 400
    return not any(run.prompt_tokens for run in record.runs)  # It did not come by HTTP.


def _log_fields(record: RequestRecord) -> dict[str, Any]:
    """Return the fields of a request's log line."""
    fields: dict[str, Any] = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": record.id,
        "method": record.method,
        "path": record.path or None,
        "status": record.status,
        "outcome": record.outcome,
        "model": record.model,
        "key": record.key,
        "duration_s": round(time.monotonic() - record.began, 4),
    }
    if runs := record.runs:
        fields["model"] = runs[0].model
        for name in ("queue_s", "first_token_s"):
            fields[name] = (seconds := getattr(runs[0], name)) and round(seconds, 4)
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            fields[name] = sum(getattr(run, name) for run in runs)
    return fields


def _as_text(fields: Mapping[str, Any]) -> str:
    """Format fields as logfmt. Quoting keeps a caller's text from forging a field or a line."""
    return " ".join(
        f"{name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}"
        for name, value in fields.items()
    )
