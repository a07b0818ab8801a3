"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch


def rotation_table(rope: Mapping[str, Any], head_dim: int, positions: int) -> torch.Tensor:
    """Return the RoPE table, with a row for each position: its cosines, then its sines.

    Scaling such as YaRN's or Llama 3's is applied. With no `rope` settings, the table has no columns.
    """
    if not rope:
        return torch.empty(positions, 0)
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    turning = rotated // 2
    if rope["rope_type"] == "proportional":
        # The whole head sets the frequencies, and the slow ones are not rotated.
        rotated = head_dim
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated)
    factor, trained, gain = rope["factor"], rope["original_max_position_embeddings"], 1.0
    match rope["rope_type"]:  # "dynamic" changes nothing within the model's own positions.
        case "linear":
            frequencies = frequencies / factor
        case "proportional":
            frequencies = frequencies / factor * (torch.arange(len(frequencies)) < turning)
        case "llama3":
            # Slow frequencies are stretched, fast ones are kept, and those between are blended.
            turns = frequencies * trained / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            unscaled = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / factor, frequencies, unscaled)
        case "yarn":
            frequencies = torch.lerp(frequencies, frequencies / factor, _yarn_blend(rope, rotated))
            growth = 0.1 * math.log(max(factor, 1))
            gain = 1 + growth
            if rope.get("mscale") and rope.get("mscale_all_dim"):
                gain = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
            gain *= rope.get("attn_factor", 1)
        case "longrope":
            # Cached keys cannot be rotated again, so the context's length picks the factors, not each text's.
            frequencies = frequencies / torch.tensor(
                rope["long_factor" if positions > trained else "short_factor"]
            )
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    # GGUF files store Llama 3's scaling as divisors.
    frequencies = frequencies / torch.tensor(rope.get("divisors", 1))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * float(rope.get("attention_factor", gain))


def _yarn_blend(rope: Mapping[str, Any], rotated: int) -> torch.Tensor:
    """Return YaRN's ramp: for each frequency, a weight from 0 (unscaled) to 1 (fully interpolated)."""

    def index_that_turns(times: float) -> float:
        """Return the index of the frequency that makes this many rotations over the trained context."""
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return rotated / 2 * math.log(period, rope["rope_theta"])

    fast, slow = index_that_turns(rope.get("beta_fast") or 32), index_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, rotated - 1)
    return ((torch.arange(rotated // 2) - fast) / (slow - fast or 1e-3)).clamp(0, 1)


def deinterleave(size: int) -> torch.Tensor:
    """Return the permutation from interleaved RoPE pairs to the two halves that the kernels rotate."""
    return torch.arange(size).view(-1, 2).T.flatten()
