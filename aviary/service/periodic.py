"""Work that must go on for as long as the service lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)


async def repeat(period_s: float, *chores: Callable[[], Awaitable[None] | None]) -> None:
    """Run the chores every period, for ever. One that fails is logged, and holds up no other."""
    while True:
        await asyncio.sleep(period_s)
        for chore in chores:
            try:
                if pending := chore():
                    await pending
            except Exception:
                logger.exception("%s failed, and will be tried again.", chore.__qualname__)
