"""Parses a request's JSON. Parsed values take up to a hundred times their text, so they are counted first."""

import codecs
from typing import Any

import numpy as np
import pydantic_core

from aviary.errors import InvalidRequest
from aviary.files import UTF16_MARKS

MAX_NESTING = 200  # The JSON parser's own limit.
MAX_CONTAINERS, MAX_KEYS = 100_000, 300_000
# Within texts too, since some of those are parsed in turn, as a call's arguments are.
MAX_VALUES = 1_500_000


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    try:
        if body.startswith(UTF16_MARKS):
            body = body.decode("utf-16").encode()
        _refuse_crowded(body)
        parsed = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(f"The body is nested deeper than {MAX_NESTING} levels.") from None
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(parsed, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return parsed


def _refuse_crowded(body: bytes | bytearray) -> None:
    if len(body) <= MAX_CONTAINERS:
        return
    if _count(body, b"{[,") > MAX_VALUES:
        raise _too_many(MAX_VALUES, "commas and opening brackets")
    if _count(body, b"{[") > MAX_CONTAINERS or _count(body, b":") > MAX_KEYS:
        structure = _outside_strings(body)
        if _count(structure, b"{[") > MAX_CONTAINERS:
            raise _too_many(
                MAX_CONTAINERS, f"objects and arrays, or is nested deeper than {MAX_NESTING} levels"
            )
        if _count(structure, b":") > MAX_KEYS:
            raise _too_many(MAX_KEYS, "keys")


def _count(text: bytes | bytearray, signs: bytes) -> int:
    return sum(map(text.count, signs))


def _outside_strings(body: bytes | bytearray) -> bytes:
    unescaped = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(unescaped == ord('"'))
    return unescaped[~is_quoted].tobytes()


def _too_many(limit: int, what: str) -> InvalidRequest:
    return InvalidRequest(f"The body has more than {limit:,} {what}. Send less at a time.")
