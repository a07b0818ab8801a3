"""Counts this run's usage, and follows what other runs of the same state have counted."""

import asyncio
import secrets
from collections import defaultdict
from contextlib import suppress

from aviary.service.accounts import usage_files
from aviary.service.accounts.usage import Spend, Usage, User, today
from aviary.service.accounts.usage_files import FIRST_FOLDER, FOLDER, Rows, Spent, Totals, UsageFile
from aviary.service.accounts.usage_index import UsageFilter, UsageIndex
from aviary.storage.store import Damaged, StorageError, Store


class _OtherRuns:
    """The usage in other runs' files. Its methods block, and one thread at a time may call them."""

    def __init__(self, store: Store, index: UsageIndex, own_run: str) -> None:
        """Prepare to read into `index` the usage files that other service processes write to `store`.

        Each start of a service has a run id, which is in its files' names. This one's is `own_run`.
        """
        self._store, self._index, self._own_run = store, index, own_run
        self._stamps: dict[UsageFile, str] = {}  # The stamps of the files that have been read.
        self._damaged: dict[UsageFile, str] = {}
        self._month = ""
        # This month's spending, by run and day.
        self._days: defaultdict[str, dict[str, Spent]] = defaultdict(dict)
        self._totals: dict[str, Totals] = {}  # This month's totals, by run.
        self.spent: Spent = {}  # What all other runs have spent this month.
        self.is_spent_known = True
        self.problems: list[str] = []

    def read_month(self, month: str) -> None:
        """Read other service processes' new or changed usage files for `month`, and update `spent`."""
        if month != self._month:
            if self._month:  # Its last seconds may have been written since the last look.
                self.read(usage_files.list_files(self._store, self._month))
            self._month, self._totals = month, {}
            self._days.clear()
        listed = usage_files.list_files(self._store, month)
        for file in [file for file in self._damaged if file.month == month and file not in listed]:
            del self._damaged[file]
            self._stamps.clear()  # Nothing else may have changed, and the sums must be made again.
        if self.read(listed) or not self._stamps:
            self._add_up(listed)

    def read(self, listed: dict[UsageFile, str]) -> bool:
        """Read other service processes' usage files that are new, changed or damaged. Return if any were.

        `listed` maps each file to its change stamp. Damaged and missing files are noted in `problems`, not
        raised.
        """
        changed = {
            file: stamp
            for file, stamp in listed.items()
            if file.run != self._own_run and (self._stamps.get(file) != stamp or file in self._damaged)
        }
        for file, stamp in changed.items():
            try:
                self._read_file(file)
                self._damaged.pop(file, None)
            except Damaged as error:
                self._damaged[file] = str(error)
            self._stamps[file] = stamp
        self.problems = [*self._damaged.values(), *self._missing_days()]
        return bool(changed)

    def _read_file(self, file: UsageFile) -> None:
        """Read one usage file: index a day's rows, or record this month's totals."""
        if not file.has_totals:
            self._index.replace(file, rows := usage_files.read_rows(self._store, file))
            if file.month == self._month:
                self._days[file.run][file.period] = usage_files.add_spent({}, rows)
        elif file.month == self._month:
            self._totals[file.run] = usage_files.read_totals(self._store, file)

    def _missing_days(self) -> list[str]:
        """Return a message for each daily usage file that a monthly totals file lists but is missing."""
        seen = {(file.run, file.period) for file in self._stamps if file.month == self._month}
        return [
            f"{day}.{run}.json is missing from the usage in the state. Restore it from a backup."
            for run, totals in self._totals.items()
            for day in totals.days
            if (run, day) not in seen
        ]

    def _add_up(self, listed: dict[UsageFile, str]) -> None:
        """Sum this month's spending by other service processes, and note if damaged files make it unknown.

        It also writes the monthly totals file that usage stored in format 1 lacks.
        """
        unknown = {file.run for file in self._damaged if file.month == self._month and not file.has_totals}
        unknown |= {file.run for file in self._damaged if file.month == self._month} - self._days.keys()
        unknown -= self._totals.keys()
        by_run = {run: usage_files.sum_spent(days.values()) for run, days in self._days.items()}
        # The first version wrote no totals, so its runs get them here.
        for run in {file.run for file in listed if file.folder == FIRST_FOLDER} - unknown:
            if not any(file.run == run and file.has_totals for file in listed):
                with suppress(StorageError):
                    totals = Totals(sorted(self._days[run]), by_run[run])
                    usage_files.write_totals(self._store, UsageFile(FOLDER, self._month, run), totals)
        for run, totals in self._totals.items():
            spent = by_run.setdefault(run, {})
            for account, spend in totals.spent.items():
                spent[account] = max(spend, spent.get(account, Spend()))
        self.spent, self.is_spent_known = usage_files.sum_spent(by_run.values()), not unknown


