"""One batch's run on one router, from wherever its journal had got to."""

import asyncio
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from aviary.api.batches.journal import Journal
from aviary.api.batches.lines import read_lines
from aviary.api.batches.rows import BackgroundCall, Expired, Row, answer, finish, read_entries, read_requests
from aviary.api.batches.state import Lease, State, StoredBatch, new_id
from aviary.api.failures import as_known_error
from aviary.api.names import list_aliases
from aviary.api.wire.encoding import Json
from aviary.config.service import ApiKey, ServiceConfig
from aviary.errors import AviaryError, ModelNotFound, Overloaded, Unavailable
from aviary.service.backend import Backend
from aviary.storage.store import StorageError

LEASE_S = 15
TICK_S = 1

_SETTLE_S = 0.2  # For a rival's lease, written at the same moment, to land.
_ROWS_READ_AT_ONCE = 16
_ROWS_IN_A_PART = 10_000
_KINDS = ("output", "error")


class _LeaseLost(Exception):
    pass


class Execution:
    _journal: Journal

    def __init__(
        self,
        batch: StoredBatch,
        holder: str,
        state: State,
        backend: Backend,
        service: ServiceConfig,
        key: ApiKey | None,
    ) -> None:
        self._batch, self._holder, self._state = batch, holder, state
        self._backend, self._service = backend, service
        # Rate limits are for live requests, which a batch would otherwise lock out.
        self._key = key and key.model_copy(update={"requests_per_minute": None, "tokens_per_minute": None})
        self._window = 1

    async def run(self) -> None:
        with suppress(_LeaseLost):
            await asyncio.to_thread(self._renew, may_take=True)
            await asyncio.sleep(_SETTLE_S)
            await asyncio.to_thread(self._renew)
            self._batch = await asyncio.to_thread(self._state.batch, self._batch.owner, self._batch.id)
            if not self._batch.is_over:
                await self._work_under_lease()
            await asyncio.to_thread(self._state.retire, self._batch)

    async def _work_under_lease(self) -> None:
        work = asyncio.create_task(self._work())
        try:
            while not (await asyncio.wait([work], timeout=LEASE_S / 5))[0]:
                with suppress(StorageError):
                    await asyncio.to_thread(self._renew)
            work.result()
        except asyncio.CancelledError:  # The router is stopping, and another may go on at once.
            work.cancel()
            await asyncio.wait([work])
            await asyncio.to_thread(self._renew, lasting_s=0)
            raise
        finally:
            work.cancel()

    def _check_lease(self, *, may_take: bool = False) -> None:
        lease = self._state.lease(self._batch.owner, self._batch.id)
        if not lease or not (lease.holder == self._holder or (may_take and lease.until <= time.time())):
            raise _LeaseLost

    def _renew(self, *, may_take: bool = False, lasting_s: float | None = None) -> None:
        self._check_lease(may_take=may_take)
        until = time.time() + (LEASE_S if lasting_s is None else lasting_s)
        self._state.set_lease(self._batch, Lease(self._holder, until))

    async def _work(self) -> None:
        self._journal = await asyncio.to_thread(Journal, self._state.store, self._batch.work("parts"))
        with closing(self._journal):
            if not self._batch.must_stop and self._batch.shown["status"] != "finalizing":
                self._batch.enter("in_progress")
                await self._answer_all()
            await asyncio.to_thread(self._conclude)

    def _unfinished(self) -> Iterator[Row]:
        if (content := self._state.store.open(self._batch.work("input"))) is None:
            raise StorageError(f"{self._batch.work('input')} is missing.")
        with content:
            entries = read_entries(read_lines(content, self._service.max_body_bytes))
            rows = read_requests(entries, self._batch.shown["endpoint"])
            yield from (row for row in rows if row.position not in self._journal)

    async def _answer_all(self) -> None:
        """Return early if the batch is cancelled or expires."""
        await self._fit_window()
        feeding = asyncio.create_task(self._feed(self._unfinished()))
        try:
            await asyncio.to_thread(self._save)
            while not feeding.done() and not self._batch.must_stop:
                await asyncio.wait([feeding], timeout=TICK_S)
                await asyncio.to_thread(self._state.notice_cancel, self._batch)
                if self._journal.is_due:
                    await asyncio.to_thread(self._save)
                    await self._fit_window()
            if feeding.done():
                feeding.result()
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            await asyncio.to_thread(self._save)

    async def _fit_window(self) -> None:
        """Send enough rows to keep every replica full, and a few to wait behind them."""
        replicas = 1
        model = self._batch.shown["model"]
        if card := self._backend.models().get(min(list_aliases(self._backend).get(model, [model]))):
            settings = card.config.deployment_config
            if settings.autoscaling_config.most_replicas > 1:
                with suppress(Unavailable, KeyError):
                    replicas = len((await self._backend.status())[card.parent or card.id]["replicas"]) or 1
            waiting = min(settings.max_ongoing_requests // 4 + 1, settings.max_queued_requests)
            self._window = replicas * (settings.max_ongoing_requests + waiting)

    async def _feed(self, rows: Iterator[Row]) -> None:
        running: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as group:
            while some := await asyncio.to_thread(list, islice(rows, _ROWS_READ_AT_ONCE)):
                for row in some:
                    while len(running) >= self._window:
                        _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running.add(group.create_task(self._answer(row)))

    async def _answer(self, row: Row) -> None:
        outcome: Json | AviaryError
        while True:
            try:
                outcome = await answer(
                    row,
                    BackgroundCall(self._backend, self._service, self._key, open_file=self._state.content),
                )
            except Exception as error:
                outcome = as_known_error(error)
            is_away = self._batch.shown["model"] not in {
                *self._backend.models(),
                *list_aliases(self._backend),
            }
            passing = (Overloaded, Unavailable, ModelNotFound) if is_away else (Overloaded, Unavailable)
            if not isinstance(outcome, passing):
                return self._journal.add(finish(row, outcome))
            await asyncio.sleep(random.uniform(1, 3))

    def _save(self) -> None:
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
        self._state.save(self._batch)

    def _conclude(self) -> None:
        batch, end = self._batch, "completed"
        if batch.shown["status"] == "cancelling":
            end = "cancelled"
        elif self._journal.rows < batch.shown["request_counts"]["total"]:
            end = "expired"
            for row in self._unfinished():
                error = row.error or Expired("The batch's completion_window ended before this request ran.")
                self._journal.add(finish(row._replace(url=""), error))
                if self._journal.unsaved_rows >= _ROWS_IN_A_PART:
                    self._journal.save()
        else:
            batch.enter("finalizing")
        batch.result_ids = batch.result_ids or [new_id("file-"), new_id("file-")]
        self._save()
        written = [
            self._write_results(kind, name) for kind, name in zip(_KINDS, batch.result_ids, strict=True)
        ]
        batch.shown |= {f"{kind}_file_id": name for kind, name in zip(_KINDS, written, strict=True)}
        batch.enter(end)
        self._save()

    def _write_results(self, kind: str, name: str) -> str | None:
        with tempfile.TemporaryFile() as file:
            file.writelines(
                f"{record}\n".encode() for record in self._journal.records(failed=kind == "error")
            )
            if not file.tell():
                return None
            self._state.add_file(
                self._batch.owner,
                name,
                file,
                filename=f"{self._batch.id}_{kind}.jsonl",
                purpose="batch_output",
                lifetime_s=self._batch.output_lifetime_s,
            )
        return name
