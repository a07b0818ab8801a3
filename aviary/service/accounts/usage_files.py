"""Usage as it lies in the state. Each run of a service writes files of its own, so no update is lost.

usage-v2/DAY.RUN.json    that run's rows for one day in UTC
usage-v2/MONTH.RUN.json  its days, and what each account spent in them
usage-v1/DAY.RUN.json    the rows of release 26fe185, with no team, sound, cost or checksum

What was spent stands in both kinds, so that the loss of either file refills no budget.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from aviary.service.accounts.usage import Spend, Usage, User
from aviary.storage.checksums import add_checksum, verify_checksum
from aviary.storage.store import Damaged, Store

FOLDER, FIRST_FOLDER = "usage-v2", "usage-v1"
_NAME = re.compile(r"(?P<period>\d{4}-\d\d(-\d\d)?)\.(?P<run>[^.]+)\.json")

Rows = dict[User, Usage]
Spent = dict[str, Spend]  # By account.


class UsageFile(NamedTuple):
    folder: str
    period: str  # A day, or for totals a month.
    run: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.period}.{self.run}.json"

    @property
    def month(self) -> str:
        return self.period[:7]

    @property
    def has_totals(self) -> bool:
        """Whether this file holds a month's totals, rather than a day's rows."""
        return self.period == self.month


class Totals(NamedTuple):
    days: list[str]
    spent: Spent


def list_files(store: Store, month: str = "") -> dict[UsageFile, str]:
    """Map the usage files of one month, or of all, to stamps that change when they are written."""
    return {
        UsageFile(folder, found["period"], found["run"]): stamp
        for folder in (FOLDER, FIRST_FOLDER)
        for name, stamp in store.stamps(folder, month).items()
        if (found := _NAME.fullmatch(name))
    }


def read_rows(store: Store, file: UsageFile) -> Rows:
    """Read a day's usage file of either format, as usage by user. Raise Damaged if corrupt or missing."""
    stored = store.read(file.path) or b""
    try:
        if file.folder == FIRST_FOLDER:
            return {
                User(tenant, key, "", model): Usage(*map(int, counts))
                for tenant, key, model, *counts in json.loads(stored)
            }
        return {User(*row[:4]): Usage(*row[4:]) for row in json.loads(verify_checksum(file.path, stored))}
    except (ValueError, TypeError):
        raise Damaged(file.path) from None


def write_rows(store: Store, file: UsageFile, rows: Rows) -> None:
    _write(store, file, [[*user, *usage] for user, usage in rows.items()])


def read_totals(store: Store, file: UsageFile) -> Totals:
    """Read one service process's monthly totals: its days of use, and each account's spending.

    Raise Damaged if the file is missing or its checksum is wrong.
    """
    content = json.loads(verify_checksum(file.path, store.read(file.path) or b""))
    return Totals(content["days"], {account: Spend(*spend) for account, spend in content["spent"].items()})


def write_totals(store: Store, file: UsageFile, totals: Totals) -> None:
    _write(store, file, totals._asdict())


def add_spent(spent: Spent, rows: Mapping[User, Usage]) -> Spent:
    """Add the rows' tokens and cost to their key's and team's accounts in `spent`, and return it."""
    for user, usage in rows.items():
        for account in user.accounts:
            spent[account] = spent.get(account, Spend()).plus(usage.spend)
    return spent


def sum_spent(parts: Iterable[Spent]) -> Spent:
    """Add up several tallies of spending, by account."""
    total: Spent = {}
    for part in parts:
        for account, spend in part.items():
            total[account] = total.get(account, Spend()).plus(spend)
    return total


def _write(store: Store, file: UsageFile, content: object) -> None:
    """Write a usage file as JSON with a checksum."""
    store.write(file.path, add_checksum(json.dumps(content).encode()))
