"""`aviary.batch.generate`: from a Ray Dataset of prompts to one with their answers."""

import asyncio
import json
import logging
from dataclasses import replace
from typing import Any

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset

from aviary.batch.files.arrow import result_types, with_columns
from aviary.batch.files.columns import DEFAULT_COLUMNS, find_columns, no_such_column
from aviary.batch.files.layouts import TableLayout, check_parameters, choose_model
from aviary.batch.fleet import Fleet, rows_in_flight
from aviary.batch.instance import start_instance
from aviary.batch.janitor import on_this_node, start_janitor
from aviary.batch.plan import plan_version
from aviary.cluster.environment import prepare_process
from aviary.cluster.nodes import connected_cluster
from aviary.cluster.version import ModelVersion
from aviary.config.loader import ModelSource
from aviary.errors import InvalidRequest
from aviary.offline.source import one_model
from aviary.rows.requests import CHAT, COMPLETIONS, EMBEDDINGS

logger = logging.getLogger(__name__)

_BLOCKS_AT_ONCE = 4
_MIN_BLOCK_ROWS = 1024


def generate(
    dataset: Dataset,
    model: ModelSource,
    *,
    instances: int = 1,
    column: str | None = None,
    chat: bool = False,
    **parameters: Any,
) -> Dataset:
    """Run a model on each row's prompt, and lazily return `dataset` with result columns added.

    `model` is a model file, its mapping, a Hub id or a folder, and `instances` engines run it. Prompts are in
    `column`, by default `prompt` or `messages`; `chat` sends plain texts through the chat template.
    `parameters` are those of the HTTP routes.
    """
    if not isinstance(instances, int) or instances < 1:
        raise InvalidRequest("instances must be a whole number, and at least 1.", param="instances")
    prepare_process()
    version = plan_version(one_model(model), connected_cluster(), instances, logger.warning)
    embeds = version.embeds
    name, parameters = choose_model(version.config, parameters)
    try:
        check_parameters(EMBEDDINGS if embeds else CHAT, parameters)
    except InvalidRequest:  # Only the rows will tell which of the two routes is meant.
        if embeds or chat:
            raise
        check_parameters(COMPLETIONS, parameters)
    columns = [column] if column else DEFAULT_COLUMNS
    layout = TableLayout(model=name, parameters=parameters, columns=columns, chat=chat, embeds=embeds)
    start_janitor()
    pool = ActorPoolStrategy(
        size=1, max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE, max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE
    )
    answered: Dataset = dataset.map_batches(
        Generate,
        fn_constructor_args=(version, instances, layout),
        # Large enough that the blocks in flight fill the engines, even if one waits for a long answer.
        batch_size=max(_MIN_BLOCK_ROWS, 4 * instances * rows_in_flight(version.config)),
        batch_format="pyarrow",
        compute=pool,
        **on_this_node(),
    )
    # A block may take hours. The instances watch their own engines for a hang.
    answered.context.execution_no_progress_timeout_s = -1
    return answered


class Generate:
    """The Ray Data callable that answers each block of rows on a fleet of instances.

    It is a single actor on the driver's node, since the job depends on that node anyway.
    """

    def __init__(self, version: ModelVersion, instances: int, layout: TableLayout) -> None:
        """Start `instances` engine actors, without waiting. `layout` maps rows to requests and results."""
        started = [start_instance(version, number) for number in range(instances)]
        self._fleet, self._layout = Fleet(version, started, layout.record, lambda _: None), layout
        self._opening: asyncio.Task[None] | None = None

    async def __call__(self, block: pa.Table) -> pa.Table:
        """Answer a block's prompts, and return the block with the result columns added."""
        # The fleet opens at the first call, since __init__ has no event loop.
        self._opening = self._opening or asyncio.create_task(self._fleet.open())
        await self._opening
        layout = self._layout
        if not (found := find_columns(block.column_names, layout.columns)):
            raise no_such_column(layout.columns, block.column_names, "`column`")
        prompts = pa.table({name: block[spelt] for name, spelt in found.items()}).to_pylist()
        finished = await self._fleet.answer([layout.row(n, None, values) for n, values in enumerate(prompts)])
        kinds = replace(layout, taken=frozenset(block.column_names)).result_kinds()
        records = [dict(zip(kinds, json.loads(each.record).values(), strict=True)) for each in finished]
        return with_columns(block, records, result_types(kinds))
