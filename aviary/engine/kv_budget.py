"""How much memory a rank's KV cache may take."""

import fcntl
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from aviary.config.schema import ModelConfig
from aviary.engine.devices import release_device_memory
from aviary.machine import available_memory

# Shares of the memory that is free once a model runs. Other programs use a CPU's too.
_CPU_SHARE, _GPU_SHARE = 0.25, 0.9
_MIN_CPU_SHARE = 0.01  # Free memory can fall below what was promised, and a small model should still start.
_STATED_GPU_SHARE = 0.98  # With `gpu_memory_utilization` set, the model file has left its own margin.


class KVBudget:
    """The bytes that a KV cache may take, out of the memory that is free now.

    A CPU's cache is touched only as it fills, so free memory does not show what others have been promised.
    Each budget is therefore written in a file, which counts for as long as its owner holds a lock on it.
    """

    def __init__(self, config: ModelConfig, device: str, one_context: int = 0) -> None:
        """Work out how much memory the KV cache may take, as a share of what is free, and set `bytes`.

        On a CPU, the share grows towards `one_context`, the bytes of one full-length sequence. It is also
        recorded in a file, so that other workers do not count that memory as free.
        """
        self._claim: int | None = None
        if device != "cpu":
            release_device_memory()
            free, total = torch.cuda.mem_get_info()
            scaling = config.scaling_config
            own = total * scaling.num_gpus_per_worker * (scaling.gpu_memory_utilization or 1)
            usable = min(free, own - torch.cuda.memory_reserved())
            self.bytes = int(usable * (_STATED_GPU_SHARE if scaling.gpu_memory_utilization else _GPU_SHARE))
            return
        with _ledger() as folder:
            available = available_memory()
            left = max(available - sum(map(_read_claim, folder.iterdir())), 0)
            minimum = min(one_context, max(left, available * _MIN_CPU_SHARE), available * _CPU_SHARE)
            self.bytes = int(max(left * _CPU_SHARE, minimum))
            self._claim, _ = tempfile.mkstemp(dir=folder)
            weakref.finalize(self, os.close, self._claim)
            fcntl.flock(self._claim, fcntl.LOCK_EX)
            self.use(self.bytes)

    def use(self, size: int) -> None:
        """Record the KV cache's actual size in bytes, in place of the amount claimed for it."""
        self.bytes = size
        if self._claim is not None:
            os.pwrite(self._claim, b"%20d" % size, 0)


@contextmanager
def _ledger() -> Iterator[Path]:
    """Lock and yield the folder in which this machine's workers record the memory of their KV caches."""
    folder = Path(tempfile.gettempdir()) / f"aviary-kv-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(lock)


def _read_claim(path: Path) -> int:
    """Return the KV cache bytes that a worker's file reserves. If it has exited, delete it and return 0."""
    with path.open("rb") as file:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()  # Its owner is gone.
            return 0
        return int(file.read())
