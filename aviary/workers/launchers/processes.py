"""Workers as processes of this machine."""

import asyncio
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar

from aviary.cluster.capacity import visible_gpus
from aviary.cluster.environment import overridden
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ActorOptions, ModelConfig
from aviary.workers.channel import listen
from aviary.workers.launchers.base import Attend, Launcher, Lose, explain_death
from aviary.workers.launchers.forker import Forker, worker_environment
from aviary.workers.launchers.gpus import Seat, gpu_variables, order_seats
from aviary.workers.worker import Assignment, Site

_forkers: dict[object, tuple[Forker, list[object]]] = {}  # Each shared forker, with one list item per user.
_sharing = threading.Lock()


def keys_for_ray(config: ModelConfig) -> list[str]:
    """Return the dotted names of the config's worker settings that only a Ray cluster can honour."""
    scaling, environment = config.scaling_config, config.engine_config.runtime_env
    keys = [f"engine_config.runtime_env.{key}" for key in sorted(environment.keys() - {"env_vars"})]
    keys += ["scaling_config.resources_per_worker"] * bool(scaling.resources_per_worker)
    keys += ["scaling_config.tpu"] * bool(scaling.tpu and scaling.tpu.hosts > 1)
    is_spread = scaling.num_workers > 1 and scaling.placement_strategy == "STRICT_SPREAD"
    return keys + ["scaling_config.placement_strategy"] * is_spread


def keys_for_serve(config: ModelConfig) -> list[str]:
    """Return the dotted names of the config's settings that need Ray or Ray Serve, such as autoscaling."""
    scaling, options = config.autoscaling, config.deployment_config.ray_actor_options
    counts = {
        "min_replicas": scaling.min_replicas or config.deployment_config.on_demand,
        "max_replicas": scaling.most_replicas,
    }
    keys = [f"deployment_config.autoscaling_config.{key}" for key, count in counts.items() if count != 1]
    keys += [
        f"deployment_config.ray_actor_options.{key}"
        for key, default in ActorOptions()
        if getattr(options, key) != default
    ]
    return keys + keys_for_ray(config)


def environment_of(variables: dict[str, str]) -> dict[str, str]:
    """Return a worker's environment: this process's, plus `variables`.

    It blocks while another thread has a model's own variables set, so as not to copy those.
    """
    with overridden({}):
        return worker_environment(variables)


@contextmanager
def shared_forker(environment: dict[str, str], *, for_vllm: bool = False) -> Iterator[Forker]:
    """Yield the fork server that all models with this environment share, starting it if needed.

    The last user to leave closes it.
    """
    key = frozenset(environment.items()), for_vllm
    with _sharing:
        forker, users = _forkers[key] = _forkers.get(key) or (Forker(environment, for_vllm=for_vllm), [])
        users.append(None)
    try:
        yield forker
    finally:
        with _sharing:
            users.pop()
            if not users:
                del _forkers[key]
                forker.close()


class ProcessLauncher(Launcher):
    _gpu_shares: ClassVar[Counter[str]] = Counter()  # What all groups hold, in thousandths of each GPU.

    def __init__(self, version: ModelVersion) -> None:
        super().__init__(version)
        self._forker: Forker | None = None
        self._ends: list[asyncio.Future[None]] = []
        self._cleanup, self._kept_for_relaunch = ExitStack(), ExitStack()

    @property
    def is_warm(self) -> bool:
        """Whether it still holds a fork server to launch from."""
        return self._forker is not None

    def prepare(self) -> Path:
        """Fetch the config and tokenizer, and return their folder. Also find the GPUs and the environment."""
        self._gpus = visible_gpus() if self._scaling.num_gpus_per_worker else []
        self._environment = environment_of(self.version.config.engine_config.env_vars)
        return super().prepare()

    async def launch(self, attend: Attend, lose: Lose) -> None:
        """Fork one worker process for each rank, each with a GPU if the model uses them.

        `attend` is called with each worker's channel, and `lose` with the reason if one ends.
        """
        forker = shared_forker(self._environment, for_vllm=self._is_vllm)
        self._forker = self._forker or self._kept_for_relaunch.enter_context(forker)
        server, address = await listen(Site().host, attend)
        self._cleanup.callback(server.close)
        count, store, self._ends = self._scaling.num_workers, None, []
        if count > 1:
            store = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="aviary-")) + "/store"
        seats = [Seat("", self._claim_gpu()) for _ in range(count)]
        for rank, seat in enumerate(seats[at] for at in order_seats(seats)):
            assignment, worker = (
                Assignment(self.version, self._place(rank), store, count, rank),
                self._forker.fork(),
            )
            self._cleanup.callback(worker.kill)
            self._ends.append(
                end := _on_own_thread(
                    partial(worker.run, assignment, address, Site(), gpu_variables(seat, seats))
                )
            )
            end.add_done_callback(partial(_report_death, lose, rank))

    def stop(self) -> None:
        """Kill the workers and release their GPUs, but keep the fork server for a relaunch."""
        self._cleanup.close()

    async def wait_stopped(self) -> None:
        if self._ends:
            await asyncio.wait(self._ends)

    def close(self) -> None:
        """Release the shared fork server."""
        self._forker = None
        self._kept_for_relaunch.close()

    def _claim_gpu(self) -> str:
        """Take a worker's share of the least used GPU, until `stop`. Return its id, or "" without GPUs."""
        if not self._gpus:
            return ""
        gpu = min(self._gpus, key=self._gpu_shares.__getitem__)
        self._gpu_shares.update(share := {gpu: round(1000 * self._scaling.num_gpus_per_worker)})
        self._cleanup.callback(self._gpu_shares.subtract, share)
        return gpu


def _report_death(lose: Lose, rank: int, _: object) -> None:
    """Report a rank's exit to `lose`. This is a future's done callback."""
    lose(explain_death(rank))


def _on_own_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    """Run `work` on a new daemon thread, and return a future that resolves to None however it ends.

    It lasts as long as a worker, which is too long for the event loop's thread pool.
    """

    def run() -> None:
        """Run the work, and resolve the future however it ends."""
        try:
            work()
        finally:
            done.set_result(None)

    done = Future[None]()
    threading.Thread(target=run, name="aviary-worker", daemon=True).start()
    return asyncio.wrap_future(done)
