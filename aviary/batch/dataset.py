"""`aviary.batch.generate`: from a Ray Dataset of prompts to one with their answers."""

import json
import logging
from dataclasses import replace
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from aviary.api.batches.rows import CHAT, COMPLETIONS, EMBEDDINGS
from aviary.batch.files.arrow import result_types, with_columns
from aviary.batch.files.columns import DEFAULT_COLUMNS, find_columns, no_such_column
from aviary.batch.files.layouts import TableLayout, check_parameters, choose_model
from aviary.batch.instance import start_instance
from aviary.batch.janitor import hire_janitor
from aviary.batch.plan import plan_release
from aviary.batch.stage import Stage, add_stage, block_rows
from aviary.cluster.environment import prepare_process
from aviary.cluster.nodes import connected_cluster
from aviary.cluster.version import ModelVersion
from aviary.config.loader import ModelSource
from aviary.errors import InvalidRequest
from aviary.offline.source import one_model

logger = logging.getLogger(__name__)


def generate(
    dataset: Dataset,
    model: ModelSource,
    *,
    instances: int = 1,
    column: str | None = None,
    chat: bool = False,
    **parameters: Any,
) -> Dataset:
    """Return `dataset` with the columns that `aviary batch` adds. Like any transformation, it is lazy.

    `model` is a model file, its mapping, a Hub id or a folder. `parameters` are those of the HTTP routes.
    """
    if not isinstance(instances, int) or instances < 1:
        raise InvalidRequest("instances must be a whole number, and at least 1.", param="instances")
    prepare_process()
    release = plan_release(one_model(model), connected_cluster(), instances, logger.warning)
    embeds = release.embeds
    name, parameters = choose_model(release.config, parameters)
    try:
        check_parameters(EMBEDDINGS if embeds else CHAT, parameters)
    except InvalidRequest:  # Only the rows will tell which of the two routes is meant.
        if embeds or chat:
            raise
        check_parameters(COMPLETIONS, parameters)
    columns = [column] if column else DEFAULT_COLUMNS
    layout = TableLayout(model=name, parameters=parameters, columns=columns, chat=chat, embeds=embeds)
    hire_janitor()
    return add_stage(dataset, Generate, block_rows(release.config, instances), release, instances, layout)


class Generate(Stage):
    """The instances are its own, and end with it."""

    def __init__(self, release: ModelVersion, instances: int, layout: TableLayout) -> None:
        started = [start_instance(release, number) for number in range(instances)]
        super().__init__(release, started, layout.record)
        self._layout = layout

    async def __call__(self, block: pa.Table) -> pa.Table:
        layout = self._layout
        if not (found := find_columns(block.column_names, layout.columns)):
            raise no_such_column(layout.columns, block.column_names, "`column`")
        prompts = pa.table({name: block[spelt] for name, spelt in found.items()}).to_pylist()
        finished = await self.answer([layout.row(n, None, values) for n, values in enumerate(prompts)])
        kinds = replace(layout, taken=frozenset(block.column_names)).result_kinds()
        records = [dict(zip(kinds, json.loads(each.record).values(), strict=True)) for each in finished]
        return with_columns(block, records, result_types(kinds))
