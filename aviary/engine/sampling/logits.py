"""What is done to rows of logits before tokens are drawn, and what is reported of them.

Jobs describe their changes on the host. A few operations then make them all, wherever the logits are.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aviary.engine.request import Sampling, Tokens
from aviary.kernels.memory import upload

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold.


class _Entries:
    def __init__(self) -> None:
        self.parts: list[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]] = []

    def add(self, row: int, tokens: Collection[int], values: NDArray[Any] | float) -> None:
        indexes = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64, len(tokens))
        self.parts.append((np.full_like(indexes, row), indexes, np.full(len(indexes), values, np.float32)))

    def upload(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, tokens, values = map(np.concatenate, zip(*self.parts, strict=True))
        return upload(rows * logits.stride(0) + tokens, logits.device), upload(values, logits.device)


class Edits:
    """They apply in the order of the attributes."""

    def __init__(self) -> None:
        self.biases, self.repeats, self.penalties = _Entries(), _Entries(), _Entries()
        self.allowed: dict[int, bytes] = {}  # By row, a bit for each token.

    def apply(self, logits: torch.Tensor) -> None:
        for entries in filter(lambda each: each.parts, (self.biases, self.repeats, self.penalties)):
            flat = logits.as_strided([(len(logits) - 1) * logits.stride(0) + logits.shape[1]], [1])
            places, values = entries.upload(logits)
            if entries is self.repeats:
                before = flat.index_select(0, places)
                flat.index_copy_(0, places, torch.where(before > 0, before / values, before * values))
            else:
                flat.index_add_(0, places, values)
        if self.allowed:
            masks = np.stack([np.frombuffer(mask, np.uint8) for mask in self.allowed.values()])
            bits = upload(1 << np.arange(8, dtype=np.uint8), logits.device)
            banned = (upload(masks, logits.device)[..., None] & bits == 0).flatten(1)[:, : logits.shape[1]]
            rows = upload(np.array(list(self.allowed)), logits.device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -torch.inf))


class Adjustments:
    """A job's bias and penalties."""

    def __init__(self, sampling: Sampling, prompt: Tokens) -> None:
        self._sampling = sampling
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    def fork(self) -> "Adjustments":
        twin = copy(self)
        twin._seen, twin._counts = self._seen.copy(), self._counts.copy()
        return twin

    def record(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1

    def describe(self, edits: Edits, row: int) -> None:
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


class Score(NamedTuple):
    """Of the model's own distribution, before any edit."""

    logprob: float
    top: dict[int, float]


def pick_rows(tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    return tensor.index_select(0, upload(np.array(rows, np.int64), tensor.device))


def log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(1).nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def read_scores(logprobs: torch.Tensor, tokens: Sequence[int], alternatives: Sequence[int]) -> list[Score]:
    """Score a token in each row, with so many of its likeliest alternatives."""
    own = logprobs.gather(1, upload(np.array(tokens, np.int64), logprobs.device)[:, None])[:, 0]
    values, best = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    rows = zip(own.tolist(), best.tolist(), values.tolist(), alternatives, strict=True)
    return [Score(logprob, dict(zip(ids[:count], odds, strict=False))) for logprob, ids, odds, count in rows]
