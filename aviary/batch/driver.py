"""Feeds a job's rows to its fleet, and saves them as they finish."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import islice

from aviary.batch.fleet import Fleet, Notice, rows_in_flight
from aviary.batch.instance import InstanceStatus, start_instance
from aviary.cluster.version import ModelVersion
from aviary.loop_thread import LoopThread
from aviary.rows.journal import Finished, Journal
from aviary.rows.requests import Row
from aviary.rows.results import Shape

_TICK_S = 0.2

Report = Callable[[InstanceStatus | None], None]  # None follows each save.


def run_rows(
    rows: Iterator[Row], version: ModelVersion, instances: int, shape: Shape, journal: Journal, report: Report
) -> None:
    """Run a batch job's rows on `instances` engine actors, and save them to the journal as they finish.

    `shape` makes each row's output record. `report` gets each change of an engine's status, and None after
    each save. The work runs on a thread of its own, so that Ctrl-C cannot interrupt a save.
    """
    loop, stopped = LoopThread(), asyncio.Event()

    async def stop() -> None:
        """Tell `drive` to save once more and end. This runs on the event loop's thread."""
        stopped.set()

    def notify(notice: Notice) -> None:
        """Add a finished row to the journal, or report an instance's new status."""
        if isinstance(notice, Finished):
            journal.add(notice)
        else:
            report(notice)

    async def drive() -> None:
        """Start the engine actors and send them the rows, saving periodically, until done or stopped."""
        fleet = Fleet(
            version, [start_instance(version, number) for number in range(instances)], shape, notify
        )
        feeding = asyncio.create_task(_feed(fleet, rows, instances * rows_in_flight(version.config)))
        try:
            is_last = False
            while not is_last:
                await asyncio.wait([feeding], timeout=_TICK_S)
                is_last = feeding.done() or stopped.is_set()
                if journal.is_due or is_last:
                    await asyncio.to_thread(journal.save)
                    report(None)
            if feeding.done():
                feeding.result()
        finally:
            feeding.cancel()
            fleet.close()

    driving = loop.start(drive())
    try:
        driving.result()
    finally:
        loop.call(stop())
        driving.exception()
        loop.stop()


async def _feed(fleet: Fleet, rows: Iterator[Row], at_once: int) -> None:
    """Open the engine pool, and queue `at_once` more rows whenever it runs low, until all are answered."""
    await fleet.open()
    try:
        async with asyncio.TaskGroup() as answers:
            while chunk := await asyncio.to_thread(list[Row], islice(rows, at_once)):
                fleet.wants_rows.clear()
                answers.create_task(fleet.answer(chunk))
                await fleet.wants_rows.wait()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
