"""Rotary position embeddings."""

import math

import torch

from aviary.modeling.spec import ModelSpec


def rotation_table(spec: ModelSpec, positions: int) -> torch.Tensor:
    """Return a row for each position: its cosines, then its sines."""
    rope = spec.rope
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Slow frequencies are stretched, fast ones are kept, and those between are blended.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies = torch.lerp(
            frequencies / rope["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1)
        )
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
