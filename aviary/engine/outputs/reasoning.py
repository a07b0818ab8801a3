"""Follows an answer's reasoning token by token, so that its count does not depend on how it is delivered."""

from aviary.engine.request import Reasoning


class ReasoningCounter:
    """Counts an answer's reasoning tokens, including its opener and closer, and enforces its budget."""

    def __init__(self, reasoning: Reasoning) -> None:
        self.is_over = False
        self._open, self._close = reasoning.opener.strip().encode(), reasoning.closer.strip().encode()
        self._has_begun, self._left, self._closing = reasoning.has_begun, reasoning.budget, reasoning.closing
        self._tail = b""
        self._uncounted = self._forced = 0

    @property
    def forced_token(self) -> int | None:
        """The next token of the closing tag, such as </think>, to force once the reasoning budget is spent.

        It is None before that, and while a UTF-8 character is incomplete.
        """
        if self._left is None or self._left > 0 or not self._has_begun or self._forced >= len(self._closing):
            return None
        is_mid_character = self._tail.decode(errors="replace").endswith("\ufffd") and self._left > -4
        return None if is_mid_character and not self._forced else self._closing[self._forced]

    def count(self, piece: bytes) -> int:
        """Take the next token's bytes, and return how many more tokens are now known to be reasoning.

        Those are charged to the budget. `is_over` is set once the reasoning has closed, or can no longer
        open.
        """
        self._forced += self.forced_token is not None
        text = self._tail + piece
        self._uncounted += 1
        if not self._has_begun:
            self._tail = text = text.lstrip()
            self._has_begun = text.startswith(self._open)
            if not self._has_begun:
                self.is_over = not self._open.startswith(text)
                return 0
        self.is_over, self._tail = self._close in text, text[-len(self._close) - 4 :]
        counted, self._uncounted = self._uncounted, 0
        if self._left is not None:
            self._left -= counted
        return counted
