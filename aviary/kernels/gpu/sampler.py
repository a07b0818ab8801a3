# mypy: disable-error-code="untyped-decorator"
"""Samples tokens without sorting the vocabulary, with the same rules and RNG as csrc/sample.h."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from aviary.kernels.interface import Draw
from aviary.kernels.memory import upload

_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _read(row: tl.tensor, first: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load WIDTH logits from token `first`, as (logit - maximum) / temperature, or -inf if under `floor`."""
    logits, size, most, temperature = row
    tokens = first + tl.arange(0, WIDTH)
    logs = (tl.load(logits + tokens, tokens < size, _NEVER) - most) / temperature
    return tl.where(logs >= floor, logs, _NEVER)


@triton.jit
def _totals(row: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the sum of exp(logit) over the scaled logits at or above `floor`, and their expected logit."""
    weights, moments = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for first in range(0, row[1], WIDTH):
        logs = _read(row, first, floor, WIDTH)
        weights += tl.exp(logs)
        moments += tl.exp(logs) * tl.maximum(logs, floor)
    return tl.sum(weights), tl.sum(moments) / tl.sum(weights)


@triton.jit
def _least_merit(
    row: tl.tensor,
    floor: tl.tensor,
    center: tl.tensor,
    target: tl.tensor,
    WEIGHED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the cutoff score for top-k, top-p or typical sampling, found by bisection.

    A token's score is minus its scaled logit's distance from `center`. The cutoff keeps the fewest best
    tokens whose count, or with WEIGHED whose sum of exp(logit), reaches `target`.
    """
    low, high = floor, tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        sizes = tl.zeros((WIDTH,), tl.float32)
        above, below = tl.zeros((WIDTH,), tl.float32), tl.full((WIDTH,), _NEVER, tl.float32)
        for first in range(0, row[1], WIDTH):
            logs = _read(row, first, floor, WIDTH)
            merits = -tl.abs(logs - center)
            taken = merits >= middle
            sizes += tl.where(taken, tl.exp(logs) if WEIGHED else 1.0, 0.0)
            above = tl.minimum(above, tl.where(taken, merits, 0.0))
            below = tl.maximum(below, tl.where(taken, _NEVER, merits))
        reached = tl.sum(sizes) >= tl.maximum(target, 1e-37)
        low, high = tl.where(reached, tl.min(above), low), tl.where(reached, high, tl.max(below))
    return low


@triton.jit
def _waiting_times(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return an exponential variate for each token, hashed from `key`, for the Gumbel-max trick."""
    bits = tokens.to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = ((bits ^ (bits >> 31)) >> 11).to(tl.float32) * 1.1102230246251565e-16
    return tl.where(uniform < 1e-2, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))


@triton.jit
def _sample(
    logits: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Draw one token from a row of logits, with temperature, top-k, top-p, min-p and typical-p."""
    draw, lanes = tl.program_id(0), tl.arange(0, WIDTH)
    integers, floats = integers + 3 * draw, floats + 4 * draw
    logits += tl.load(integers) * stride
    best, winners = tl.full((WIDTH,), _NEVER, tl.float32), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, size, WIDTH):
        values = tl.load(logits + first + lanes, first + lanes < size, _NEVER)
        best, winners = tl.where(values > best, values, best), tl.where(values > best, first + lanes, winners)
    most, temperature = tl.max(best), tl.load(floats)
    if (temperature > 0) & (tl.abs(most) < 1e38):
        row, floor = (logits, size, most, temperature), tl.full((), -85.0, tl.float32)
        top_k, top_p, typical_p = tl.load(integers + 1), tl.load(floats + 1), tl.load(floats + 3)
        if top_k > 0:
            floor = _least_merit(row, floor, 0.0, top_k.to(tl.float32), False, WIDTH)
        if top_p < 1:
            floor = _least_merit(row, floor, 0.0, top_p * _totals(row, floor, WIDTH)[0], True, WIDTH)
        floor = tl.maximum(floor, tl.log(tl.maximum(tl.load(floats + 2), 1e-37)))
        center, least = tl.zeros((), tl.float32), floor
        if typical_p < 1:
            total, center = _totals(row, floor, WIDTH)
            least = _least_merit(row, floor, center, typical_p * total, True, WIDTH)
        best = tl.full((WIDTH,), _NEVER, tl.float32)
        for first in range(0, size, WIDTH):
            logs = _read(row, first, floor, WIDTH)
            speeds = logs - tl.log(_waiting_times(tl.load(integers + 2), first + lanes))
            wins = (-tl.abs(logs - center) >= least) & (speeds > best)
            best, winners = tl.where(wins, speeds, best), tl.where(wins, first + lanes, winners)
    tl.store(out + draw, tl.min(tl.where(best == tl.max(best), winners, size - 1)))


def sample(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Sample a token id on the GPU for each of `draws`, which give a logits row and its sampling settings."""
    integers = np.array([(draw.row, draw.top_k, draw.key) for draw in draws], np.uint64).view(np.int64)
    floats = np.array([(min(d.temperature, 1e30), d.top_p, d.min_p, d.typical_p) for d in draws], np.float32)
    out, size = logits.new_empty(len(draws), dtype=torch.int64), logits.shape[1]
    width = min(triton.next_power_of_2(size), 8192)
    settings = (upload(integers, logits.device), upload(floats, logits.device))
    _sample[(len(draws),)](logits, *settings, out, logits.stride(0), size, width, num_warps=32)
    return out