class Ledger:
    """A service's usage and spending. Use it from one event loop; it reads and writes on threads."""

    def __init__(self, store: Store) -> None:
        self._store, self._run, self._index = store, secrets.token_hex(8), UsageIndex()
        self._others = _OtherRuns(store, self._index, self._run)
        self._rows: dict[str, Rows] = {}  # By day: today's, and any that are not saved.
        self._totals: dict[str, Totals] = {}  # By month.
        self._unsaved: set[str] = set()
        self._saving, self._reading = asyncio.Lock(), asyncio.Lock()
        self._history: asyncio.Task[None] | None = None
        self._errors: dict[str, str] = {}
        self._read_month = ""

    @property
    def problems(self) -> list[str]:
        """Messages about usage that cannot be saved or read, for the status."""
        return [*self._errors.values(), *self._others.problems]

    @property
    def is_spent_known(self) -> bool:
        """Whether `spent` can be trusted. It cannot if all records of some use this month are damaged."""
        return bool(self._read_month) and self._others.is_spent_known

    def spent(self, account: str) -> Spend:
        """Return a key's or a team's tokens and cost this month, over all services that share the storage."""
        month = today()[:7]
        own = self._totals[month].spent if month in self._totals else {}
        others = self._others.spent if month == self._read_month else {}
        return own.get(account, Spend()).plus(others.get(account, Spend()))

    def add(self, user: User, usage: Usage) -> None:
        """Add usage to today's row for a key and model, and to this month's totals."""
        day = today()
        rows = self._rows.setdefault(day, {})
        totals = self._totals.setdefault(day[:7], Totals([], {}))
        if not rows:
            totals.days.append(day)
        rows[user] = rows.get(user, Usage()).plus(usage)
        usage_files.add_spent(totals.spent, {user: usage})
        self._unsaved.add(day)

    async def save(self) -> None:
        """Write the unsaved usage to the state. A failure shows in `problems`, and is retried later."""
        async with self._saving:
            for day in sorted(self._unsaved):
                self._unsaved.remove(day)
                days, spent = self._totals[day[:7]]
                try:
                    await asyncio.to_thread(
                        self._write, day, dict(self._rows[day]), Totals([*days], {**spent})
                    )
                    self._errors.pop("save", None)
                except StorageError as error:
                    self._unsaved.add(day)
                    self._errors["save"] = f"The latest usage is not saved yet: {error}"
            self._rows = {day: rows for day, rows in self._rows.items() if day in {today(), *self._unsaved}}

    async def refresh(self) -> None:
        """Reload what other services have spent this month. A failure shows in `problems`.

        The first call also starts to index earlier months, in the background.
        """
        async with self._reading:
            try:
                await asyncio.to_thread(self._others.read_month, month := today()[:7])
                self._read_month = month
                self._errors.pop("read", None)
            except StorageError as error:
                self._errors["read"] = f"The usage cannot be read: {error}"
        if not self._history or (self._history.done() and self._history.exception()):
            self._history = asyncio.create_task(self._read_history())

    async def query(self, wanted: UsageFilter) -> str:
        """Save pending usage, and return the rows that match `wanted` as the text of a JSON array."""
        await self.save()
        if self._history and wanted.since[:7] != self._read_month:
            await asyncio.shield(self._history)
        return await asyncio.to_thread(self._index.query, wanted)

    def close(self) -> None:
        """Cancel the indexing of earlier months."""
        if self._history:
            self._history.cancel()

    def _write(self, day: str, rows: Rows, totals: Totals) -> None:
        """Index one day's rows, and write them and the month's totals to the state. This blocks."""
        self._index.replace(file := UsageFile(FOLDER, day, self._run), rows)
        usage_files.write_rows(self._store, file, rows)
        usage_files.write_totals(self._store, file._replace(period=file.month), totals)

    async def _read_history(self) -> None:
        """Index the earlier months a file at a time, so that `refresh` is never held up for long."""
        for file, stamp in (await asyncio.to_thread(usage_files.list_files, self._store)).items():
            if file.month < today()[:7]:
                async with self._reading:
                    await asyncio.to_thread(self._others.read, {file: stamp})
