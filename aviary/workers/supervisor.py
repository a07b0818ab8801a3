"""Keeps one engine client supplied with a worker group."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from aviary.engine.vocabulary import Vocabulary
from aviary.errors import SetupError
from aviary.files import stamp_of
from aviary.workers.group import WorkerGroup
from aviary.workers.launchers.base import Launcher
from aviary.workers.messages import Result
from aviary.workers.state import ReplicaState, Room

if TYPE_CHECKING:
    from aviary.engine.inputs.processor import InputProcessor

logger = logging.getLogger(__name__)

_TURN_S = 5  # A model that has just started keeps its room this long, to take the requests that woke it.
_LONGEST_BACKOFF_S = 30
_hiding = threading.Lock()


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """transformers imports torch if it can find it. A replica only tokenizes, and is spared 250 MB."""
    modules: dict[str, Any] = sys.modules
    with _hiding:
        is_hidden = modules.setdefault("torch", None) is None
        try:
            yield
        finally:
            if is_hidden:
                del modules["torch"]


def import_input_processor(*, owns_process: bool) -> type["InputProcessor"]:
    """It takes seconds."""
    with _torch_hidden() if owns_process else nullcontext():
        from aviary.engine.inputs.processor import InputProcessor
    return InputProcessor


class Lease(Protocol):
    """A model's claim on a pool's room."""

    async def acquire(self, on_wait: Callable[[str], None]) -> None: ...

    def release(self) -> None: ...


class Supervisor:
    processor: "InputProcessor"  # Set once the state has been "ready".

    def __init__(
        self,
        new_launcher: Callable[[], Launcher],
        deliver: Callable[[Result], None],
        on_change: Callable[[], None],
        *,
        owns_process: bool,
        lease: Lease | None = None,
    ) -> None:
        """`owns_process` says that nothing else here can want torch. With a `lease`, it begins asleep."""
        self.state: ReplicaState = "parked" if lease else "starting"
        self._lease = lease
        self._launcher: Launcher | None = None
        self.group: WorkerGroup | None = None
        self.restarts = 0
        self.idle = asyncio.Event()  # The owner keeps this true to its requests.
        self.idle.set()
        self._new_launcher, self._deliver, self._on_change = new_launcher, deliver, on_change
        self._owns_process = owns_process
        self._detail = ""
        self._stamp: object = None  # Of the files that the processor was made from.
        self._settled = asyncio.Event()
        self._wanted = asyncio.Event()
        self.ready_since = 0.0
        self._giving_way: asyncio.Future[None] = asyncio.Future()

    @property
    def detail(self) -> str:
        return self._detail or (self.group.activity if self.group and self.state != "ready" else "")

    async def settle(self, timeout_s: float | None = None) -> None:
        """Wait until the workers are ready or have failed, waking them if they are parked."""
        self._wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._settled.wait()

    def obey(self, room: Room) -> None:
        if room.keep:
            self._wanted.set()
        elif self.state == "ready" and time.monotonic() - self.ready_since > _TURN_S:
            self.give_way(room.reason)

    def give_way(self, reason: str) -> None:
        """Ready workers stop once their requests have ended, and start again for the next."""
        self._wanted.clear()
        self._enter("parked", reason)
        self._giving_way.set_result(None)

    async def run(self) -> None:
        failures = 0
        while True:
            if self.state == "parked" or (self.state == "failed" and self._lease):
                await self._wanted.wait()
            launcher = self._launcher = self._launcher or self._new_launcher()
            self.group = group = WorkerGroup(launcher, self._deliver)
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
                    self.stop()
                await launcher.wait_stopped()
            if not launcher.is_warm:
                self.stop()
            if self._lease and self.state in ("parked", "failed"):
                vars(self).pop("processor", None)  # A sleeping model holds nothing.
                self._lease.release()
            if self.state == "failed":
                await asyncio.sleep(min(2**failures, _LONGEST_BACKOFF_S))
                self._wanted.clear()

    def stop(self) -> None:
        self._stop_workers()
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def _stop_workers(self) -> None:
        if self.group:
            self.group.stop()
            self.group = None

    def _enter(self, state: ReplicaState, detail: str = "") -> None:
        self.state, self._detail = state, detail
        if state in ("ready", "failed"):
            self._settled.set()
        else:
            self._settled.clear()
        self._on_change()

    async def _start(self, group: WorkerGroup) -> None:
        launcher = group.launcher
        # A failed replica stays so while it tries again, so that its callers get the cause at once.
        resuming = (self.state, self._detail) if self.state in ("failed", "recovering") else ("starting", "")
        if self._lease:
            await self._lease.acquire(partial(self._enter, "waiting"))
        folder = await asyncio.to_thread(launcher.prepare)
        await launcher.reserve(partial(self._enter, "waiting"))
        self._enter(*resuming)  # type: ignore[arg-type]
        await group.start(asyncio.create_task(asyncio.to_thread(self._load_processor, launcher, folder)))

    def _load_processor(self, launcher: Launcher, folder: Path) -> Vocabulary:
        stamp = folder, stamp_of(folder)
        if stamp == self._stamp and hasattr(self, "processor"):
            return self.processor.tokenizer.vocabulary
        kind = import_input_processor(owns_process=self._owns_process)  # It overlaps the workers' imports.
        try:
            self.processor = kind(launcher.version.config, folder)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"{folder}: the tokenizer cannot be loaded: {error!r}") from None
        self._stamp = stamp
        return self.processor.tokenizer.vocabulary

    async def _serve(self, group: WorkerGroup) -> None:
        self.ready_since, self._giving_way = time.monotonic(), asyncio.Future()
        self._enter("ready")
        await asyncio.wait([group.lost, self._giving_way], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if self._giving_way.done():
            await self.idle.wait()
            return
        self.restarts += 1
        logger.warning("%s Replacing the workers.", group.lost.result().reason)
        self._enter("recovering", group.lost.result().reason)
