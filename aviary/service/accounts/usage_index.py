"""All rows of usage in a temporary database, so that a query costs what its own rows cost."""

import json
import sqlite3
import threading
from typing import NamedTuple

from aviary.service.accounts.usage import COST_UNITS, Usage
from aviary.service.accounts.usage_files import Rows, UsageFile

_GROUPS = "day, key, key_id, team, model"
_COUNTS = Usage._fields[:-1]
# A cost may pass 64 bits, so it is kept in two parts. Rows lie in the order of their primary key, so a day's
# file is appended, and one key's rows are found by a seek in each day.
_SCHEMA = f"""
PRAGMA journal_mode = OFF;
CREATE TABLE days (day PRIMARY KEY);
CREATE TABLE usage (
    day, key_id, key, team, model, run, {", ".join(_COUNTS)}, whole_cost, fraction_cost,
    PRIMARY KEY (day, key_id, key, team, model, run)
) WITHOUT ROWID;
"""
_EXACT_COST = f"""json(printf(
    '%d.%012d', SUM(whole_cost) + SUM(fraction_cost) / {COST_UNITS}, SUM(fraction_cost) % {COST_UNITS}
))"""
_ROW = "json_object({}, {}, 'cost', {})".format(
    ", ".join(f"'{name}', {name}" for name in _GROUPS.split(", ")),
    ", ".join(f"'{name}', SUM({name})" for name in _COUNTS),
    _EXACT_COST,
)


class UsageFilter(NamedTuple):
    """Which rows to return. Both days are included, and None matches anything."""

    since: str = "0001-01-01"
    until: str = "9999-12-31"
    key: str | None = None
    key_id: str | None = None
    team: str | None = None
    model: str | None = None


class UsageIndex:
    """A temporary SQLite table of usage rows. Its methods block, and any thread may call them."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # It spills to a file with no name.
        self._database.executescript(_SCHEMA)
        self._lock = threading.Lock()

    def replace(self, file: UsageFile, rows: Rows) -> None:
        """Replace the indexed rows of one day's file."""
        _, day, run = file
        values = [
            (day, *user, run, *usage[:-1], *divmod(usage.cost, COST_UNITS)) for user, usage in rows.items()
        ]
        with self._lock, self._database as database:
            database.execute("INSERT OR IGNORE INTO days VALUES (?)", [day])
            database.execute("DELETE FROM usage WHERE day = ? AND run = ?", (day, run))
            # One statement, since each would otherwise take the interpreter's lock from the event loop.
            columns = ", ".join(f"json_extract(value, '$[{at}]')" for at in range(len(_COUNTS) + 8))
            database.execute(f"INSERT INTO usage SELECT {columns} FROM json_each(?)", [json.dumps(values)])

    def query(self, wanted: UsageFilter) -> str:
        """Return the usage that matches `wanted` as JSON text, with a row for each day, key and model."""
        given = {name: value for name, value in wanted._asdict().items() if value is not None}
        matches = "".join(f" AND {name} = :{name}" for name in given.keys() - {"since", "until"})
        query = f"""
            SELECT GROUP_CONCAT(line) FROM (
                SELECT {_ROW} AS line FROM usage
                WHERE day IN (SELECT day FROM days WHERE day BETWEEN :since AND :until){matches}
                GROUP BY {_GROUPS} ORDER BY {_GROUPS}
            )
        """
        with self._lock:
            return f"[{self._database.execute(query, given).fetchone()[0] or ''}]"
