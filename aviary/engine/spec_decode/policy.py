"""Guesses at a sequence's next tokens, and how many are worth checking. Pure.

A guess is kept only if it is the very token that the sampler draws at its position, so guessing changes
the speed and never the text.
"""

from array import array
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from aviary.engine.core.generation import Generation

# Reading the weights takes a CPU as long as multiplying about four rows, so the first few are nearly free.
FREE_ROWS = 4
MOST_ROWS = 8
_PAID_ROW_ODDS = 0.5  # How likely a guess must be to be worth a row beyond those.

_NGRAM_SIZES = (8, 4, 3, 2)


class Guesser(Protocol):
    least_odds: float  # Below this, a guess costs more to make than it can be expected to save.

    def guess(self, wanted: dict["Generation", int]) -> dict["Generation", list[int]]:
        """Return at most so many tokens for each."""

    def progress(self) -> int: ...


class HitRate:
    """A running estimate of the chance that a guess is right, if those before it were."""

    _MEMORY = 0.93
    _RETURN = 0.03  # While nothing is guessed, hope returns at this pace, so that guessing is tried again.

    def __init__(self) -> None:
        self._hits, self._tries = 2.0, 3.0

    @property
    def value(self) -> float:
        return self._hits / self._tries

    def record(self, hit: bool) -> None:
        self._hits, self._tries = self._hits * self._MEMORY + hit, self._tries * self._MEMORY + 1

    def rest(self) -> None:
        self._hits, self._tries = self._hits + self._RETURN, self._tries + self._RETURN


def share_rows(rates: list[float], limits: list[int], least_odds: float) -> list[int]:
    """Give the step's spare rows to the likeliest guesses. A busy engine has none."""
    counts = [0] * len(rates)
    for rows in range(len(rates), MOST_ROWS):
        odds = [
            rate ** (count + 1) * (count < limit)
            for rate, count, limit in zip(rates, counts, limits, strict=True)
        ]
        if max(odds) < least_odds + (_PAID_ROW_ODDS if rows >= FREE_ROWS else 0):
            break
        counts[odds.index(max(odds))] += 1
    return counts


def look_up(tokens: list[int], count: int) -> list[int]:
    """Return what followed the last time that the text ended as it does now."""
    text = array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")  # One character a token.
    for size in _NGRAM_SIZES:
        if (found := text.rfind(text[-size:], 0, len(text) - 1)) >= 0:
            following = tokens[found + size : found + size + count]
            return (following * count)[:count]  # A match near the end is a loop.
    return []


class NgramGuesser:
    least_odds = 0.05

    def guess(self, wanted: dict["Generation", int]) -> dict["Generation", list[int]]:
        return {
            generation: look_up(generation.sequence.tokens, count) for generation, count in wanted.items()
        }

    def progress(self) -> int:
        return 0
