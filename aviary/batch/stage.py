"""The Ray Data operator that feeds a fleet. It is one actor, on the driver's node, which must live anyway."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ray.data import ActorPoolStrategy, Dataset

from aviary.api.batches.journal import Finished
from aviary.api.batches.rows import Row, Shape
from aviary.batch.fleet import Fleet, Notice, rows_in_flight
from aviary.batch.janitor import on_this_node
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig

_BLOCKS_AT_ONCE = 4
_LEAST_BLOCK_ROWS = 1024


def block_rows(config: ModelConfig, instances: int) -> int:
    """So many that the blocks under way fill the engines, though the oldest waits for one long answer."""
    return max(_LEAST_BLOCK_ROWS, 4 * instances * rows_in_flight(config))


def add_stage(
    dataset: Dataset, kind: "type[Stage]", batch_size: int | None, *arguments: object, **options: Any
) -> Dataset:
    pool = ActorPoolStrategy(
        size=1, max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE, max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE
    )
    staged: Dataset = dataset.map_batches(
        kind,
        fn_constructor_args=arguments,
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=pool,
        **on_this_node(),
        **options,
    )
    # A block may take hours. The instances watch their own engines for a hang.
    staged.context.execution_no_progress_timeout_s = -1
    return staged


class Stage:
    def __init__(self, release: ModelVersion, instances: Sequence[Any], shape: Shape) -> None:
        self.fleet = Fleet(release, instances, shape, self.notify)
        self._opening: asyncio.Task[None] | None = None

    def notify(self, notice: Notice) -> None:
        pass

    async def open(self) -> None:
        await self.fleet.open()

    async def answer(self, rows: Sequence[Row]) -> list[Finished]:
        self._opening = self._opening or asyncio.create_task(self.open())  # Only now is there an event loop.
        await self._opening
        return await self.fleet.answer(rows)

    async def __call__(self, block: Any) -> Any:
        raise NotImplementedError
