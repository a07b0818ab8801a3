"""Finds the tokens behind each part of a streamed text, so that the part can carry their logprobs."""

import codecs
from collections import deque
from collections.abc import Iterable

from aviary.engine.request import Logprob


class TokenSpans:
    """Queues a text's tokens, each with the offsets of the characters that it helps to spell."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0
        self._spans: deque[tuple[int, int, Logprob]] = deque()

    def extend(self, entries: Iterable[Logprob]) -> None:
        """Add the next tokens, except those that the text does not show."""
        for entry in entries:
            if entry.shown:
                start = self._length
                self._length += len(self._decoder.decode(entry.piece))
                is_mid_character = bool(self._decoder.getstate()[0])
                self._spans.append((start, max(self._length + is_mid_character, start + 1), entry))

    def take(self, start: int, stop: int) -> tuple[Logprob, ...]:
        """Remove the tokens that begin before the character `stop`, and return those that pass `start`."""
        taken = []
        while self._spans and self._spans[0][0] < stop:
            _, end, entry = self._spans.popleft()
            if end > start:
                taken.append(entry)
        return tuple(taken)
