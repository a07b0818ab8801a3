"""Draws a token in plain torch."""

import numpy as np
import torch

from aviary.kernels.interface import Draw


def _keep_best(weights: torch.Tensor, merits: torch.Tensor, share: float) -> torch.Tensor:
    """Apply a top-p or typical-p filter: keep the fewest tokens that hold `share` of the total weight.

    Tokens are taken by descending `merits`, with all that tie with the last. The others' weights become 0.
    """
    ranked, order = merits.sort(descending=True)
    last = (weights[order].cumsum(0) < share * weights.sum()).sum().clamp(max=len(weights) - 1)
    return weights * (merits >= ranked[last])


def _waiting_times(key: int, count: int) -> torch.Tensor:
    """Return `count` exponential variates seeded by `key`, for the Gumbel-max trick, as in csrc/sample.h."""
    bits = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(-np.log1p(((bits ^ bits >> 31) >> 11) * -(2.0**-53)))


def draw_token(logits: torch.Tensor, draw: Draw) -> int:
    """Sample a token from one row of logits, with temperature, top-k, top-p, min-p and typical-p."""
    logits = logits.cpu()
    if draw.temperature == 0 or not logits.max().isfinite():
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights *= weights >= weights.topk(draw.top_k).values[-1]
    if draw.top_p < 1:
        weights = _keep_best(weights, weights, draw.top_p)
    weights *= weights >= draw.min_p
    if draw.typical_p < 1:
        expected = torch.xlogy(weights / weights.sum(), weights).sum()
        weights = _keep_best(weights, -(weights.log() - expected).abs(), draw.typical_p)
    return int((weights / _waiting_times(draw.key, len(weights))).argmax())
