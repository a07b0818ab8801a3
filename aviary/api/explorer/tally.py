"""A vote, and what votes add up to."""

from collections import Counter, defaultdict
from itertools import permutations
from typing import Any, NamedTuple

Points = dict[tuple[str, str], float]  # What one model has scored against another.

_SPEEDS = ("first_token_s", "tokens_per_s")


class BallotEntry(NamedTuple):
    model: str
    first_token_s: float | None
    tokens_per_s: float | None


class Vote(NamedTuple):
    voter: str
    time: float
    winner: str | None  # None is a tie.
    entries: list[BallotEntry]


class Tally:
    """Sums votes into each model's counts and speeds, and its points against every other."""

    def __init__(self) -> None:
        self.points: Points = defaultdict(float)
        self._sums: defaultdict[str, Counter[str]] = defaultdict(Counter)  # By model.

    def add(self, vote: Vote) -> None:
        """Count a vote. A win scores 1 against each loser, and a tie 0.5 against each other model."""
        for entry in vote.entries:
            sums = self._sums[entry.model]
            sums["contests"] += 1
            sums["wins"] += vote.winner == entry.model
            sums["ties"] += vote.winner is None
            for speed in _SPEEDS:
                if (value := getattr(entry, speed)) is not None:
                    sums[speed] += value
                    sums[f"{speed} count"] += 1
        for one, other in permutations(vote.entries, 2):
            if vote.winner in (None, one.model):  # A vote says nothing about how its two losers compare.
                self.points[one.model, other.model] += 1 if vote.winner else 0.5

    def merge(self, other: "Tally") -> None:
        """Add another tally's counts and points to this one."""
        for model, sums in other._sums.items():
            self._sums[model].update(sums)
        for pair, points in other.points.items():
            self.points[pair] += points

    def rows(self) -> list[dict[str, Any]]:
        """Return a dict for each model: its contests, wins, ties, and mean TTFT and tokens per second."""
        return [
            {"model": model}
            | {name: sums[name] for name in ("contests", "wins", "ties")}
            | {speed: sums[speed] / count if (count := sums[f"{speed} count"]) else None for speed in _SPEEDS}
            for model, sums in self._sums.items()
        ]
