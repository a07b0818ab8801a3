"""Converts an upstream's error response to an error for the caller, with the API key redacted."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from aviary.errors import AviaryError, ContextTooLong, InvalidRequest, UpstreamBusy, UpstreamFailed

CALLERS_MISTAKES = (400, 413, 422)
_MAX_MESSAGE_LENGTH = 1000
_MAX_RETRY_S = 600
_KEY_PIECE = 8  # A word that shares so many characters in a row with the key is hidden.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|prompt is too long|maximum model length|reduce the length", re.I
)
_CAUSES = {
    **dict.fromkeys((401, 403), "refused this service's key"),
    404: "has no such model or route",
    **dict.fromkeys((301, 302, 303, 307, 308), "sent a redirect, which is never followed"),
}


def read_error(body: bytes) -> Any:
    """Return the `error` or `detail` of an HTTP error response's body, or else its whole JSON or its text."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        parsed = msgspec.json.decode(body)
        return parsed.get("error") or parsed.get("detail") or parsed if isinstance(parsed, dict) else parsed
    return body.decode(errors="replace")


def describe_error(error: Any, key: str) -> str:
    """Return an upstream's error message, truncated, with any word that has part of the API key hidden."""
    text = str(error.get("message") or error if isinstance(error, dict) else error)
    text = text[: _MAX_MESSAGE_LENGTH + len(key)]
    pieces = {key[at : at + _KEY_PIECE] for at in range(max(len(key) - _KEY_PIECE + 1, 1))} if key else set()

    def hide(word: re.Match[str]) -> str:
        """Return a word, or "[hidden]" if it contains a piece of the key."""
        return "[hidden]" if any(piece in word[0] for piece in pieces) else word[0]

    return re.sub(r"\S+", hide, text)[:_MAX_MESSAGE_LENGTH]


def retry_after_s(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait that Retry-After or retry-after-ms asks for, up to ten minutes, or 0."""
    given, seconds = headers.get("retry-after", ""), 0.0
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(given).timestamp() - time.time()
    for text, unit in ((given, 1), (headers.get("retry-after-ms", ""), 0.001)):
        with suppress(ValueError):
            seconds = float(text) * unit
    return min(seconds, _MAX_RETRY_S) if seconds > 0 else 0


def retry_header(seconds: float) -> dict[str, str]:
    """Return a Retry-After header for this wait, rounded up to at least one second."""
    return {"retry-after": str(max(math.ceil(seconds), 1))}


def as_callers_mistake(model: str, error: Any, key: str) -> InvalidRequest:
    """Return InvalidRequest, or ContextTooLong, for the `error` in an upstream's 400, 413 or 422 response.

    The message quotes the upstream's, with the API key `key` redacted.
    """
    words = describe_error(error, key)
    if _TOO_LONG.search(words) or (isinstance(error, dict) and error.get("code") == ContextTooLong.code):
        # Clients such as LiteLLM recognise this error by OpenAI's opening words.
        return ContextTooLong(f"This model's maximum context length is exceeded. Its server says: {words}")
    return InvalidRequest(f"The server behind {model} refused the request: {words}")


def as_failure(model: str, status: int, wait_s: float) -> AviaryError:
    """Return UpstreamBusy for a 429, and UpstreamFailed for any other status that is not the caller's fault.

    `wait_s` becomes Retry-After. The response's body is left out, since it may reveal details of the
    operator's account.
    """
    if status == 429:
        return UpstreamBusy(f"The server behind {model} is at its limit.", headers=retry_header(wait_s))
    cause = f"{_CAUSES.get(status, 'failed')} (HTTP {status})"
    return UpstreamFailed(
        f"The server behind {model} {cause}.", headers=retry_header(wait_s) if wait_s else {}
    )
