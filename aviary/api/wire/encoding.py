"""Encodes JSON responses. A large body is made in pieces, so that other requests go on meanwhile."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import chain, zip_longest
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

Json = dict[str, Any]

PIECE_BYTES = 1 << 17
_ARRAY_MARK = secrets.token_hex(16)


class LazyArray:
    """An array that may be long. Each item is rendered as it is written."""

    def __init__(self, render: Callable[[Any], Any], values: Iterable[Any] = ()) -> None:
        """Hold `values`. `render` turns each into JSON data when the array is encoded."""
        self.render, self.values = render, list(values)

    def __len__(self) -> int:
        return len(self.values)


Document = Json | list[Json] | LazyArray


def _encoder(on_lazy: Callable[[LazyArray], object] | None = None) -> Callable[[Any], str]:
    """Return a compact JSON encoding function. `on_lazy` returns what to write for each `LazyArray`."""
    # ASCII only: line-based clients would break an event at a raw U+2028 or U+0085.
    return json.JSONEncoder(
        separators=(",", ":"), allow_nan=False, check_circular=False, default=on_lazy
    ).encode


_encode = _encoder()


def encode_pieces(body: Document, before: str = "", after: str = "") -> Iterable[bytes]:
    """Encode a body as JSON between `before` and `after`, and return its bytes in pieces.

    Only a body with a `LazyArray` is split. All its pieces but the last have at least PIECE_BYTES.
    """
    try:
        return ((before + _encode(body) + after).encode(),)
    except TypeError:
        return _join_into_pieces(chain([before], _fragments(body), [after]))


def _fragments(body: Document) -> Iterator[str]:
    """Yield a body's JSON text in fragments, rendering its lazy arrays one item at a time."""
    arrays: list[LazyArray] = []

    def set_aside(array: LazyArray) -> str:
        """Save a lazy array for later, and return the placeholder that marks its position."""
        arrays.append(array)
        return _ARRAY_MARK

    for text, array in zip_longest(_encoder(set_aside)(body).split(f'"{_ARRAY_MARK}"'), arrays):
        yield text
        if array is not None:
            yield "["
            for at, value in enumerate(array.values):
                yield "," * bool(at) + _encode(array.render(value))
            yield "]"


def _join_into_pieces(fragments: Iterable[str]) -> Iterator[bytes]:
    """Join text fragments into pieces of at least PIECE_BYTES, except for the last."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode()
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


async def _yielding_to_loop(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the pieces, and let other tasks run after each."""
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)


async def encode_whole(body: Json) -> bytes:
    """Encode a body as JSON bytes, letting other tasks run while a large one is encoded."""
    return b"".join([piece async for piece in _yielding_to_loop(encode_pieces(body))])


def json_response(body: Document, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a JSON response, streamed in pieces if it is large and has a `LazyArray`."""
    pieces = iter(encode_pieces(body))
    if len(first := next(pieces)) < PIECE_BYTES or not (second := next(pieces, b"")):
        return Response(first, status, headers, "application/json")
    return StreamingResponse(
        _yielding_to_loop(chain([first, second], pieces)), status, headers, "application/json"
    )


async def read_body(response: Response) -> bytes:
    """Return the whole body of a response that `json_response` has made."""
    if isinstance(response, StreamingResponse):
        return b"".join([piece async for piece in response.body_iterator])  # type: ignore[misc]
    return bytes(response.body)
