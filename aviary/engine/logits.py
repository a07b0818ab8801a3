"""What is done to one row of logits before a token is drawn, and what is reported of it."""

from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray

from aviary.engine.request import Sampling, Tokens

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold.


class Adjustments:
    """A job's bias and penalties."""

    def __init__(self, sampling: Sampling, prompt: Tokens) -> None:
        self._sampling = sampling
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    def record(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1

    def apply(self, logits: NDArray[np.float32]) -> None:
        sampling = self._sampling
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.intp)] -= (
                counts * sampling.frequency_penalty + sampling.presence_penalty
            )


class Distribution:
    """The model's own log-probabilities for one position, before any adjustment."""

    def __init__(self, logits: NDArray[np.float32]) -> None:
        logprobs = torch.from_numpy(logits).log_softmax(0)
        self._logprobs = logprobs.nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)

    def of(self, token: int) -> float:
        return float(self._logprobs[token])

    def top(self, count: int) -> list[tuple[int, float]]:
        values, tokens = self._logprobs.topk(min(count, len(self._logprobs)))
        return list(zip(tokens.tolist(), values.tolist(), strict=True))
