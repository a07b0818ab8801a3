"""Quantizes a transformers model's projections in the course of one forward pass.

Each is rounded when its inputs arrive, so it is fitted to what the rounded projections before it produce.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Linear
from torch.nn.functional import linear

from aviary.kernels.quantize import Grouped
from aviary.modeling.calibration.gptq import Hessian, round_with_feedback

# Inputs are widened to float32 this many rows at a time. Some CPUs have no fast narrower product.
_ROWS = 2048


def calibrate(
    decoder: Any,
    projections: Mapping[str, Linear],
    windows: torch.Tensor,
    keep: Callable[[str, Grouped], None],
) -> None:
    """Quantize each projection to 4 bits with GPTQ, in one forward pass over the token rows `windows`.

    `keep` is called with each projection's name and quantized weight. The projections' `forward` methods stay
    patched afterwards.
    """
    last: tuple[torch.Tensor, Hessian] | None = None  # Several projections may have the same inputs.

    def forward(name: str, inputs: torch.Tensor) -> torch.Tensor:
        """Quantize the projection `name` against these inputs, and return its quantized output."""
        nonlocal last
        if last is None or last[0] is not inputs:
            last = inputs, Hessian.of(_gram_matrix(inputs))
        own = projections[name]
        keep(name, rounded := round_with_feedback(own.weight.float(), last[1], own.weight.dtype))
        return _project(inputs, rounded.restore(), None if own.bias is None else own.bias.float())

    for name, projection in projections.items():
        projection.forward = partial(forward, name)  # type: ignore[method-assign]
    with torch.inference_mode():
        decoder(input_ids=windows, use_cache=False)


@contextmanager
def _bfloat16_products() -> Iterator[None]:
    """Let float32 matmuls use bfloat16 instructions within the block. The sums stay in float32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@_bfloat16_products()
def _gram_matrix(inputs: torch.Tensor) -> torch.Tensor:
    """Return the inputs' transpose times the inputs, summed over all tokens in float32."""
    gram = torch.zeros(inputs.shape[-1], inputs.shape[-1])
    for rows in inputs.flatten(0, -2).split(_ROWS):
        gram += (rows := rows.float()).T @ rows
    return gram


@_bfloat16_products()
def _project(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Apply a linear layer in float32, a few rows at a time. The result has the inputs' dtype."""
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    for into, rows in zip(*(tensor.flatten(0, -2).split(_ROWS) for tensor in (outputs, inputs)), strict=True):
        into.copy_(linear(rows.float(), weight, bias))
    return outputs
