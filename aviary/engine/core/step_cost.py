"""Learns how long a step takes on this machine, from the steps that have run. It sees sizes, never tokens."""

import math
from collections.abc import Iterable
from operator import mul
from typing import NamedTuple


class StepSize(NamedTuple):
    """The amounts of work that a step's time is a weighted sum of."""

    passes: float  # Forward passes. Each reads all the weights.
    rows: float
    logit_rows: float
    keys: float  # Cached keys read. Each sequence reads its own once, for all of its rows.
    scores: float  # Attention scores: pairs of a row and a key.

    @classmethod
    def of(cls, runs: Iterable[tuple[int, int, int]]) -> "StepSize":
        """Total a batch's work, given each sequence's (first position, tokens, tokens that need logits)."""
        rows = logit_rows = keys = scores = 0
        for start, count, outputs in runs:
            rows, logit_rows, keys = rows + count, logit_rows + outputs, keys + start
            scores += count * (start + count // 2)
        return cls(1, rows, logit_rows, keys, scores)


_INITIAL_WEIGHTS = StepSize(1, 0.05, 0.01, 7e-5, 1e-5)  # The initial weights, from a small model on a CPU.
# A step that takes longer than expected raises all weights a little, as when the machine is busy, and each
# further by its share of that step.
_COMMON_RATE, _OWN_RATE = 0.1, 0.3
_MAX_LOG_ERROR = math.log(2)  # Errors are clipped, so one stall cannot undo what was learnt.


class StepCost:
    """An online linear model that predicts a step's duration from its `StepSize`."""

    def __init__(self) -> None:
        self._weights: list[float] = list(_INITIAL_WEIGHTS)
        self._is_measured = False

    def seconds(self, size: StepSize) -> float:
        """Predict the duration of a step of this size."""
        return float(sum(map(mul, self._weights, size)))

    def draft_seconds(self, position: int) -> float:
        """Predict the seconds that one more draft token at `position` adds to a step."""
        return self.seconds(StepSize(0, 1, 1, 0, position))

    def record(self, size: StepSize, seconds: float) -> None:
        """Update the model with one step's measured duration."""
        expected = self.seconds(size)
        ratio = max(seconds, 1e-9) / expected
        if not self._is_measured:
            self._weights, self._is_measured = [weight * ratio for weight in self._weights], True
            return
        log_error = min(max(math.log(ratio), -_MAX_LOG_ERROR), _MAX_LOG_ERROR)
        self._weights = [
            weight * math.exp(log_error * (_COMMON_RATE + _OWN_RATE * weight * amount / expected))
            for weight, amount in zip(self._weights, size, strict=True)
        ]
