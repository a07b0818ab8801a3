"""Runs one batch on one router, resuming from its journal."""

import asyncio
import logging
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from aviary.api.batches.records import DataDamaged
from aviary.api.batches.rows import BackgroundCall, Expired, answer, openai_record
from aviary.api.batches.stored_batches import Lease, StoredBatch, StoredBatches
from aviary.api.batches.stored_files import StoredFiles
from aviary.api.names import list_aliases
from aviary.config.service import ApiKey, ServiceConfig
from aviary.errors import BudgetHeld, ModelNotFound, Overloaded, Unavailable, UpstreamFailed
from aviary.rows.journal import Journal
from aviary.rows.lines import read_lines
from aviary.rows.requests import Row, read_entries, read_requests
from aviary.rows.results import Outcome, finish
from aviary.service.backend import Backend
from aviary.storage.store import StorageError

logger = logging.getLogger(__name__)

LEASE_S = 15
TICK_S = 1

_SETTLE_S = 0.2  # Time for another router's simultaneous lease write to land.
_ROWS_READ_AT_ONCE, _BYTES_READ_AT_ONCE = 16, 1_000_000
_MAX_REMOTE_ROWS, _MAX_UPSTREAM_FAILURES = 32, 8
_MAX_BYTES_IN_FLIGHT = 15_000_000  # The memory of the parsed rows being answered. A larger row runs alone.
_KINDS = ("output", "error")


class _LeaseLost(Exception):
    """Another router holds the batch's lease, or the batch has left the queue."""


