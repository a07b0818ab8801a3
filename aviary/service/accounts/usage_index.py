"""All rows of usage in a temporary database, so that a query costs what its own rows cost."""

import sqlite3
import threading
from typing import Any, NamedTuple

from aviary.service.accounts.usage import COST_UNITS, Usage
from aviary.service.accounts.usage_files import Rows, UsageFile

_COLUMNS = ("day", "key", "key_id", "team", "model", *Usage._fields)
# A cost is text, since it may pass 64 bits.
_SCHEMA = f"""
CREATE TABLE usage (file, {", ".join(_COLUMNS)});
CREATE INDEX by_day ON usage (day, file);
CREATE INDEX by_key_id ON usage (key_id, day);
CREATE INDEX by_key ON usage (key, day);
"""


class UsageFilter(NamedTuple):
    """Which rows to return. Both days are included, and None matches anything."""

    since: str = "0001-01-01"
    until: str = "9999-12-31"
    key: str | None = None
    key_id: str | None = None
    team: str | None = None
    model: str | None = None


class UsageIndex:
    """Its methods block, and any thread may call them."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # It spills to a file with no name.
        self._database.executescript(_SCHEMA)
        self._lock = threading.Lock()

    def replace(self, file: UsageFile, rows: Rows) -> None:
        """Make these the rows of one day's file."""
        values = [
            (
                file.path,
                file.period,
                user.key,
                user.tenant,
                user.team,
                user.model,
                *usage[:-1],
                str(usage.cost),
            )
            for user, usage in rows.items()
        ]
        with self._lock, self._database as database:
            database.execute("DELETE FROM usage WHERE day = ? AND file = ?", (file.period, file.path))
            database.executemany(f"INSERT INTO usage VALUES (?{', ?' * len(_COLUMNS)})", values)

    def query(self, wanted: UsageFilter) -> list[dict[str, Any]]:
        """Return one row for each day, key and model."""
        given = {name: value for name, value in wanted._asdict().items() if value is not None}
        matches = "".join(f" AND {name} = :{name}" for name in given if name in _COLUMNS)
        sums = ", ".join(f"SUM({name})" for name in Usage._fields[:-1])
        groups = "day, key, key_id, team, model"
        query = (
            f"SELECT {groups}, {sums}, GROUP_CONCAT(cost) FROM usage "
            f"WHERE day BETWEEN :since AND :until{matches} GROUP BY {groups} ORDER BY {groups}"
        )
        with self._lock:
            found = self._database.execute(query, given).fetchall()
        return [
            dict(zip(_COLUMNS, (*row, sum(map(int, costs.split(","))) / COST_UNITS), strict=True))
            for *row, costs in found
        ]
