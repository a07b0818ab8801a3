"""Runs a job's blocks on Ray Data. Rows come back over a socket as they finish, long before their block."""

import asyncio
import logging
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data

from aviary.api.batches.journal import Finished, Journal
from aviary.api.batches.rows import Shape
from aviary.batch.blocks import read_block
from aviary.batch.fleet import Notice
from aviary.batch.instance import Standing
from aviary.batch.stage import Stage, add_stage
from aviary.cluster.version import ModelVersion
from aviary.errors import AviaryError, SetupError
from aviary.workers.channel import Address, Channel, connect, listen

_TICK_S = 0.2
_LAST_ROWS_S = 30


class Answer(Stage):
    def __init__(
        self, release: ModelVersion, instances: Sequence[Any], shape: Shape, driver: Address, path: Path
    ) -> None:
        super().__init__(release, instances, shape)
        self._address, self._path = driver, path

    async def open(self) -> None:
        self._driver = await connect(self._address)
        self._watching = asyncio.create_task(self._watch_driver())
        await super().open()

    async def _watch_driver(self) -> None:
        async for _ in self._driver:
            pass
        self.fleet.fail(SetupError("The job was stopped."))

    def notify(self, notice: Notice) -> None:
        self._driver.send(notice)

    async def __call__(self, block: pa.Table) -> pa.Table:
        rows = [row for span in block.to_pylist() for row in read_block(self._path, **span)]
        return pa.table({"rows": [len(await self.answer(rows))]})


class Collector:
    """Saves the rows, on a thread of its own. If it cannot, it hangs up, and that ends the dataset."""

    def __init__(self, journal: Journal, total: int, report: Callable[[Standing | None], None]) -> None:
        self.failure: AviaryError | None = None
        self._journal, self._total, self._report = journal, total, report
        self._channels: list[Channel] = []
        self._deadline: float | None = None
        listening: Future[Address] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._collect(listening)), daemon=True)
        self._thread.start()
        self.address = listening.result()

    def stop(self, patience_s: float) -> None:
        """Wait so long for the rows that are still on their way."""
        self._deadline = time.monotonic() + patience_s
        self._thread.join()

    def _may_end(self) -> bool:
        if self._deadline is None:
            return False
        return self._journal.rows >= self._total or time.monotonic() >= self._deadline

    async def _collect(self, listening: "Future[Address]") -> None:
        server, address = await listen(ray.util.get_node_ip_address(), self._attend)
        listening.set_result(address)
        journal = self._journal
        try:
            while not self._may_end():
                await asyncio.sleep(_TICK_S)
                is_last = journal.rows + journal.unsaved_rows >= self._total
                if journal.rows < self._total and (journal.is_due or is_last):
                    await asyncio.to_thread(journal.save)
                    self._report(None)
            await asyncio.to_thread(journal.save)
        except AviaryError as error:
            self.failure = error
        finally:
            server.close()
            for channel in self._channels:
                channel.close()
            await asyncio.sleep(0.01)  # For their readers to end.

    async def _attend(self, channel: Channel) -> None:
        self._channels.append(channel)
        notice: Notice
        async for notice in channel:
            if isinstance(notice, Finished):
                self._journal.add(notice)
            elif isinstance(notice, Standing):
                self._report(notice)
            else:
                self.failure = self.failure or notice


def run_blocks(
    path: Path,
    spans: list[dict[str, int]],
    release: ModelVersion,
    instances: Sequence[Any],
    shape: Shape,
    collector: Collector,
) -> str | None:
    """If Ray Data fails, return why. The caller goes on from the saved rows, which Ray's retry would redo."""
    _quieten()
    try:
        dataset = ray.data.from_items(spans, override_num_blocks=len(spans))
        arguments = release, instances, shape, collector.address, path
        add_stage(dataset, Answer, None, *arguments, max_restarts=0).take_all()
        collector.stop(_LAST_ROWS_S)
        cause = None
    except Exception as error:
        collector.stop(1)
        cause = f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]
    finally:
        collector.stop(0)
    if collector.failure:
        raise collector.failure
    return cause


def _quieten() -> None:
    """The command has its own progress and errors."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # Nothing else names max_restarts.
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
