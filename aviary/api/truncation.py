"""Tells a caller how many of its inputs were cut."""

from aviary.engine.request import Prepared

TRUNCATED_HEADER = "x-aviary-truncated"


def note_truncated(headers: dict[str, str], prepared: Prepared) -> None:
    """Set the response header that reports truncation, if any input was truncated."""
    if prepared.truncated:
        headers[TRUNCATED_HEADER] = str(prepared.truncated)
