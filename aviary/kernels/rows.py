"""Row-wise operations in plain torch. Shapes are fixed, so a CUDA graph can record them."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from aviary.kernels.interface import Activation, Norm, Recurrence, Routing, Swiglu

_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda rows: rows,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda rows: rows.relu().square(),
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
}


def on(device: str, values: torch.Tensor | None) -> torch.Tensor | None:
    """Move an optional tensor to a device, as float32."""
    return None if values is None else values.to(device, torch.float32)


def norm_to_device(device: str, norm: Norm | None) -> Norm | None:
    return norm and Norm(norm.scales.to(device, torch.float32), norm.epsilon, on(device, norm.shifts))


def recurrence_on(device: str, how: Recurrence) -> Recurrence:
    """Return a recurrent layer's parameters, moved to a device."""
    taps, decays, biases = (part.to(device).contiguous() for part in (how.taps, how.decays, how.rate_biases))
    return how._replace(taps=taps, decays=decays, rate_biases=biases, skips=on(device, how.skips))


def activate(rows: torch.Tensor, activation: Activation | None, *, gated: bool = False) -> torch.Tensor:
    """Apply an activation. With `gated`, each row is a gate and an up half, which are multiplied."""
    gate, up = rows.chunk(2, dim=1) if gated else (rows, rows)
    if isinstance(activation, Swiglu):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
    return _ACTIVATIONS[activation](gate) * up if gated else _ACTIVATIONS[activation](rows)


def normalize(rows: torch.Tensor, norm: Norm | None, size: int = 0) -> torch.Tensor:
    """Apply an RMS or layer norm to each run of `size` values of the last axis, or with 0 to all."""
    if norm is None:
        return rows
    runs = rows.float().unflatten(-1, (-1, size or rows.shape[-1]))
    if norm.shifts is None:
        return functional.rms_norm(runs, runs.shape[-1:], eps=norm.epsilon).flatten(-2) * norm.scales
    normed = functional.layer_norm(runs, runs.shape[-1:], eps=norm.epsilon)
    return normed.flatten(-2) * norm.scales + norm.shifts


def rotate(vectors: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Apply RoPE to [row, head, dimension] vectors. `angles` has each row's cosines, then sines."""
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    low, high, rest = vectors.split([half, half, vectors.shape[2] - 2 * half], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)


def multiply_heads(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Multiply each head of `x` by its own [output, input] matrix."""
    heads: torch.Tensor = x.unflatten(1, (len(weights), -1)).transpose(0, 1).to(weights.dtype)
    return (heads @ weights.mT).transpose(0, 1).flatten(1)


def route(routing: Routing, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the top-k experts of each of the first `rows` rows, and their routing weights."""
    scores = routing.scores[:rows].float()
    weights = scores.sigmoid() if routing.sigmoid else scores.softmax(1)
    merits = scores if routing.biases is None else weights + routing.biases
    if routing.kept_groups < routing.groups:
        groups = merits.unflatten(1, (routing.groups, -1))
        totals = groups.topk(min(groups.shape[2], 2)).values.sum(2)
        kept = torch.zeros_like(totals, dtype=torch.bool).scatter_(
            1, totals.topk(routing.kept_groups).indices, 1
        )
        merits = groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    choices = merits.topk(routing.chosen).indices
    weights = weights.gather(1, choices)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return choices, weights if routing.gains is None else weights * routing.gains[choices]
