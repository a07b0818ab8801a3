"""Work that must go on for as long as the coordinator lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)


async def repeat(period_s: float, *chores: Callable[[], Awaitable[None] | None]) -> None:
    """A chore that fails is logged. It keeps neither the others nor its own next turn from running."""
    while True:
        await asyncio.sleep(period_s)
        for chore in chores:
            try:
                if pending := chore():
                    await pending
            except Exception:
                logger.exception("%s failed, and will be tried again.", chore.__qualname__)
