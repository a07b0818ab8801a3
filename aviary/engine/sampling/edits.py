"""The changes that jobs want made to their rows of logits. A runner makes them all in a few operations."""

from collections import Counter
from collections.abc import Collection
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aviary.engine.request import Sampling, Tokens


class Entries:
    """Sparse changes to logits, as parallel arrays of rows, tokens and values."""

    def __init__(self) -> None:
        self.parts: list[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]] = []

    def add(self, row: int, tokens: Collection[int], values: NDArray[Any] | float) -> None:
        """Record a bias or penalty for `tokens` in logits `row`: one value for all, or one for each."""
        indexes = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64, len(tokens))
        self.parts.append((np.full_like(indexes, row), indexes, np.full(len(indexes), values, np.float32)))


class Edits:
    """All changes to a step's logits. They apply in the order of the attributes."""

    def __init__(self) -> None:
        self.biases, self.repeats, self.penalties = Entries(), Entries(), Entries()
        self.allowed: dict[int, bytes] = {}  # By row, the grammar's bitmask of allowed tokens.


class Adjustments:
    """A job's bias and penalties."""

    def __init__(self, sampling: Sampling, prompt: Tokens) -> None:
        self._sampling = sampling
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        """Return whether the job has any logit bias or penalty."""
        sampling = self._sampling
        penalized = (
            sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )
        return bool(sampling.logit_bias or penalized)

    def fork(self) -> "Adjustments":
        """Return an independent copy, for another beam."""
        twin = copy(self)
        twin._seen, twin._counts = self._seen.copy(), self._counts.copy()
        return twin

    def record(self, token: int) -> None:
        """Count a generated token towards the penalties."""
        self._seen.add(token)
        self._counts[token] += 1

    def describe(self, edits: Edits, row: int) -> None:
        """Add this job's bias and penalties for logits `row` to `edits`."""
        sampling = self._sampling
        if sampling.logit_bias:
            edits.biases.add(row, sampling.logit_bias, self._biases)
        if sampling.repetition_penalty != 1:
            edits.repeats.add(row, self._seen, sampling.repetition_penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            edits.penalties.add(
                row, self._counts, -(counts * sampling.frequency_penalty + sampling.presence_penalty)
            )
