"""Server-sent events. Every token passes through here, so a stream adds only one extra task."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

from fastapi import Response
from starlette.types import Receive, Scope, Send

from aviary.api.failures import as_known_error
from aviary.api.wire.encoding import PIECE_BYTES, Json, encode_pieces
from aviary.api.wire.positions import Progress
from aviary.errors import AviaryError

DONE = b"data: [DONE]\n\n"
UNREAD_S = 60  # A client that reads nothing for this long is dropped.
_CHECK_S = 5
_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


class Framing(NamedTuple):
    """How one protocol writes its streams."""

    describe_error: Callable[[AviaryError], Json]
    after_error: Callable[[AviaryError], Json] | None = None  # A last event, after the error's.
    is_named: bool = False  # An `event:` line repeats each event's `type`.
    is_numbered: bool = False  # Each event has a `sequence_number`.
    ping: Json | None = None  # The keep-alive event. Without one, comments serve.
    ending: bytes = b""  # Follows the last event of a stream that has not failed.
    is_json_lines: bool = False  # Each event is a bare line of JSON, as Ollama's are.


class EventStream(Response):
    """Sends events as they come, and a failure as the protocol's error event."""

    def __init__(
        self,
        events: AsyncIterator[Json],
        framing: Framing,
        keep_alive_s: float,
        progress: Progress | None = None,
        *,
        skipped: int = 0,
    ) -> None:
        """Create a response that streams `events`, with a keep-alive every `keep_alive_s` seconds.

        With `progress`, events get SSE ids, and those that a resuming client already has are skipped. Without
        it, `sequence_number` starts at `skipped`.
        """
        self.status_code, self.background = 200, None
        self.media_type = "application/x-ndjson" if framing.is_json_lines else "text/event-stream"
        self.init_headers(_HEADERS)
        self._events, self._framing, self._progress = events, framing, progress
        self._keep_alive_s = keep_alive_s
        self._sent = progress.total if progress else skipped
        self._writing_since: float | None = None
        self._is_mid_event = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the events to the client as they come, with periodic keep-alives."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        watcher = asyncio.create_task(self._watch(send, asyncio.current_task()))
        try:
            async for piece in self._pieces():
                self._writing_since = time.monotonic()
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                self._writing_since = None
                self._is_mid_event = len(piece) >= PIECE_BYTES and not piece.endswith(b"\n")
                if len(piece) >= PIECE_BYTES:
                    await asyncio.sleep(0)
        finally:
            watcher.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _pieces(self) -> AsyncIterator[bytes]:
        """Yield the encoded events that the client lacks, then the protocol's terminator or error events."""
        try:
            async for event in self._events:
                id_line = self._progress.id_line() if self._progress else ""
                if id_line is not None:
                    for piece in self._encode(event, id_line):
                        yield piece
                    self._sent += 1
        except Exception as failure:
            error = as_known_error(failure)
            for describe in filter(None, (self._framing.describe_error, self._framing.after_error)):
                yield b"".join(self._encode(describe(error)))
                self._sent += 1
        else:
            if self._framing.ending:
                yield self._framing.ending

    def _encode(self, event: Json, id_line: str = "") -> Iterable[bytes]:
        """Encode one event in the protocol's framing, after `id_line`."""
        if self._framing.is_json_lines:
            return encode_pieces(event, after="\n")
        if self._framing.is_numbered:
            event = event | {"sequence_number": self._sent}
        name_line = f"event: {event['type']}\n" if self._framing.is_named else ""
        return encode_pieces(event, f"{id_line}{name_line}data: ", "\n\n")

    def _ping(self) -> bytes:
        """Return a keep-alive: the protocol's own event, or else an SSE comment."""
        if self._framing.ping:
            return b"".join(self._encode(self._framing.ping))
        # Simple readers cut a stream at blank lines, and would drop the event that shared a comment's part.
        # But once a stream has had an id, OpenAI's SDK takes a blank line for an empty event.
        return b": ping\n" if self._progress else b": ping\n\n"

    async def _watch(self, send: Send, writer: asyncio.Task[object] | None) -> None:
        """Send the keep-alives, and cancel the task `writer` if the client has stopped reading."""
        due = time.monotonic() + self._keep_alive_s
        while writer:
            await asyncio.sleep(min(due - time.monotonic(), _CHECK_S))
            now = time.monotonic()
            if self._writing_since is not None and now - self._writing_since > UNREAD_S:
                writer.cancel()
            if now >= due:
                due = now + self._keep_alive_s
                if self._writing_since is None and not self._is_mid_event:
                    await send({"type": "http.response.body", "body": self._ping(), "more_body": True})
