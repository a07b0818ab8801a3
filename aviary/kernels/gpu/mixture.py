# mypy: disable-error-code="untyped-decorator"
"""Routes rows to their MoE experts or LoRA adapters and combines the results, with no host sync."""

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu.products import Branches, Members, multiply
from aviary.kernels.gpu.rowwise import COLUMNS
from aviary.kernels.interface import Activation, Routing
from aviary.kernels.rows import route as route_rows


@triton.jit
def _route(
    scores: tl.tensor,
    live_rows: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    BRANCHES: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Choose one row's top COUNT experts by softmax, and store them and their weights. Padding gets -1."""
    row, branches = tl.program_id(0), tl.arange(0, WIDTH)
    real = branches < BRANCHES
    logits = tl.load(scores + row * BRANCHES + branches, real, float("-inf")).to(tl.float32)
    odds = tl.exp(logits - tl.max(logits))
    odds = tl.where(odds >= 0, odds, 0)  # Even with NaNs, a row must choose different branches.
    left, ranks = tl.where(real, odds, -1), tl.full((WIDTH,), -1, tl.int32)
    for rank in tl.static_range(COUNT):
        is_best = branches == tl.argmax(left, 0)
        left, ranks = tl.where(is_best, -1, left), tl.where(is_best, rank, ranks)
    taken = ranks >= 0
    total = tl.sum(tl.where(taken, odds, 0) if NORMALIZE else odds)
    tl.store(choices + row * COUNT + ranks, tl.where(row < tl.load(live_rows), branches, -1), taken)
    tl.store(weights + row * COUNT + ranks, odds / total, taken)


def route(routing: Routing, rows: int, live_rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's chosen experts, counted from this rank's first, and their weights.

    Other ranks' experts and padding rows' choices are out of range.
    """
    scores, count, normalize = routing[:3]
    if routing.sigmoid or routing.gains is not None:
        choices, weights = route_rows(routing, rows)
        is_live = torch.arange(rows, device=scores.device)[:, None] < live_rows[:1]
        return torch.where(is_live, choices, -1).int() - routing.first, weights
    choices, weights = (scores.new_empty((rows, count), dtype=kind) for kind in (torch.int32, torch.float32))
    width = triton.next_power_of_2(branches := scores.shape[1])
    _route[(rows,)](scores, live_rows, choices, weights, branches, count, normalize, width, num_warps=1)
    return choices - routing.first if routing.first else choices, weights


@triton.jit(do_not_specialize=["total", "places"])
def _list_members(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Write to `members` the indexes of the `choices` that name one expert or adapter, and count them."""
    branch, count = tl.program_id(0), 0
    for first in range(0, total, WIDTH):
        results = first + tl.arange(0, WIDTH)
        hits = (tl.load(choices + results, results < total, -1) == branch).to(tl.int32)
        tl.store(members + branch * places + count + tl.cumsum(hits, 0) - 1, results, hits > 0)
        count += tl.sum(hits)
    tl.store(counts + branch, count)


@triton.jit
def _combine(
    results: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    branches: tl.tensor,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum one row's weighted expert results into `out`. Other ranks' experts add nothing."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(COUNT):
        at = row * COUNT + rank
        choice = tl.load(choices + at)
        is_ours = (choice >= 0) & (choice < branches)
        values = tl.load(results + at * width + columns, columns < tl.where(is_ours, width, 0), 0)
        total += values if weights is None else values * tl.load(weights + at)
    tl.store(out + row * width + columns, total, columns < width)


def mix(
    x: torch.Tensor,
    matrices: tuple[Branches, Branches],
    routes: tuple[torch.Tensor, torch.Tensor | None],
    activation: Activation | None,
    out: torch.Tensor,
    processors: int,
    *,
    weighs_inputs: bool = False,
) -> None:
    """Run each row through both matrices of its experts or adapters, and write the weighted sum."""
    (first, second), (choices, weights) = matrices, routes
    (rows, count), branches, width = choices.shape, len(first.offsets), out.shape[1]
    members = Members(choices.new_empty((branches, rows)), choices.new_empty(branches), count)
    _list_members[(branches,)](choices, members.results, members.counts, rows * count, rows, COLUMNS)
    if weighs_inputs and weights is not None:
        x = (x[:, None] * weights[..., None]).flatten(0, 1).to(x.dtype)
        members, weights = members._replace(per_row=1), None
    middle = x.new_empty((rows * count, first.first.outputs >> first.first.gated))
    multiply(x, first, middle, processors, members=members, activation=activation)
    results = x.new_empty((rows * count, width))
    multiply(middle, second, results, processors, members=members._replace(per_row=1))
    _combine[rows, triton.cdiv(width, COLUMNS)](
        results, choices, weights, out, width, branches, count, COLUMNS
    )
