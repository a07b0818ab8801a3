"""Reports ignored parameters and warnings in response headers, and logs each of them once."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote

logger = logging.getLogger(__name__)

IGNORED_HEADER, WARNING_HEADER = "x-aviary-ignored", "x-aviary-warning"
_MAX_NAMES, _MAX_NAME_LENGTH, _MAX_LOGGED = 30, 64, 1000

_logged: set[str] = set()
_left_out: ContextVar[dict[str, None] | None] = ContextVar("left_out", default=None)


def leave_out(*names: str) -> None:
    """Note parts of the current request as ignored, for the x-aviary-ignored header.

    Outside a `reporting_ignored` block, this does nothing.
    """
    if (noted := _left_out.get()) is not None and len(noted) < _MAX_NAMES:
        noted.update(dict.fromkeys(names[:_MAX_NAMES]))


@contextmanager
def reporting_ignored(headers: dict[str, str]) -> Iterator[None]:
    """Collect the names given to `leave_out` within the block, and add them to `headers`."""
    token = _left_out.set(noted := dict[str, None]())
    try:
        yield
    finally:
        _left_out.reset(token)
        if noted:
            note_ignored(headers, noted)


def note_ignored(headers: dict[str, str], names: Iterable[str]) -> None:
    """Add names to the x-aviary-ignored header, escaped since they are a caller's text, and log each once."""
    escaped = [
        quote(name[:_MAX_NAME_LENGTH], safe="[]:", errors="replace")[: 3 * _MAX_NAME_LENGTH] for name in names
    ]
    listed = list(dict.fromkeys(filter(None, [*headers.get(IGNORED_HEADER, "").split(", "), *escaped])))
    if listed:
        headers[IGNORED_HEADER] = ", ".join(listed[:_MAX_NAMES])
    for name in escaped[:_MAX_NAMES]:
        _log_once(f"A request had {name}, which has no effect here.")


def note_warnings(headers: dict[str, str], warnings: Iterable[str]) -> None:
    """Put the last of the warnings in the x-aviary-warning header, and log each once."""
    for warning in warnings:
        headers[WARNING_HEADER] = warning
        _log_once(warning)


def _log_once(line: str) -> None:
    if line not in _logged and len(_logged) < _MAX_LOGGED:
        _logged.add(line)
        logger.warning("%s", line)
