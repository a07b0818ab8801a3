"""Turns token bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence
from copy import copy


def split_at_possible_start(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """Split off the longest tail of `text` that could still grow into a marker."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        tail = text[start:]
        if any(marker.startswith(tail) for marker in markers):
            return text[:start], tail
    return text, ""


class TextStream:
    def __init__(
        self, stops: Sequence[str] = (), *, before: bytes = b"", strip_first_space: bool = False
    ) -> None:
        """`before` is the end of the prompt, which may stop in the middle of a character."""
        self.stopped = False
        self._stops = stops
        self._strip_space = strip_first_space
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(before)

    def fork(self) -> "TextStream":
        twin = copy(self)
        twin._decoder = copy(self._decoder)
        return twin

    def trim(self, piece: bytes) -> bytes:
        """Return a piece as the text will have it."""
        if self._strip_space and piece:
            self._strip_space = False
            return piece.removeprefix(b" ")
        return piece

    def push(self, piece: bytes, *, may_stop: bool = True) -> str:
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text
        if may_stop and (starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]):
            self.stopped = True
            return text[: min(starts)]
        text, self._held = split_at_possible_start(text, self._stops)
        return text

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)
