"""Rounds one matrix to 4 bits so that its outputs change least. The method is GPTQ (Frantar et al., 2022)."""

from typing import NamedTuple, Self

import torch

from aviary.kernels.quantize import GROUP, Grouped, row_chunks

_DAMPING = 0.05  # A fraction of the Hessian's mean diagonal. SmolLM2-360M did worse with 0.01 and with 0.1.
_BLOCK = 128  # Columns whose errors reach the later ones in one product.
# Fractions of a group's range to try: clipping an outlier refines the rest.
_SHRINKS = [1 - step / 40 for step in range(12)]


class Hessian(NamedTuple):
    """The GPTQ Hessian of a matrix's inputs, in factored form."""

    order: torch.Tensor  # The largest inputs go first, while most columns are left to make up for them.
    factor: torch.Tensor  # The upper Cholesky factor of the inverse, in that order.

    @classmethod
    def of(cls, gram: torch.Tensor) -> Self:
        """Return GPTQ's column order and inverse Cholesky factor, from the inputs' Gram matrix, damped."""
        rising = gram.diagonal().argsort(stable=True)
        damped = gram[rising][:, rising]
        damped.diagonal().add_(_DAMPING * damped.diagonal().mean() + 1e-12)
        # Factoring in the opposite order, and inverting that, saves inverting the whole matrix.
        upper = torch.linalg.cholesky(damped).flip(0, 1)
        return cls(rising.flip(0), torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True))


def round_with_feedback(weight: torch.Tensor, hessian: Hessian, step_dtype: torch.dtype) -> Grouped:
    """Quantize a matrix to grouped 4-bit codes with GPTQ, and return them with their scales and zeros.

    Each column's rounding error is passed on to the columns that are left. The scales are rounded to
    `step_dtype`.
    """
    order, factor = hessian
    back, pivots = order.argsort(), factor.diagonal()
    costs = pivots[back] ** -2
    grids = [_fit_grid(chunk, costs, step_dtype) for chunk in row_chunks(weight)]
    steps, zeros = (torch.cat(field).T.contiguous() for field in zip(*grids, strict=True))
    columns, groups = weight.T[order].contiguous(), (order // GROUP).tolist()
    codes, feedback = torch.empty_like(columns, dtype=torch.uint8), factor / pivots[:, None]
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        for at in range(start, stop):  # Each column is replaced by its error.
            column, step, zero = columns[at], steps[groups[at]], zeros[groups[at]]
            column.addmv_(columns[start:at].T, feedback[start:at, at], alpha=-1)
            codes[at] = code = zero.addcdiv(column, step).round_().clamp_(0, 15)
            column.addcmul_(code.sub_(zero), step, value=-1)
        columns[stop:].addmm_(feedback[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return Grouped(codes[back].T.contiguous(), steps.T.contiguous(), zeros.T.contiguous())


def _fit_grid(
    rows: torch.Tensor, costs: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each group's 4-bit scale and zero point, choosing the clipping with the least squared error.

    `costs` weighs each column's error.
    """
    groups, costs = rows.unflatten(1, (-1, GROUP)), costs.view(-1, GROUP)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    tried = []
    for shrink in _SHRINKS:
        step = ((high - low) * (shrink / 15)).clamp(min=torch.finfo(torch.float16).tiny).to(dtype).float()
        zero = (7.5 - (high + low) / (2 * step)).round().clamp(0, 15)
        codes = (groups / step).add_(zero).round_().clamp_(0, 15)
        errors = codes.sub_(zero).mul_(step).sub_(groups).square_().mul_(costs).sum(2)
        tried.append((errors, step[..., 0], zero[..., 0]))
    errors, steps, zeros = (torch.stack(field, dim=2) for field in zip(*tried, strict=True))
    best = errors.argmin(2, keepdim=True)
    return steps.gather(2, best)[..., 0], zeros.gather(2, best)[..., 0]
