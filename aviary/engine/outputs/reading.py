"""Reads a text that is still arriving. A parser is a generator, which yields whenever it needs more."""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

from aviary.engine.formats.description import ID, NUMBER, pieces

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Found = regex.Match[str] | None

SPACES = r"\s{0,16}"  # Bounded, so that a search takes linear time.
_WILDCARDS = {ID: r"[\w.:-]{0,64}", NUMBER: r"\d{1,6}"}


@lru_cache(1024)
def _compile(pattern: str) -> regex.Pattern[str]:
    """Compile a regex in which a dot matches line breaks too, and cache it."""
    return regex.compile(pattern, regex.DOTALL)


def _reaching_end(pattern: str) -> regex.Pattern[str]:
    """Compile a regex that tells whether more streamed text could still change a match of `pattern`.

    Used with `partial=True`, it matches only where trying `pattern` runs into the end of the text.
    """
    return _compile(f"(?:{pattern}).(?!)")


@lru_cache(1024)
def markup_pattern(markup: str, *, or_part: bool = False) -> str:
    """Return a regex for a model's markup, with optional whitespace between its tags and words.

    With `or_part`, any of those may be missing too.
    """
    parts = [_WILDCARDS.get(piece) or regex.escape(piece) for piece in pieces(markup) if piece.strip()]
    return "".join(f"(?:{SPACES}{part})?" for part in parts) if or_part else SPACES.join(parts)


class TextReader:
    """A buffer of streamed text, whose matches do not depend on how the text was chunked."""

    def __init__(self) -> None:
        self.rest = ""
        self.has_ended = self.was_cut = False

    def peek(self, pattern: str) -> Reading[Found]:
        """Match the regex `pattern` at the start of the unread text, without consuming it.

        This coroutine yields until more text cannot change the result, and returns the match or None.
        """
        while not self.has_ended and _reaching_end(pattern).match(self.rest, partial=True):
            yield
        return _compile(pattern).match(self.rest)

    def take(self, pattern: str) -> Reading[Found]:
        """Match as `peek` does, and consume what matched."""
        if found := (yield from self.peek(pattern)):
            self.rest = self.rest[found.end() :]
        return found

    def pass_until(self, pattern: str, emit: Callable[[str], None]) -> Reading[Found]:
        """Emit text up to the first match of `pattern`, and return that match, unconsumed, or None.

        If the text ends in a partial match, that is left in `rest`.
        """
        while True:
            found = _compile(pattern).search(self.rest)
            unsure = (
                None if found and self.has_ended else _reaching_end(pattern).search(self.rest, partial=True)
            )
            is_sure = found and (not unsure or found.start() < unsure.start())
            first = found if is_sure else unsure
            if start := first.start() if first else len(self.rest):
                emit(self.rest[:start])
                self.rest = self.rest[start:]
            if is_sure or self.has_ended:
                return _compile(pattern).match(self.rest)
            yield

    def take_all(self) -> str:
        """Consume and return all the text that has arrived."""
        rest, self.rest = self.rest, ""
        return rest
