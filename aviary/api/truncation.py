"""Tells a caller how many of its inputs were cut."""

from aviary.engine.request import Prepared

TRUNCATED_HEADER = "x-aviary-truncated"


def note_truncated(headers: dict[str, str], prepared: Prepared) -> None:
    """Set the x-aviary-truncated header to the number of truncated inputs, if there are any."""
    if prepared.truncated:
        headers[TRUNCATED_HEADER] = str(prepared.truncated)
