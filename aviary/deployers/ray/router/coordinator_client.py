"""A router's calls to the coordinator, which fail fast while it is unreachable."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ray.exceptions import RayError

from aviary.deployers.ray.uplink import Uplink
from aviary.errors import Unavailable

_QUICK_S = 2

ActorCall = Callable[[Any], Awaitable[Any]]  # Takes the coordinator's actor.


class CoordinatorAway(Unavailable):
    def __init__(self, message: str = "The service's coordinator is restarting. Try again shortly.") -> None:
        super().__init__(message, headers={"retry-after": "1"})


class CoordinatorClient:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._overdue: set[asyncio.Task[Any]] = set()

    @property
    def is_connected(self) -> bool:
        return self._uplink.coordinator is not None

    @property
    def is_responsive(self) -> bool:
        """Whether the coordinator is connected, and no `ask_quickly` call is pending past its timeout."""
        return self.is_connected and not self._overdue

    async def ask(self, call: ActorCall) -> Any:
        """Apply `call` to the coordinator's actor handle, and return the awaited result.

        Raise CoordinatorAway if the connection is down, or is lost meanwhile.
        """
        if not self.is_connected:
            raise CoordinatorAway
        answer = asyncio.ensure_future(call(self._uplink.coordinator))
        try:
            await asyncio.wait([answer, self._uplink.lost], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
        except RayError:
            pass
        finally:
            answer.cancel()
        raise CoordinatorAway

    async def ask_quickly(self, call: ActorCall) -> Any:
        """Apply `call` to the coordinator's actor, and return the result or after 2 s raise CoordinatorAway.

        A late call keeps running, and until it ends, further calls of this method fail at once.
        """
        if not self.is_responsive:
            raise CoordinatorAway
        asking = asyncio.create_task(self.ask(call))
        asking.add_done_callback(self._forget)
        if (await asyncio.wait([asking], timeout=_QUICK_S))[0]:
            return asking.result()
        self._overdue.add(asking)
        raise CoordinatorAway

    def tell(self, call: ActorCall) -> None:
        """Make a call without waiting for its result, or drop it if the coordinator is unresponsive.

        Ray would queue such calls without bound.
        """
        if self.is_responsive:
            call(self._uplink.coordinator)

    def report_now(self) -> None:
        """Send this router's report to the coordinator without waiting for the next period."""
        self._uplink.report()

    def _forget(self, asking: asyncio.Task[Any]) -> None:
        """Stop counting a finished `ask_quickly` call as overdue, and mark its exception as retrieved."""
        self._overdue.discard(asking)
        if not asking.cancelled():
            asking.exception()  # Its caller may have left.
