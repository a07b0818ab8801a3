"""Counts an answer's reasoning token by token, so that the count does not depend on how it is delivered."""

from aviary.engine.tool_formats import END_THINK, THINK

_OPEN, _CLOSE = THINK.encode(), END_THINK.encode()


class ReasoningCounter:
    """The tokens that open and close the reasoning are part of it."""

    def __init__(self, has_begun: bool) -> None:
        self.is_over = False
        self._has_begun = has_begun
        self._tail = b""
        self._uncounted = 0

    def count(self, piece: bytes) -> int:
        """Take the next token. Returns how many more tokens are now known to be reasoning."""
        text = self._tail + piece
        self._uncounted += 1
        if not self._has_begun:
            self._tail = text = text.lstrip()
            self._has_begun = text.startswith(_OPEN)
            if not self._has_begun:
                self.is_over = not _OPEN.startswith(text)
                return 0
        self.is_over, self._tail = _CLOSE in text, text[-len(_CLOSE) :]
        counted, self._uncounted = self._uncounted, 0
        return counted
