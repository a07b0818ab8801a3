"""Starts an engine client's worker group, and restarts it when it is lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from aviary.engine.interface import Load
from aviary.errors import SetupError
from aviary.workers.group import WorkerGroup
from aviary.workers.launchers.base import Launcher
from aviary.workers.messages import Reply, WorkerInfo
from aviary.workers.state import ReplicaState, Room
from aviary.workers.tokenizing import Tokenizing

logger = logging.getLogger(__name__)

# A model that has just started is not evicted for this long, so that it takes the requests that woke it.
_TURN_S = 5
_MAX_BACKOFF_S = 30


class RoomLease(Protocol):
    """An on-demand model's claim on the memory and GPUs that such models share."""

    async def acquire(self, on_wait: Callable[[str], None]) -> None:
        """Wait until the model may load. If it must wait, tell `on_wait` why."""

    def release(self) -> None: ...


class Supervisor:
    """Starts a worker group when it is made, and another whenever that one is lost."""

    def __init__(
        self,
        new_launcher: Callable[[], Launcher],
        tokenizing: Tokenizing,
        deliver: Callable[[Reply], None],
        on_change: Callable[[], None] = lambda: None,
        lease: RoomLease | None = None,
    ) -> None:
        """Begin to run a model's workers, and to replace them when they are lost.

        With a `lease` on the on-demand pool, they start only when first needed. `deliver` receives the
        engine's replies, and `on_change` runs whenever the state changes.
        """
        self.state: ReplicaState = "parked" if lease else "starting"
        self.restarts = 0
        self.ready_since = 0.0
        self._new_launcher, self._tokenizing, self._lease = new_launcher, tokenizing, lease
        self._deliver, self._on_change = deliver, on_change
        self._launcher: Launcher | None = None
        self._group: WorkerGroup | None = None
        self._detail = ""
        self._idle, self._settled, self._wanted = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._parking: asyncio.Future[None] = asyncio.Future()
        self._supervising = asyncio.create_task(self._supervise())

    @property
    def detail(self) -> str:
        """What the workers are doing, or why they are not ready."""
        return self._detail or (self._group.activity if self._group and self.state != "ready" else "")

    @property
    def ready_group(self) -> WorkerGroup | None:
        """The worker group, or None unless it is loaded, alive and taking requests."""
        group = self._group
        return group if group and self.state == "ready" and not group.lost.done() else None

    @property
    def launcher(self) -> Launcher | None:
        """The launcher of the present workers. There is none while no workers exist."""
        return self._group.launcher if self._group else None

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        return self._group.workers if self._group else ()

    @property
    def load(self) -> Load:
        """The engine's running and queued sequences and KV cache use. Zero while there are no workers."""
        return self._group.load if self._group else Load()

    def set_busy(self, is_busy: bool) -> None:
        """Record whether requests are running, since `park` stops the workers only once none is."""
        if is_busy:
            self._idle.clear()
        else:
            self._idle.set()

    async def settle(self, timeout_s: float | None = None) -> None:
        """Wait until the workers are ready or have failed, starting them if the model was unloaded.

        After `timeout_s` it returns anyway, without an error.
        """
        self._wanted.set()
        if self.state == "ready" and self._group and self._group.lost.done():
            self._settled.clear()  # `_serve` has yet to be woken by the loss.
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._settled.wait()

    def park_or_wake(self, room: Room) -> None:
        """Restart the stopped workers if `room.keep`. Otherwise stop them, to free their resources.

        Only workers that have been ready for a few seconds are stopped, once their requests have ended.
        """
        if room.keep:
            self._wanted.set()
        elif self.state == "ready" and time.monotonic() - self.ready_since > _TURN_S:
            self.park(room.reason)

    def park(self, reason: str) -> None:
        """Park the workers: stop them once their requests have ended, until the next request.

        Call it only in the "ready" state.
        """
        self._wanted.clear()
        self._enter("parked", reason)
        self._parking.set_result(None)

    def stop(self) -> None:
        """Stop the workers permanently, and release their resources."""
        self._supervising.cancel()
        self._close_launcher()
        if self._lease:
            self._lease.release()

    async def wait_stopped(self) -> None:
        with suppress(asyncio.CancelledError):
            await self._supervising

    async def _supervise(self) -> None:
        """Run the restart loop, and enter the failed state if the loop itself raises."""
        try:
            await self._keep_workers()
        except Exception as error:  # Otherwise callers would wait for ever for a state that cannot change.
            logger.exception("The workers' supervisor failed.")
            self._enter("failed", repr(error))

    async def _keep_workers(self) -> None:
        """Run worker groups for ever: replace lost ones, and back off after a failed start.

        A model that was unloaded, or an on-demand one that has failed, starts again only when it is asked
        for.
        """
        failures = 0
        while True:
            if self.state == "parked" or (self.state == "failed" and self._lease):
                await self._wanted.wait()
            launcher = self._launcher = self._launcher or self._new_launcher()
            self._group = group = WorkerGroup(launcher, self._deliver)
            try:
                await self._start(group)
                failures = 0
                await self._serve(group)
            except Exception as error:
                failures += 1
                if not isinstance(error, SetupError):
                    logger.exception("The workers could not be started.")
                # A replacement that is itself lost gets a second chance before callers are refused.
                state: ReplicaState = "recovering" if self.restarts and failures == 1 else "failed"
                self._enter(state, str(error) if isinstance(error, SetupError) else repr(error))
            finally:
                self._stop_workers()
                if self.state != "recovering" or failures:
                    self._close_launcher()
                await launcher.wait_stopped()
            if not launcher.is_warm:
                self._close_launcher()
            if self._lease and self.state in ("parked", "failed"):
                self._tokenizing.unload()  # A sleeping model holds nothing.
                self._lease.release()
            if self.state == "failed":
                await asyncio.sleep(min(2**failures, _MAX_BACKOFF_S))
                self._wanted.clear()

    def _close_launcher(self) -> None:
        """Stop the workers, and release the resources that their launcher holds."""
        self._stop_workers()
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def _stop_workers(self) -> None:
        if self._group:
            self._group.stop()
            self._group = None

    def _enter(self, state: ReplicaState, detail: str = "") -> None:
        """Set the replica's state and its explanation, and call `on_change`.

        The states "ready" and "failed" wake the callers of `settle`.
        """
        self.state, self._detail = state, detail
        if state in ("ready", "failed"):
            self._settled.set()
        else:
            self._settled.clear()
        self._on_change()

    async def _start(self, group: WorkerGroup) -> None:
        """Reserve the group's resources, launch its workers, and wait until they and the tokenizer load."""
        launcher = group.launcher
        # A failed replica stays so while it tries again, so that its callers get the cause at once.
        resuming = (self.state, self._detail) if self.state in ("failed", "recovering") else ("starting", "")
        if self._lease:
            await self._lease.acquire(partial(self._enter, "waiting"))
        folder = await asyncio.to_thread(launcher.prepare)
        await launcher.reserve(partial(self._enter, "waiting"))
        self._enter(*resuming)  # type: ignore[arg-type]
        await group.start(asyncio.create_task(asyncio.to_thread(self._tokenizing.load, folder)))

    async def _serve(self, group: WorkerGroup) -> None:
        """Enter the "ready" state, and wait until the workers are lost or are to be unloaded.

        A loss counts as a restart, and enters "recovering". An unload waits for the running requests to end.
        """
        self.ready_since, self._parking = time.monotonic(), asyncio.Future()
        self._enter("ready")
        await asyncio.wait([group.lost, self._parking], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if self._parking.done():
            await self._idle.wait()
            return
        self.restarts += 1
        logger.warning("%s Replacing the workers.", group.lost.result().reason)
        self._enter("recovering", group.lost.result().reason)
