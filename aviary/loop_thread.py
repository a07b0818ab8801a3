"""An event loop on a thread, for a program that has none of its own or must not block it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        """Start a new event loop on a daemon thread."""
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="aviary", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedule a coroutine on the loop, and return its future."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and wait for its result."""
        return self.start(work).result()

    def soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Schedule a plain function call on the loop."""
        self._loop.call_soon_threadsafe(function, *arguments)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        """Run the event loop until `stop`, and then cancel the tasks that are left."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
