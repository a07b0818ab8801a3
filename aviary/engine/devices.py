"""The device that a worker runs on, its threads, and how much of its memory is free."""

import ctypes
import gc
from contextlib import suppress

import torch

from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.machine import available_memory, usable_cores

# Of the memory that is free once a model runs. Other models and programs share a CPU's.
_KV_SHARE = {"cpu": 0.25, "cuda": 0.9}


def with_own_gpu(config: ModelConfig) -> ModelConfig:
    """Outside a cluster, a file that does not say takes the GPU, if there is one."""
    return (
        config.on_gpus(1)
        if config.scaling_config.leaves_device_open and torch.cuda.is_available()
        else config
    )


def pick_device(config: ModelConfig) -> str:
    if not (share := config.scaling_config.num_gpus_per_worker):
        return "cpu"
    if not torch.cuda.is_available():
        raise SetupError(
            "scaling_config.num_gpus_per_worker asks for a GPU, but torch finds none. Set it to 0."
        )
    torch.cuda.set_per_process_memory_fraction(float(share))
    return "cuda"


def count_threads(config: ModelConfig, neighbours: int = 1) -> int:
    """`neighbours` are the group's workers on this node, this one included."""
    reserved = config.scaling_config.num_cpus_per_worker
    return max(1, min(int(reserved or usable_cores()), usable_cores() // neighbours))


def return_memory() -> None:
    """Give back what has been freed, which torch and glibc keep unless asked."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def kv_budget(config: ModelConfig, device: str) -> int:
    """In bytes."""
    if device == "cpu":
        return int(available_memory() * _KV_SHARE[device])
    return_memory()
    free, total = torch.cuda.mem_get_info()
    own = total * config.scaling_config.num_gpus_per_worker - torch.cuda.memory_reserved()
    return int(min(free, own) * _KV_SHARE[device])