class Execution:
    """Runs a batch under a lease, so that only one router works on it at a time."""

    _journal: Journal

    def __init__(
        self,
        batch: StoredBatch,
        holder: str,
        files: StoredFiles,
        batches: StoredBatches,
        backend: Backend,
        service: ServiceConfig,
        key: ApiKey | None,
    ) -> None:
        """Prepare to run a batch as the API key `key`, without that key's rate limits.

        `holder` is this process's id in the batch's lease, which keeps other API servers from running it.
        """
        self._batch, self._holder, self._files, self._batches = batch, holder, files, batches
        self._backend, self._service = backend, service
        # Rate limits are for live requests, which a batch would otherwise lock out.
        self._key = key and key.without_rate_limits()
        self._window = 1

    async def run(self, *, may_answer: bool) -> None:
        """Take the lease, run the batch to its end, and take it off the queue.

        Return quietly if another router holds the lease. Without `may_answer`, run no rows: only finalize a
        batch that is cancelled, expired or over.
        """
        with suppress(_LeaseLost):
            await asyncio.to_thread(self._renew_lease, may_take=True)
            await asyncio.sleep(_SETTLE_S)
            await asyncio.to_thread(self._renew_lease)
            self._batch = await asyncio.to_thread(self._batches.read, self._batch.owner, self._batch.id)
            if not self._batch.is_over:
                if not (may_answer or self._batch.must_stop):
                    return
                await self._work_under_lease()
            await asyncio.to_thread(self._batches.retire, self._batch)

    async def _work_under_lease(self) -> None:
        """Run the batch while renewing its lease, and release the lease if cancelled."""
        work = asyncio.create_task(self._work())
        try:
            while not (await asyncio.wait([work], timeout=LEASE_S / 5))[0]:
                with suppress(StorageError):
                    await asyncio.to_thread(self._renew_lease)
            work.result()
        except asyncio.CancelledError:  # The router is stopping, or the key is gone. Give the lease up.
            work.cancel()
            await asyncio.wait([work])
            await asyncio.to_thread(self._renew_lease, lasting_s=0)
            raise
        finally:
            work.cancel()

    def _check_lease(self, *, may_take: bool = False) -> None:
        """Raise _LeaseLost unless this process holds the batch's lease. `may_take` accepts a lapsed one."""
        lease = self._batches.lease(self._batch.owner, self._batch.id)
        if not lease or not (lease.holder == self._holder or (may_take and lease.until <= time.time())):
            raise _LeaseLost

    def _renew_lease(self, *, may_take: bool = False, lasting_s: float | None = None) -> None:
        """Make this router's lease end `lasting_s` from now, by default LEASE_S, or raise _LeaseLost.

        With `may_take`, a lapsed lease is taken over.
        """
        self._check_lease(may_take=may_take)
        until = time.time() + (LEASE_S if lasting_s is None else lasting_s)
        self._batches.set_lease(self._batch, Lease(self._holder, until))

    async def _work(self) -> None:
        """Run the batch's requests that have no saved result, then write its result files and status."""
        self._journal = await asyncio.to_thread(Journal, self._batches.store, self._batch.work("parts"))
        for name in self._journal.damaged_parts:
            logger.error("%s in the state is damaged. The rows that it lost are answered again.", name)
        with closing(self._journal):
            try:
                if self._has_unfinished_rows and not self._batch.must_stop:
                    self._batch.enter("in_progress")
                    await self._answer_all()
                end = await asyncio.to_thread(self._settle_rows)
            except DataDamaged as error:  # The input file is damaged. Only the saved rows can be returned.
                self._batch.set_errors(
                    [{"code": error.code, "message": str(error), "param": None, "line": None}]
                )
                end = "failed"
            await asyncio.to_thread(self._finalize, end)

    @property
    def _has_unfinished_rows(self) -> bool:
        return self._journal.rows < int(self._batch.shown["request_counts"]["total"])

    def _unfinished_rows(self) -> Iterator[Row]:
        """Yield the requests in the batch's input file that have no result yet."""
        with self._batches.open_input(self._batch) as content:
            entries = read_entries(read_lines(content, self._service.max_body_bytes))
            rows = read_requests(entries, self._batch.shown["endpoint"])
            yield from filter(lambda row: row.position not in self._journal, rows)

    async def _answer_all(self) -> None:
        """Run the batch's remaining requests until all are done, or it is cancelled or expires.

        Results are saved periodically and at the end. Raise StorageFull if the disk is nearly full.
        """
        await asyncio.to_thread(self._files.check_free_space)
        await self._resize_window()
        feeding = asyncio.create_task(self._feed(self._unfinished_rows()))
        try:
            await asyncio.to_thread(self._save)
            while not feeding.done() and not self._batch.must_stop:
                await asyncio.wait([feeding], timeout=TICK_S)
                await asyncio.to_thread(self._batches.notice_cancel, self._batch)
                if self._journal.is_due:
                    await asyncio.to_thread(self._save)
                    await asyncio.to_thread(self._files.check_free_space)
                    await self._resize_window()
            if feeding.done():
                feeding.result()
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            await asyncio.to_thread(self._save)

    async def _resize_window(self) -> None:
        """Set the limit on rows in flight: enough to fill every replica, plus a few queued.

        A remote model gets at most half of its concurrency.
        """
        replicas = 1
        model = self._batch.shown["model"]
        if card := self._backend.models().get(min(list_aliases(self._backend).get(model, [model]))):
            settings = card.config.deployment_config
            if settings.autoscaling_config.most_replicas > 1:
                with suppress(Unavailable, KeyError):
                    replicas = len((await self._backend.status())[card.parent or card.id]["replicas"]) or 1
            waiting = min(settings.max_ongoing_requests // 4 + 1, settings.max_queued_requests)
            self._window = replicas * (settings.max_ongoing_requests + waiting)
            # The upstream cannot prioritize live requests over rows, so leave room for them.
            if card.config.is_remote:
                self._window = min(max(settings.max_ongoing_requests // 2, 1), _MAX_REMOTE_ROWS)

    async def _feed(self, rows: Iterator[Row]) -> None:
        """Run the batch's requests concurrently, within the limits on their number and bytes in flight."""
        running: dict[asyncio.Task[None], int] = {}  # Each row's task, with the row's bytes.
        bytes_in_flight = 0
        try:
            async with asyncio.TaskGroup() as group:
                while chunk := await asyncio.to_thread(_read_chunk, rows):
                    for row in chunk:
                        running[group.create_task(self._answer(row))] = row.parsed_bytes
                        bytes_in_flight += row.parsed_bytes
                        while len(running) >= self._window or bytes_in_flight > _MAX_BYTES_IN_FLIGHT:
                            ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                            bytes_in_flight -= sum(map(running.pop, ended))
                    del chunk, row  # Or a large row would stay in memory while the next is read.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, row: Row) -> None:
        """Run one of the batch's requests and record its result, retrying after transient errors.

        Retries are unlimited, except for a remote model's failures.
        """
        failures = 0
        while True:
            call = BackgroundCall(self._backend, self._service, self._key, open_file=self._files.open)
            outcome = await answer(row, call)
            failures += isinstance(outcome, UpstreamFailed)  # Capped, since each try may be charged.
            if not self._is_transient(outcome) or failures == _MAX_UPSTREAM_FAILURES:
                return self._journal.add(finish(row, outcome, openai_record))
            await asyncio.sleep(random.uniform(1, 3) * 2 ** max(failures - 1, 0))

    def _is_transient(self, outcome: Outcome) -> bool:
        """Return whether a request's result is a temporary error, such as overload, and so is retried."""
        if isinstance(outcome, ModelNotFound):  # A batch waits for its own model, and for no other.
            return self._batch.shown["model"] not in {*self._backend.models(), *list_aliases(self._backend)}
        return isinstance(outcome, BudgetHeld | Overloaded | Unavailable)

    def _save(self) -> None:
        """Save the finished rows, and the batch's record with its counts and usage.

        Raise _LeaseLost, saving nothing, if this router no longer holds the lease.
        """
        journal, shown = self._journal, self._batch.shown
        self._check_lease()
        journal.save()
        usage = journal.usage
        shown["request_counts"] |= {
            "completed": journal.rows - journal.failed_rows,
            "failed": journal.failed_rows,
        }
        shown["usage"] = {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
        self._batches.save(self._batch)

    def _settle_rows(self) -> str:
        """Decide a stopped batch's final status, and return it: "cancelled", "completed" or "expired".

        A completed batch is set to `finalizing`. An expired one's unfinished requests each get an error
        result.
        """
        if self._batch.shown["status"] == "cancelling":
            return "cancelled"
        if not self._has_unfinished_rows:
            self._batch.enter("finalizing")
            return "completed"
        for row in self._unfinished_rows():
            error = row.error or Expired("The batch's completion_window ended before this request ran.")
            self._journal.add(finish(row._replace(url=""), error, openai_record))
            if self._journal.is_due:
                self._journal.save()
        return "expired"

    def _finalize(self, end: str) -> None:
        """Write the output and error files, and then save the batch with the final status `end`."""
        batch = self._batch
        batch.result_ids = batch.result_ids or [self._files.records.new_id() for _ in _KINDS]
        self._save()
        written = [
            self._write_results(kind, name) for kind, name in zip(_KINDS, batch.result_ids, strict=True)
        ]
        batch.shown |= {f"{kind}_file_id": name for kind, name in zip(_KINDS, written, strict=True)}
        batch.enter(end)
        self._save()

    def _write_results(self, kind: str, name: str) -> str | None:
        """Store the "output" or "error" records as the file `name`. Return its id, or None if empty."""
        with tempfile.TemporaryFile() as file:
            file.writelines(
                f"{record}\n".encode() for record in self._journal.records(failed=kind == "error")
            )
            if not file.tell():
                return None
            self._files.add(
                self._batch.owner,
                name,
                file,
                filename=f"{self._batch.id}_{kind}.jsonl",
                purpose="batch_output",
                lifetime_s=self._batch.output_lifetime_s,
            )
        return name


def _read_chunk(rows: Iterator[Row]) -> list[Row]:
    """Take the next few rows, up to a limit on their count and bytes. Return [] at the end."""
    chunk, size = [], 0
    for row in islice(rows, _ROWS_READ_AT_ONCE):
        chunk.append(row)
        if (size := size + row.parsed_bytes) >= _BYTES_READ_AT_ONCE:
            break
    return chunk
