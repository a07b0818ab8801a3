"""How many draft tokens are worth checking. Pure.

A draft token is accepted only if it is the very token that the sampler draws at its position, so speculation
changes the speed and never the text.
"""

from typing import Protocol

from aviary.engine.core.generation import Generation

# Reading the weights takes a CPU as long as multiplying about four rows, so the first few are nearly free.
FREE_ROWS = 4
MOST_ROWS = 8
_PAID_ROW_ODDS = 0.5  # How likely a draft token must be to be worth a row beyond those.


class Proposer(Protocol):
    least_odds: float  # Below this, a draft token costs more to make than it can be expected to save.

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """A pass has begun, on so many tokens of each from a position on. A busy engine does not say."""

    def propose(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Return at most so many tokens for each."""

    def progress(self) -> int: ...


def share_rows(rates: list[float], limits: list[int], least_odds: float) -> list[int]:
    """Give the step's spare rows to the likeliest draft tokens. A busy engine has none."""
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
