"""Turns token bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Collection, Sequence
from copy import copy

# Stand-ins for hidden tokens. Unicode reserves these for internal use.
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


def split_at_possible_start(text: str, markers: Collection[str]) -> tuple[str, str]:
    """Split `text` in two, the second part being its longest tail that could still grow into a marker."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        tail = text[start:]
        if any(marker.startswith(tail) for marker in markers):
            return text[:start], tail
    return text, ""


class TextStream:
    """An incremental detokenizer that holds back partial characters and possible stop strings."""

    def __init__(
        self,
        stops: Sequence[str] = (),
        *,
        before: bytes = b"",
        strip_first_space: bool = False,
        keeps_stop: bool = False,
        hidden: Sequence[bytes] = (),
    ) -> None:
        """Start a text that ends at any of `stops`, and includes that one if it `keeps_stop`.

        `before` is the end of the prompt, which may stop in the middle of a character.

        `hidden` are special tokens that the text leaves out, but that are part of a stop string.
        """
        self.stop_string: str | None = None
        self._keeps_stop = keeps_stop
        self._stand_ins = dict(zip(hidden, _NONCHARACTERS, strict=False))
        self._stops = {stop: stop for stop in stops} | {self._with_stand_ins(stop): stop for stop in stops}
        self._strip_space = strip_first_space
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(before)

    def _with_stand_ins(self, stop: str) -> str:
        """Replace special tokens in a stop string by reserved characters.

        The output leaves those tokens out, so the same characters stand for them there while stops are
        matched.
        """
        for piece, stand_in in self._stand_ins.items():
            stop = stop.replace(piece.decode(), stand_in)
        return stop

    def fork(self) -> "TextStream":
        """Return an independent copy, for another beam."""
        twin = copy(self)
        twin._decoder = copy(self._decoder)
        return twin

    def trim(self, piece: bytes) -> bytes:
        """Return a token's bytes, without the leading space that SentencePiece puts on a text's first."""
        if self._strip_space and piece:
            self._strip_space = False
            return piece.removeprefix(b" ")
        return piece

    def push(self, piece: bytes, *, may_stop: bool = True, is_shown: bool = True) -> str:
        """Add a token's bytes, and return the new text, less any partial character or partial stop string.

        If `may_stop`, a stop string ends the text and sets `stop_string`. A special token that is not
        `is_shown` adds no text, but can be part of a stop string.
        """
        text = self._held + (self._decoder.decode(piece) if is_shown else self._stand_ins.get(piece, ""))
        if not self._stops:
            return text
        if may_stop and (starts := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]):
            start, stop = min(starts)
            self.stop_string = self._stops[stop]
            return self._without_stand_ins(text[:start]) + self.stop_string * self._keeps_stop
        text, self._held = split_at_possible_start(text, self._stops)
        return self._without_stand_ins(text)

    def flush(self) -> str:
        """Return the text that was held back, unless a stop string ended the answer."""
        return (
            ""
            if self.stop_string
            else self._without_stand_ins(self._held) + self._decoder.decode(b"", final=True)
        )

    def _without_stand_ins(self, text: str) -> str:
        """Remove the reserved characters that stood for hidden special tokens in stop string matching."""
        for stand_in in self._stand_ins.values():
            text = text.replace(stand_in, "")
        return text
