"""What a worker group asks of the place where its workers run."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ClassVar

from aviary.cluster.cpu_use import CpuUse, ProcessId, measure_cpu_use
from aviary.cluster.environment import overridden
from aviary.cluster.version import ModelVersion
from aviary.modeling.sharding import Place
from aviary.weights.fetch import fetch
from aviary.workers.channel import Channel

Attend = Callable[[Channel], Awaitable[None]]
Lose = Callable[[str], None]


class Launcher(ABC):
    """Starts and stops a group's workers. Each worker opens a channel, and first sends a `Hello`."""

    # Whether workers are threads of this process, which cannot be killed, or import while we do.
    shares_interpreter: ClassVar[bool] = False

    def __init__(self, version: ModelVersion) -> None:
        self.version, self._scaling = version.pinned(), version.config.scaling_config
        self._is_vllm = version.config.engine_config.runner == "vllm"

    @property
    def is_warm(self) -> bool:
        """Whether the launcher, after `stop`, still has the resources and processes to relaunch workers."""
        return False

    def prepare(self) -> Path:
        """Fetch the checkpoint's config and tokenizer, without weights, and return their folder.

        This blocks.
        """
        engine = self.version.config.engine_config
        with overridden(engine.env_vars):
            return fetch(engine, weights=False)

    async def reserve(self, on_wait: Callable[[str], None]) -> None:  # noqa: B027
        """Reserve resources for the workers. If that takes long, tell `on_wait` what is awaited."""

    @abstractmethod
    async def launch(self, attend: Attend, lose: Lose) -> None:
        """Start the workers.

        Call `attend` with each one's channel, and `lose` with the reason if one ends.
        """

    async def measure(self, rank: int, process: ProcessId | None, *, with_descendants: bool) -> CpuUse:
        """Sample a worker's CPU use. One that is not on this machine gets an empty CpuUse, meaning hung."""
        if process and process.is_local:
            return await measure_cpu_use(process.pid, with_descendants=with_descendants)
        return CpuUse()

    @abstractmethod
    def stop(self) -> None:
        """End the workers, whose channels have been closed. Resources may be kept for a relaunch."""

    async def wait_stopped(self) -> None:  # noqa: B027
        """Wait, after `stop`, until the workers have freed their memory. By default, return at once."""

    def close(self) -> None:  # noqa: B027
        """Release the resources and processes that `stop` kept."""

    def _place(self, rank: int) -> Place:
        """Return a rank's place among the model's workers and pipeline stages."""
        return Place(rank, self._scaling.num_workers, self._scaling.pipeline_stages)


def explain_death(rank: int) -> str:
    """Return the message for a worker that died without giving a reason."""
    return f"Worker {rank} died. If that happens again, check whether its node runs out of memory."
