"""OpenTelemetry spans. They are made when a request ends, from its record, so a token costs nothing."""

import os
import time
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from aviary.api.records import RequestRecord, RunRecord
from aviary.errors import AviaryError, Unavailable

_OUR_FAULTS = (AviaryError.code, Unavailable.code)
_OPERATIONS = {"generate": "text_completion", "embed": "embeddings"}  # As the conventions name them.


class Tracer:
    """Exports requests as spans, as the OTEL_ variables configure it.

    It does not use the global provider, which Ray or another application may have set.
    """

    def __init__(self) -> None:
        """Set up a batching OTLP exporter. The service's name is "aviary" unless the environment has one."""
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.getenv(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        self._provider = TracerProvider(resource=Resource.create({} if named else {"service.name": "aviary"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("aviary")
        self._propagator = TraceContextTextMapPropagator()

    def export(self, record: RequestRecord) -> str | None:
        """Export the spans of a finished request. Return its trace's id, or None if it is not sampled."""
        carried = {name: record.headers[name] for name in self._propagator.fields if name in record.headers}
        attributes: dict[str, Any] = {"aviary.request_id": record.id, "aviary.outcome": record.outcome}
        if record.status:
            attributes["http.request.method"], attributes["url.path"] = record.method, record.path
            attributes["http.response.status_code"] = record.status
        span = self._tracer.start_span(
            f"{record.method} {record.route}".strip(),
            self._propagator.extract(carried, Context()),
            SpanKind.SERVER,
            attributes,
            start_time=_nanoseconds(record.began),
        )
        if not span.is_recording():
            return None
        for run in record.runs:
            self._export_run(run, set_span_in_context(span))
        _end_span(span, time.monotonic(), record.outcome)
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Flush the pending spans, and stop exporting."""
        self._provider.shutdown()

    def _export_run(self, run: RunRecord, parent: Context) -> None:
        """Export a model run's span, with children for its queue, prefill and decode stages."""
        operation = "chat" if run.is_chat and run.task == "generate" else _OPERATIONS.get(run.task, run.task)
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "aviary",
            "gen_ai.request.model": run.model,
            "gen_ai.response.model": run.model,
            "gen_ai.usage.cache_read.input_tokens": run.cached_tokens,
            "gen_ai.usage.input_tokens": run.prompt_tokens,
            "gen_ai.usage.output_tokens": run.completion_tokens,
            "aviary.cached_tokens": run.cached_tokens,
        }
        span = self._tracer.start_span(
            f"{operation} {run.model}", parent, attributes=attributes, start_time=_nanoseconds(run.began)
        )
        within, start = set_span_in_context(span), 0.0
        for name, end in (("queue", run.queue_s), ("prefill", run.first_token_s), ("decode", run.duration_s)):
            if end is None:
                break
            stage = self._tracer.start_span(name, within, start_time=_nanoseconds(run.began + start))
            stage.end(_nanoseconds(run.began + end))
            start = end
        _end_span(span, run.began + run.duration_s, run.outcome)


def _end_span(span: Span, moment: float, outcome: str | None) -> None:
    """End a span at a monotonic time, and mark it as an error if the outcome is the server's fault."""
    if outcome in _OUR_FAULTS:
        span.set_attribute("error.type", str(outcome))
        span.set_status(StatusCode.ERROR)
    span.end(_nanoseconds(moment))


def _nanoseconds(moment: float) -> int:
    """Convert a monotonic time to nanoseconds since the epoch."""
    return time.time_ns() + int((moment - time.monotonic()) * 1e9)
