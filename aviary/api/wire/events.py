"""Server-sent events. This is the path of every token, so a stream has one task beside its request's own."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from aviary.api.wire.encoding import PIECE_BYTES, Json, encode_pieces
from aviary.api.wire.positions import Progress

UNREAD_S = 60  # A client that takes nothing for so long is dropped.
_CHECK_S = 5
# With a blank line after it, OpenAI's SDK would see an empty event in a stream that has ids.
_COMMENT = b": ping\n"
_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


def event(body: Json, name: str | None = None, progress: Progress | None = None) -> Iterable[bytes]:
    """Nothing, if the client has had it. An event without `progress` has no id."""
    if (line := progress.id_line() if progress else "") is None:
        return ()
    return encode_pieces(body, f"{line}event: {name}\ndata: " if name else f"{line}data: ", "\n\n")


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(self, pieces: AsyncIterator[bytes], keep_alive_s: float, ping: Json | None = None) -> None:
        """Without a `ping` event, comments keep it alive."""
        self.status_code, self.background = 200, None
        self.init_headers(_HEADERS)
        self._pieces, self._keep_alive_s = pieces, keep_alive_s
        self._ping = b"".join(event(ping, ping["type"])) if ping else _COMMENT
        self._writing_since: float | None = None
        self._is_mid_event = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        watcher = asyncio.create_task(self._watch(send, asyncio.current_task()))
        try:
            async for piece in self._pieces:
                self._writing_since = time.monotonic()
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                self._writing_since = None
                self._is_mid_event = len(piece) >= PIECE_BYTES and not piece.endswith(b"\n\n")
                if len(piece) >= PIECE_BYTES:
                    await asyncio.sleep(0)
        finally:
            watcher.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _watch(self, send: Send, writer: asyncio.Task[object] | None) -> None:
        due = time.monotonic() + self._keep_alive_s
        while writer:
            await asyncio.sleep(min(due - time.monotonic(), _CHECK_S))
            now = time.monotonic()
            if self._writing_since is not None and now - self._writing_since > UNREAD_S:
                writer.cancel()
            if now >= due:
                due = now + self._keep_alive_s
                if self._writing_since is None and not self._is_mid_event:
                    await send({"type": "http.response.body", "body": self._ping, "more_body": True})
