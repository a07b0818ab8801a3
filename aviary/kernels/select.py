"""Picks the kernels for this machine."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from aviary.errors import SetupError

if TYPE_CHECKING:
    from aviary.kernels.interface import Kernels


def instruction_sets() -> list[str]:
    """Name the native kernels that this CPU runs, fastest first. There are none if they were not built."""
    try:
        return list(import_module("aviary.kernels._cpu_portable").instruction_sets())
    except ImportError:
        return []


def select_kernels(dtype: str, threads: int, device: str = "cpu") -> "Kernels[Any]":
    """The environment variable AVIARY_KERNELS overrides the choice."""
    import torch

    from aviary.kernels.native import NativeKernels
    from aviary.kernels.reference import ReferenceKernels

    native = instruction_sets() if dtype == "bfloat16" and device == "cpu" else []
    name = os.environ.get("AVIARY_KERNELS") or [*native, "torch"][0]
    if name == "torch":
        torch.set_num_threads(threads)
        return ReferenceKernels(getattr(torch, dtype), device)
    if name not in native:
        choices = ", ".join([*native, "torch"])
        raise SetupError(f"AVIARY_KERNELS is {name!r}, but {dtype} on this machine has only: {choices}.")
    torch.set_num_threads(1)  # Idle OpenMP threads would spin on the kernels' cores.
    return NativeKernels(name, threads)
