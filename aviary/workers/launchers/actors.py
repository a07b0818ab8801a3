"""Workers as Ray actors, in a placement group."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from aviary.cluster.cpu_use import CpuUse, ProcessId
from aviary.cluster.environment import without_secrets
from aviary.cluster.nodes import connected_cluster
from aviary.cluster.placement import Demand, worker_bundles
from aviary.cluster.runners import footprint_on_its_runner
from aviary.cluster.tpus import reserve_slice
from aviary.cluster.version import ModelVersion
from aviary.errors import SetupError
from aviary.weights.fetch import fetch
from aviary.workers.channel import listen
from aviary.workers.launchers.base import Attend, Launcher, Lose, explain_death
from aviary.workers.launchers.gpus import Seat, gpu_variables, order_seats
from aviary.workers.launchers.worker_actor import WorkerActor
from aviary.workers.worker import Assignment

# In place of Ray's own text, which may quote the environment's secrets.
NO_RUNTIME_ENV = "engine_config.runtime_env could not be set up. Ray's runtime_env_setup log has the cause."
_QUIET_WAIT_S = 1
_END_S = 2  # An actor that takes longer to end its worker is replaced too.


class ActorLauncher(Launcher):
    """Launches workers through Ray actors. The process must have joined its cluster."""

    def __init__(self, version: ModelVersion) -> None:
        super().__init__(version)
        self.placement: PlacementGroup | None = None
        self._footprint = version.footprint
        self._slice: Any = None
        self._actors: list[Any] = []
        self._ranked: list[Any] = []  # The actors again, in the order of their ranks.
        self._watchers: list[asyncio.Task[bool]] = []
        self._server: asyncio.Server | None = None

    @property
    def is_warm(self) -> bool:
        """Whether all workers have exited while their Ray actors live on, so a relaunch can reuse those."""
        return bool(self._watchers) and all(watcher.done() and watcher.result() for watcher in self._watchers)

    def prepare(self) -> Path:
        """Fetch the checkpoint's config and tokenizer, without weights, and return their folder.

        It also estimates the model's memory if that is unknown. Ray has already set the model's environment
        variables in this process.
        """
        self._footprint = self._footprint or footprint_on_its_runner(self.version.config)
        return fetch(self.version.config.engine_config, weights=False)

    async def reserve(self, on_wait: Callable[[str], None]) -> None:
        """Create the workers' placement group or TPU slice, unless it is already held, and wait for it.

        `on_wait` is told why if that is slow. Raise SetupError after `pg_timeout_s`.
        """
        if self.placement:
            return
        config, timeout_s = self.version.config, self._scaling.pg_timeout_s
        awaited = connected_cluster().check([Demand(config, self._footprint, 1)])
        self._bundles = worker_bundles(config, self._footprint)
        if self._scaling.tpu and self._scaling.num_workers > 1:
            on_wait(awaited or "waiting for a TPU slice")
            self._slice = await reserve_slice(self._scaling.tpu, self._bundles[0], timeout_s)
            self.placement = self._slice.placement_group
        else:
            self.placement = ray.util.placement_group(self._bundles, self._scaling.placement_strategy)
        waiting = asyncio.get_running_loop().call_later(_QUIET_WAIT_S, on_wait, awaited or "waiting for room")
        try:
            async with asyncio.timeout(timeout_s):
                while self._describe_placement()["state"] != "CREATED":
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise SetupError(
                f"The cluster had no room for the workers within {timeout_s:g} s. "
                "Free some, or raise scaling_config.pg_timeout_s."
            ) from None
        finally:
            waiting.cancel()

    async def launch(self, attend: Attend, lose: Lose) -> None:
        """Create or reuse the Ray actors, order them into ranks by node and GPU, and start a worker in each.

        `attend` is called with each worker's channel, and `lose` with the reason if one ends.
        """
        self._server, address = await listen(ray.util.get_node_ip_address(), attend)
        self._watchers = []
        self._actors = self._actors or [self._create_actor(rank) for rank in range(self._scaling.num_workers)]
        actors, store, seats = self._actors, None, [Seat("", "")]
        if len(actors) > 1:
            try:
                seats = await asyncio.gather(*(actor.seat.remote() for actor in actors))
                actors, seats = ([each[at] for at in order_seats(seats)] for each in (actors, seats))
                store = await actors[0].open_store.remote(one_node=len({seat.node for seat in seats}) == 1)
            except RayError as error:
                raise SetupError(_explain(0, error)) from None
        self._ranked, nodes = actors, [seat.node for seat in seats]
        distinct = list(dict.fromkeys(nodes))
        if self._is_vllm and len({nodes.count(node) for node in distinct}) > 1:
            raise SetupError(
                f"vLLM needs as many workers on each node, but Ray placed {[*map(nodes.count, distinct)]}. "
                "Free whole nodes, or set scaling_config.placement_strategy to STRICT_PACK or STRICT_SPREAD."
            )
        for rank, (actor, seat) in enumerate(zip(actors, seats, strict=True)):
            neighbours, before = nodes.count(seat.node), nodes[:rank].count(seat.node)
            assignment = Assignment(
                self.version,
                self._place(rank),
                store,
                neighbours,
                before,
                distinct.index(seat.node),
                len(distinct),
            )
            working = actor.run.remote(assignment, address, gpu_variables(seat, seats))
            self._watchers.append(asyncio.create_task(_watch(rank, working, lose)))

    async def measure(self, rank: int, process: ProcessId | None, *, with_descendants: bool) -> CpuUse:
        """Measure a worker's CPU use, through its actor if it is on another machine."""
        if not process or process.is_local:
            return await super().measure(rank, process, with_descendants=with_descendants)
        try:
            cpu_use: CpuUse = await self._ranked[rank].measure.remote(process.pid, with_descendants)
        except RayError:
            return CpuUse()
        return cpu_use

    def stop(self) -> None:
        """Kill the workers, but keep their actors and the placement group for a relaunch."""
        for actor in self._actors:
            actor.end.remote()
        if self._server:
            self._server.close()

    async def wait_stopped(self) -> None:
        """Wait up to a few seconds for the workers to exit."""
        if self._watchers:
            await asyncio.wait(self._watchers, timeout=_END_S)

    def close(self) -> None:
        """Kill the actors, and release the placement group or TPU slice."""
        for watcher in self._watchers:
            watcher.cancel()
        for actor in self._actors:
            ray.kill(actor)
        if self._slice:
            self._slice.shutdown()
        elif self.placement:
            ray.util.remove_placement_group(self.placement)
        self._actors, self._watchers, self.placement, self._slice = [], [], None, None

    def _describe_placement(self) -> dict[str, Any]:
        return dict(ray.util.placement_group_table(self.placement))

    def _create_actor(self, rank: int) -> Any:
        """Create the actor that holds the placement group's bundle number `rank`."""
        assert self.placement
        resources = dict(self._bundles[rank])
        actor_class: Any = ray.remote(WorkerActor)
        return actor_class.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory"),
            resources=resources,
            max_concurrency=2,
            runtime_env=without_secrets(self.version.config.engine_config.runtime_env) or None,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.placement, rank),
        ).remote(self._is_vllm)


async def _watch(rank: int, call: Awaitable[None], lose: Lose) -> bool:
    """Report the end of a worker's `run` call as a loss, and return whether its actor lives on.

    This also catches a worker that dies before it connects.
    """
    try:
        await call
    except RayError as error:
        lose(_explain(rank, error))
        return False
    lose(explain_death(rank))
    return True


def _explain(rank: int, error: RayError) -> str:
    """Return the message for a failure of a rank's actor, without quoting its runtime environment."""
    return NO_RUNTIME_ENV if isinstance(error, RuntimeEnvSetupError) else explain_death(rank)
