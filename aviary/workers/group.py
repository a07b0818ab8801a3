"""One model's workers: their start, their messages, and the watch for dead and hung ones."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from aviary.cluster.cpu_use import CpuUse, ProcessId
from aviary.engine.interface import Load
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import SetupError
from aviary.workers import messages
from aviary.workers.channel import Channel
from aviary.workers.launchers.base import Launcher, explain_death
from aviary.workers.messages import (
    HEARTBEAT_S,
    IMPORT_SILENCE_S,
    Allow,
    Failed,
    Heartbeat,
    Hello,
    Paused,
    WorkerInfo,
)
from aviary.workers.watchdog import StallTimer, combine

T = TypeVar("T")

# Loading may stand still for so many of the model's timeouts. NCCL alone can take minutes to connect.
_LOADING_TIMEOUTS, _ACCELERATOR_LOADING_TIMEOUTS = 12, 60


class Loss(NamedTuple):
    reason: str
    crashed: bool = False


@dataclass(slots=True)
class _Rank:
    channel: Channel
    process: ProcessId | None
    silence: StallTimer
    heartbeat: Heartbeat | None = None
    loaded: WorkerInfo | None = None


class WorkerGroup:
    """The ranks of one replica. It starts once: if any rank is lost, its owner makes a new group."""

    def __init__(self, launcher: Launcher, deliver: Callable[[messages.Reply], None]) -> None:
        """Create a group that `launcher` will start. `deliver` receives the engine's replies."""
        self.launcher, self._deliver = launcher, deliver
        self._config = launcher.version.config
        self._scaling = self._config.scaling_config
        self._ranks: dict[int, _Rank] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._paused = asyncio.Event()
        self._all_loaded = asyncio.Event()
        self.lost: asyncio.Future[Loss] = asyncio.Future()

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        """The pid, node, weights and token limits of each rank that has loaded, in rank order."""
        return tuple(rank.loaded for _, rank in sorted(self._ranks.items()) if rank.loaded)

    @property
    def activity(self) -> str:
        """What the first rank that has not loaded yet is doing, for the status."""
        beats = (rank.heartbeat for rank in self._ranks.values() if not rank.loaded)
        return next((beat.activity for beat in beats if beat), "starting workers")

    @property
    def load(self) -> Load:
        """The engine's load, from rank 0's last heartbeat."""
        leader = self._ranks.get(0)
        return leader.heartbeat.load if leader and leader.heartbeat else Load()

    def send(self, message: messages.Order) -> None:
        """Send a message to rank 0's engine loop."""
        self._ranks[0].channel.send(message)

    async def step(self) -> None:
        """Have the engine take one step and pause. Returns early if the group is lost."""
        self._paused.clear()
        self.send(Allow(1))
        if not self.lost.done():
            await self._paused.wait()

    async def start(self, vocabulary: Awaitable[Vocabulary]) -> None:
        """Launch the workers, and wait until all have loaded.

        Raise SetupError if one is lost, or if their weights differ. The tokenizer loads while the workers
        start, so the vocabulary is an awaitable.
        """
        self._vocabulary = vocabulary
        if self.launcher.shares_interpreter:
            await vocabulary
        else:
            self._spawn(self._watch())
        await self._unless_lost(self.launcher.launch(self._read_rank, self._lose))
        await self._unless_lost(self._all_loaded.wait())
        if len({worker.weights for worker in self.workers}) > 1:
            raise SetupError("The workers' nodes have different weights. Set model_init_kwargs.revision.")

    def stop(self) -> None:
        """Mark the group as lost, close its channels, and end its workers."""
        self._lose("The workers were stopped.")
        for task in self._tasks:
            task.cancel()
        for rank in self._ranks.values():
            rank.channel.close()
        self.launcher.stop()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine in the background until the group stops."""
        self._tasks.add(asyncio.create_task(work))

    def _lose(self, reason: str, *, crashed: bool = False) -> None:
        """Record that the group's workers are unusable, by resolving `lost` with the first `reason` given.

        `crashed` means that the engine raised an exception, so a request is the likely cause.
        """
        if not self.lost.done():
            self.lost.set_result(Loss(reason, crashed))
            self._paused.set()

    async def _unless_lost(self, work: Awaitable[T]) -> T:
        """Await `work`, but raise SetupError as soon as the group is lost."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.lost], return_when=asyncio.FIRST_COMPLETED)
            if self.lost.done():
                raise SetupError(self.lost.result().reason)
            result: T = task.result()
            return result
        finally:
            task.cancel()

    async def _send_vocabulary(self, channel: Channel) -> None:
        """Send a rank the vocabulary once the tokenizer has loaded, or lose the group if that fails."""
        try:
            channel.send(await asyncio.shield(self._vocabulary))
        except Exception as error:
            self._lose(
                str(error) if isinstance(error, SetupError) else f"The tokenizer was not loaded: {error!r}"
            )

    async def _read_rank(self, channel: Channel) -> None:
        """Serve one worker's channel: register its rank, send it the vocabulary, and handle its messages.

        The engine's replies go to `deliver`. If the worker fails or hangs up, the whole group is marked as
        lost.
        """
        incoming = aiter(channel)
        with suppress(StopAsyncIteration):
            hello: Hello = await anext(incoming)
            silence = StallTimer(partial(self.launcher.measure, *hello, with_descendants=False))
            rank = self._ranks[hello.rank] = _Rank(channel, hello.process, silence)
            self._spawn(self._send_vocabulary(channel))
            async for message in incoming:
                silence.reset()
                match message:
                    case _ if isinstance(message, messages.Reply) and not self.lost.done():
                        self._deliver(message)
                    case Paused():
                        self._paused.set()
                    case Heartbeat():
                        rank.heartbeat = message
                    case WorkerInfo():
                        rank.loaded = message
                        if len(self.workers) == self._scaling.num_workers:
                            self._all_loaded.set()
                    case Failed(reason, crashed):
                        # In a larger group, the usual exception is the echo of another rank's death.
                        self._lose(reason, crashed=crashed and self._scaling.num_workers == 1)
            self._lose(explain_death(hello.rank))

    async def _watch(self) -> None:
        """Mark the group as lost if a rank's heartbeats or progress stop, unless it is merely slow."""
        timeout_s = self._config.deployment_config.health_check_timeout_s
        on_accelerator = bool(self._scaling.num_gpus_per_worker or self._scaling.tpu)
        loading_timeout_s = timeout_s * (
            _ACCELERATOR_LOADING_TIMEOUTS if on_accelerator else _LOADING_TIMEOUTS
        )
        stall, last_progress = StallTimer(self._measure_all, waits_by_spinning=on_accelerator), None
        while not self.lost.done():
            await asyncio.sleep(HEARTBEAT_S)
            for index, rank in self._ranks.items():
                if rank.silence.tick(
                    HEARTBEAT_S, timeout_s if rank.loaded else max(timeout_s, IMPORT_SILENCE_S)
                ):
                    self._lose(f"Worker {index} stopped answering.")
            beats = [rank.heartbeat for rank in self._ranks.values() if rank.heartbeat]
            progress = [(beat.activity, beat.progress) for beat in beats]
            is_stepping = any(beat.is_stepping for beat in beats)
            have_files = sum(beat.has_files for beat in beats) == self._scaling.num_workers
            is_loading = have_files and not self._all_loaded.is_set()
            if progress != last_progress or not (is_stepping or is_loading):
                stall.reset()
            elif is_loading and stall.tick(HEARTBEAT_S, loading_timeout_s):
                self._lose(
                    f'The workers hung for {loading_timeout_s:g} s at "{self.activity}". '
                    "Between nodes, check the firewall. "
                    "To wait longer, raise deployment_config.health_check_timeout_s."
                )
            elif not is_loading and stall.tick(HEARTBEAT_S, timeout_s):
                self._lose(f"The engine made no progress for {timeout_s:g} s.")
            last_progress = progress

    async def _measure_all(self) -> CpuUse:
        """Measure the combined CPU use of all ranks and their child processes."""
        measure = partial(self.launcher.measure, with_descendants=True)
        return combine(await asyncio.gather(*(measure(at, rank.process) for at, rank in self._ranks.items())))
