"""Counts how much of a request's prediction an answer used, whichever engine wrote it and however fast."""

from bisect import bisect_left
from collections import defaultdict

from aviary.engine.request import Tokens

_REJOINING_TOKENS = 3  # After a difference, this many must agree for the answer to be back on the prediction.


def count_accepted(prediction: Tokens, answer: Tokens) -> int:
    """Return how many of the prediction's tokens the answer repeats in runs, counting each once.

    After a difference, counting resumes where `_REJOINING_TOKENS` tokens in a row agree.
    """
    places: defaultdict[Tokens, list[int]] = defaultdict(list)
    for at in range(len(prediction) - _REJOINING_TOKENS + 1):
        places[prediction[at : at + _REJOINING_TOKENS]].append(at)
    accepted: set[int] = set()
    expected = 0
    for at, token in enumerate(answer):
        if prediction[expected : expected + 1] != (token,):
            if not (found := places.get(answer[at : at + _REJOINING_TOKENS])):
                continue
            expected = found[min(bisect_left(found, expected), len(found) - 1)]
        accepted.add(expected)
        expected += 1
    return len(accepted)
