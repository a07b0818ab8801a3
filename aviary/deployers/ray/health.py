"""How Serve learns that a replica or a router has died."""

import asyncio

CHECK_PERIOD_S = 0.1
_CHECK_LASTS_S = 10  # Serve allows 30.


class HeldHealthCheck:
    """A health check that stays open, so it fails the moment that its process dies, at little cost."""

    _was_checked = False

    async def check_health(self) -> None:
        """Pass Serve's health check, but only after a long sleep, so that a death fails it at once.

        The first check returns immediately.
        """
        if self._was_checked:  # Serve waits for the first check before the replica counts as started.
            await asyncio.sleep(_CHECK_LASTS_S)
        self._was_checked = True
