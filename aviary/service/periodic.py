"""Work that must go on for as long as the service lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)


async def repeat(period_s: float, *chores: Callable[[], Awaitable[None] | None]) -> None:
    """Run the chores in order, with `period_s` of sleep before each round, for ever.

    One that raises is logged, and the others still run.
    """
    while True:
        await asyncio.sleep(period_s)
        for chore in chores:
            try:
                if pending := chore():
                    await pending
            except Exception:
                logger.exception("%s failed, and will be tried again.", chore.__qualname__)
