"""Parses the JSON of requests and batch rows, within limits on its size.

Parsed values take up to a hundred times the memory of their text, so they are counted first.
"""

from typing import Any

import numpy as np
import pydantic_core

from aviary.errors import InvalidRequest
from aviary.files import to_utf8

MAX_NESTING = 200  # The JSON parser's own limit.
MAX_CONTAINERS, MAX_KEYS = 100_000, 300_000
# This counts within strings too, since some are parsed in turn, as a tool call's arguments are.
MAX_VALUES = 1_500_000


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    """Parse a request body in UTF-8, -16 or -32. Raise InvalidRequest unless it is a JSON object."""
    try:
        parsed = parse_json(to_utf8(body), "The body")
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(parsed, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return parsed


def parse_json(utf8: bytes, subject: str, *, allow_nan: bool = False) -> Any:
    """Parse JSON within the limits on size and nesting.

    Raise ValueError if it is malformed. Past a limit, raise InvalidRequest, which calls the text `subject`.
    """
    if excess := _find_excess(utf8):
        raise InvalidRequest(f"{subject} has more than {excess}. Send less at a time.")
    try:
        return pydantic_core.from_json(utf8, allow_inf_nan=allow_nan)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(f"{subject} is nested deeper than {MAX_NESTING} levels.") from None
        raise


def _find_excess(utf8: bytes) -> str | None:
    """Describe the limit on values, containers or keys that JSON text exceeds, or return None."""
    if len(utf8) <= MAX_CONTAINERS:
        return None
    if _count(utf8, b"{[,") > MAX_VALUES:
        return f"{MAX_VALUES:,} commas and opening brackets"
    if _count(utf8, b"{[") > MAX_CONTAINERS or _count(utf8, b":") > MAX_KEYS:
        structure = _outside_strings(utf8)
        if _count(structure, b"{[") > MAX_CONTAINERS:
            return f"{MAX_CONTAINERS:,} objects and arrays, or is nested deeper than {MAX_NESTING} levels"
        if _count(structure, b":") > MAX_KEYS:
            return f"{MAX_KEYS:,} keys"
    return None


def _count(text: bytes, signs: bytes) -> int:
    """Count the bytes of `text` that are any of `signs`."""
    return sum(map(text.count, signs))


def _outside_strings(body: bytes) -> bytes:
    """Return JSON text with the contents of its strings removed."""
    unescaped = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(unescaped == ord('"'))
    return unescaped[~is_quoted].tobytes()
