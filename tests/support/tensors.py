"""Inputs for the kernels."""

import torch

from aviary.kernels.blocks import Blocks


def rounded(*shape):
    """Noise that bfloat16 holds exactly."""
    return torch.randn(shape).bfloat16().float()


# The kind, the bits, the group and whether it has offsets.
BLOCK_KINDS = [
    ("integer", 4, 32, True),
    ("integer", 5, 32, False),
    ("integer", 6, 16, False),
    ("integer", 8, 128, True),
    ("fp4", 4, 16, False),
    ("fp8", 8, 128, False),
]


def random_blocks(outputs, inputs, kind, bits, group, has_offsets):
    torch.manual_seed(0)
    codes, shape = (
        torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8),
        (outputs, -(-inputs // group)),
    )
    steps = (
        torch.rand(shape).mul(400).to(torch.float8_e4m3fn).float() if kind == "fp4" else torch.randn(shape)
    )
    codes -= (codes % 128 == 127).byte()  # FP8's NaN.
    scales = (torch.rand(outputs) + 1) / {"fp4": 1e4, "fp8": 1e3}.get(kind, 4 << bits)
    whole = Blocks(codes, steps, torch.randn(shape) if has_offsets else None, scales, kind, bits, group)
    return whole.columns(range(inputs))
