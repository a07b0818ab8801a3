"""JSON and server-sent events, as they go out."""

import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Response
from sse_starlette import EventSourceResponse, ServerSentEvent

# ASCII only: line-based clients would break an event at a raw U+2028 or U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=True, allow_nan=False).encode

Json = dict[str, Any]


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def event(body: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\ndata: {_encode(body)}\n\n" if name else f"data: {_encode(body)}\n\n").encode()


def event_stream(events: AsyncIterator[bytes], keep_alive_s: float, ping: Json | None = None) -> Response:
    """Without a `ping` event, comments keep it alive."""
    make_ping = ping and (lambda: ServerSentEvent(_encode(ping), event=ping["type"], sep="\n"))
    return EventSourceResponse(events, ping=keep_alive_s, sep="\n", ping_message_factory=make_ping or None)
