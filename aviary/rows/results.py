"""Converts a row's answer or error to its entry in the journal."""

from collections.abc import Callable

from aviary.errors import AviaryError
from aviary.rows.journal import Finished, Usage
from aviary.rows.lines import Json, json_line
from aviary.rows.requests import Row

Outcome = Json | AviaryError  # The body that the row's route answered with, or its error.
Shape = Callable[[Row, Outcome], Json]  # Makes a row's record in the output.


def error_record(row: Row, error: AviaryError) -> Json:
    """Return the `error` object in a failed row's output, with the row's line number."""
    return {"code": error.code, "message": str(error), "param": error.param, "line": row.line}


def finish(row: Row, outcome: Outcome, shape: Shape) -> Finished:
    """Return a batch row's entry for the journal: its position, failure flag, usage and output line.

    `outcome` is the response body or the error, and `shape` formats it as the output record.
    """
    failed = isinstance(outcome, AviaryError)
    usage = Usage() if isinstance(outcome, AviaryError) else _read_usage(outcome["usage"])
    return Finished(row.position, failed, usage, json_line(shape(row, outcome)))


def _read_usage(usage: Json) -> Usage:
    """Read a `usage` object in the format of either Chat Completions or Responses."""
    given, made = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    return Usage(
        usage[f"{given}_tokens"],
        usage.get(f"{made}_tokens", 0),
        usage.get(f"{given}_tokens_details", {}).get("cached_tokens", 0),
        usage.get(f"{made}_tokens_details", {}).get("reasoning_tokens", 0),
    )
