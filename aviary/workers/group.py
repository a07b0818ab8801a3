"""A replica's workers: their placement group, their start, and the watch for dead and frozen ones."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from aviary.cluster.placement import Resources
from aviary.cluster.version import ModelVersion
from aviary.engine.interface import Load
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import SetupError
from aviary.modeling.sharding import Place
from aviary.workers.channel import Channel, listen
from aviary.workers.messages import IMPORT_SILENCE_S, Cancel, Failed, Heartbeat, Outputs, Submit, WorkerInfo
from aviary.workers.worker import HEARTBEAT_S, Assignment, Worker

# In place of Ray's own text, which may quote the environment's secrets.
NO_RUNTIME_ENV = "engine_config.runtime_env could not be set up. Ray's runtime_env_setup log has the cause."
Result = TypeVar("Result")


class Loss(NamedTuple):
    reason: str
    crashed: bool = False


@dataclass(slots=True)
class _Rank:
    channel: Channel
    heartbeat: Heartbeat | None = None
    loaded: WorkerInfo | None = None
    silent_s: float = 0


class WorkerGroup:
    """Starts once. If any rank is lost the whole group is, and its owner makes another."""

    def __init__(
        self, release: ModelVersion, bundles: list[Resources], deliver: Callable[[Outputs], None]
    ) -> None:
        self._release, self._bundles, self._deliver = release, bundles, deliver
        self._scaling = release.config.scaling_config
        self._ranks: dict[int, _Rank] = {}
        self._actors: list[Any] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.placement: PlacementGroup | None = None
        self._server: asyncio.Server | None = None
        self._all_loaded = asyncio.Event()
        self.lost: asyncio.Future[Loss] = asyncio.Future()

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        return tuple(rank.loaded for _, rank in sorted(self._ranks.items()) if rank.loaded)

    @property
    def activity(self) -> str:
        beats = (rank.heartbeat for rank in self._ranks.values() if not rank.loaded)
        return next((beat.activity for beat in beats if beat), "starting workers")

    @property
    def load(self) -> Load:
        leader = self._ranks.get(0)
        return leader.heartbeat.load if leader and leader.heartbeat else Load()

    def send(self, message: Submit | Cancel) -> None:
        self._ranks[0].channel.send(message)

    async def reserve(self) -> None:
        self.placement = ray.util.placement_group(self._bundles, self._scaling.placement_strategy)
        deadline = asyncio.get_running_loop().time() + self._scaling.pg_timeout_s
        while self._describe_placement()["state"] != "CREATED":
            if asyncio.get_running_loop().time() > deadline:
                raise SetupError(
                    f"The cluster had no room for the workers within {self._scaling.pg_timeout_s:g} s. "
                    "Free some, or raise scaling_config.pg_timeout_s."
                )
            await asyncio.sleep(0.1)

    async def start(self, vocabulary: Awaitable[Vocabulary]) -> None:
        """The tokenizer loads while the workers start, so the vocabulary comes late."""
        self._vocabulary = vocabulary
        self._server, address = await listen(ray.util.get_node_ip_address(), self._attend)
        self._actors = [self._create_actor(rank) for rank in range(self._scaling.num_workers)]
        nodes = self._describe_placement()["bundles_to_node_id"]
        neighbours = Counter(nodes.values())
        store = None
        if len(self._actors) > 1:
            store = await self._unless_lost(self._actors[0].open_store.remote(one_node=len(neighbours) == 1))
        for rank, actor in enumerate(self._actors):
            place = Place(rank, self._scaling.num_workers, self._scaling.pipeline_stages)
            assignment = Assignment(self._release, place, address, store, neighbours[nodes[rank]])
            self._spawn(self._await_end(rank, actor.run.remote(assignment)))
        self._spawn(self._watch())
        await self._unless_lost(self._all_loaded.wait())
        if len({worker.weights for worker in self.workers}) > 1:
            raise SetupError("The workers' nodes have different weights. Set model_init_kwargs.revision.")

    def stop(self) -> None:
        self._lose("The workers were stopped.")
        for task in self._tasks:
            task.cancel()
        for rank in self._ranks.values():
            rank.channel.close()
        for actor in self._actors:
            ray.kill(actor)
        if self._server:
            self._server.close()
        if self.placement:
            ray.util.remove_placement_group(self.placement)
        self._actors, self.placement = [], None

    def _describe_placement(self) -> dict[str, Any]:
        return dict(ray.util.placement_group_table(self.placement))

    def _create_actor(self, rank: int) -> Any:
        assert self.placement
        resources = dict(self._bundles[rank])
        actor_class: Any = ray.remote(Worker)
        return actor_class.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory"),
            resources=resources,
            runtime_env=self._release.config.engine_config.runtime_env or None,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.placement, rank),
        ).remote()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.create_task(work))

    def _lose(self, reason: str, *, crashed: bool = False) -> None:
        if not self.lost.done():
            self.lost.set_result(Loss(reason, crashed))

    async def _unless_lost(self, work: Awaitable[Result]) -> Result:
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.lost], return_when=asyncio.FIRST_COMPLETED)
            if self.lost.done():
                raise SetupError(self.lost.result().reason)
            result: Result = task.result()
            return result
        except RayError as error:
            raise SetupError(_explain_death(0, error)) from None
        finally:
            task.cancel()

    async def _await_end(self, rank: int, call: Awaitable[None]) -> None:
        """Covers a worker that dies before it connects."""
        try:
            await call
        except RayError as error:
            self._lose(_explain_death(rank, error))

    async def _send_vocabulary(self, channel: Channel) -> None:
        try:
            channel.send(await asyncio.shield(self._vocabulary))
        except SetupError as error:
            self._lose(str(error))

    async def _attend(self, channel: Channel) -> None:
        messages = aiter(channel)
        with suppress(StopAsyncIteration):
            index: int = await anext(messages)
            rank = self._ranks[index] = _Rank(channel)
            self._spawn(self._send_vocabulary(channel))
            async for message in messages:
                rank.silent_s = 0
                match message:
                    case Outputs() if not self.lost.done():
                        self._deliver(message)
                    case Heartbeat():
                        rank.heartbeat = message
                    case WorkerInfo():
                        rank.loaded = message
                        if len(self.workers) == self._scaling.num_workers:
                            self._all_loaded.set()
                    case Failed(reason):
                        # In a larger group, the usual exception is the echo of another rank's death.
                        self._lose(reason, crashed=self._scaling.num_workers == 1)
            self._lose(_explain_death(index))

    async def _watch(self) -> None:
        """Counts its own ticks, not the clock: if this process stalls, the workers are not to blame."""
        timeout = self._release.config.deployment_config.health_check_timeout_s
        progress, stalled_s = 0, 0.0
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for index, rank in self._ranks.items():
                rank.silent_s += HEARTBEAT_S
                if rank.silent_s > (timeout if rank.loaded else max(timeout, IMPORT_SILENCE_S)):
                    self._lose(f"Worker {index} stopped answering.")
            before = progress
            progress = sum(rank.heartbeat.progress for rank in self._ranks.values() if rank.heartbeat)
            busy = self.load.running or self.load.queued
            stalled_s = stalled_s + HEARTBEAT_S if busy and progress == before else 0
            if stalled_s > timeout:
                self._lose(f"The engine made no progress for {timeout:g} s.")


def _explain_death(rank: int, error: RayError | None = None) -> str:
    if isinstance(error, RuntimeEnvSetupError):
        return NO_RUNTIME_ENV
    return f"Worker {rank} died. If that happens again, check whether its node runs out of memory."
