"""Inputs for the kernels."""

import torch


def rounded(*shape):
    """Noise that bfloat16 holds exactly."""
    return torch.randn(shape).bfloat16().float()
