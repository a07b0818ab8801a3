"""Picks the kernels for this machine."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aviary.errors import SetupError

if TYPE_CHECKING:
    from aviary.kernels.interface import Kernels


def instruction_sets() -> list[str]:
    """List the instruction sets whose C++ kernels were built and run on this CPU, fastest first."""
    try:
        supported = import_module("aviary.kernels._cpu_portable").instruction_sets()
    except ImportError:
        return []
    return [name for name in supported if find_spec(f"aviary.kernels._cpu_{name}")]


def forced_kernels() -> str:
    """Return the kernels that AVIARY_KERNELS names, or ""."""
    return os.environ.get("AVIARY_KERNELS", "")


def torch_has_cuda() -> bool:
    """Whether this is a CUDA build of torch. Importing it to ask would take seconds."""
    found = find_spec("torch")
    return bool(found and found.origin and any(Path(found.origin).parent.glob("lib/*torch_cuda.*")))


def select_kernels(dtype: str, threads: int, device: str = "cpu") -> "Kernels[Any]":
    """Return the fastest kernels for the dtype and device, or those that AVIARY_KERNELS names.

    It also sets torch's thread count: `threads` for the torch kernels, and otherwise 1.
    """
    import torch

    from aviary.kernels.native import NativeKernels
    from aviary.kernels.reference.kernels import ReferenceKernels

    best = instruction_sets() if dtype == "bfloat16" and device == "cpu" else []
    if device != "cpu" and find_spec("triton") and torch.cuda.get_device_capability() >= (8, 0):
        best = ["triton"]
    choices = [*best, "torch"]
    name = choices[0] if forced_kernels() in ("", "transformers") else forced_kernels()
    if name not in choices:
        raise SetupError(
            f"AVIARY_KERNELS is {name!r}, but {dtype} on this machine has only: {', '.join(choices)}."
        )
    if name == "torch":
        torch.set_num_threads(threads)
        return ReferenceKernels(getattr(torch, dtype), device)
    torch.set_num_threads(1)  # Idle OpenMP threads would spin on the kernels' cores.
    if name == "triton":
        from aviary.kernels.gpu.kernels import TritonKernels

        return TritonKernels(getattr(torch, dtype), device)
    return NativeKernels(name, threads)
