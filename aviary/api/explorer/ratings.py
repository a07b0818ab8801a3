"""Bradley-Terry ratings, on Elo's scale. Unlike Elo's, they do not depend on the order of the votes."""

import math
from collections.abc import Sequence

import numpy as np

from aviary.api.explorer.tally import Points

_START = 1000
_SCALE = 400 / math.log(10)  # A lead of 400 is odds of ten to one.
_DAMPING = 1.0  # Pulls ratings towards the start, so that a few votes cannot decide much.


def rate(models: Sequence[str], points: Points) -> dict[str, int]:
    """Return each model's Bradley-Terry rating, on Elo's scale around 1000.

    `points[a, b]` is a's wins over b, with ties as halves. A normal prior pulls ratings towards 1000.
    """
    count, place = len(models), {model: index for index, model in enumerate(models)}
    won = np.zeros((count, count))
    for (one, other), scored in points.items():
        won[place[one], place[other]] = scored
    played = won + won.T
    strengths = np.zeros(count)
    for _ in range(100):
        chances = 1 / (1 + np.exp(strengths[None, :] - strengths[:, None]))
        slope = (won - played * chances).sum(axis=1) - _DAMPING * strengths
        weights = played * chances * (1 - chances)
        step = np.linalg.solve(np.diag(weights.sum(axis=1) + _DAMPING) - weights, slope)
        if (size := np.abs(step).max(initial=0)) < 1e-6:
            break
        strengths += step / max(size, 1)  # A longer step can overshoot.
    return {
        model: round(_START + _SCALE * float(strength))
        for model, strength in zip(models, strengths, strict=True)
    }
