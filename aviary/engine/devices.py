"""The device that a worker runs on, and its memory."""

from collections.abc import Callable

import torch

from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.machine import release_freed_memory


def with_own_gpu(config: ModelConfig) -> ModelConfig:
    """Return a config that asks for one GPU, if it names no device and CUDA is available.

    Otherwise return it unchanged.
    """
    return config.on_gpus(1) if config.may_take_gpu and torch.cuda.is_available() else config


def pick_device(config: ModelConfig) -> str:
    """Return "cpu" or "cuda" as the config asks, and cap torch at the worker's share of the GPU."""
    if not (share := config.scaling_config.num_gpus_per_worker):
        return "cpu"
    if not torch.cuda.is_available():
        raise SetupError(
            "scaling_config.num_gpus_per_worker asks for a GPU, but torch finds none. Set it to 0."
        )
    torch.cuda.set_per_process_memory_fraction(share * (config.scaling_config.gpu_memory_utilization or 1.0))
    return "cuda"


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """Run `work` on a GPU, and return the most memory that it took beyond what was reserved before.

    On a CPU, return 0 without running it, since the KV budget there leaves enough memory free.
    """
    if device == "cpu":
        return 0
    release_device_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    work()
    return torch.cuda.max_memory_reserved() - before


def release_device_memory() -> None:
    """Give freed host and GPU memory back to the system. torch and glibc keep it unless asked."""
    release_freed_memory()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
