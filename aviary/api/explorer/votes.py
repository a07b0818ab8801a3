"""Votes, in a SQLite file that several routers may share. It holds no prompt and no answer."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from aviary.errors import RateLimited, Unavailable

logger = logging.getLogger(__name__)

VERSION = 1  # Kept as the file's user_version.
MAX_VOTES_PER_MINUTE = 120  # For each key.

_SCHEMA = (
    """CREATE TABLE votes (
        id INTEGER PRIMARY KEY,
        voter TEXT NOT NULL,
        ballot TEXT NOT NULL,
        time REAL NOT NULL,
        winner TEXT,
        UNIQUE (voter, ballot)
    )""",
    "CREATE INDEX recent_votes ON votes (voter, time)",
    """CREATE TABLE entries (
        vote INTEGER NOT NULL REFERENCES votes,
        model TEXT NOT NULL,
        first_token_s REAL,
        tokens_per_s REAL,
        PRIMARY KEY (vote, model)
    ) WITHOUT ROWID""",
    f"PRAGMA user_version = {VERSION}",
)

_RECORDS = """
    SELECT model, count(*), sum(winner IS model), sum(winner IS NULL), avg(first_token_s), avg(tokens_per_s)
    FROM entries JOIN votes ON votes.id = vote GROUP BY model
"""
# A vote says nothing about how its two losers compare.
_POINTS = """
    SELECT one.model, other.model, sum(iif(winner IS NULL, 0.5, winner = one.model))
    FROM entries one JOIN entries other USING (vote) JOIN votes ON votes.id = one.vote
    WHERE one.model != other.model AND (winner IS NULL OR winner IN (one.model, other.model))
    GROUP BY 1, 2
"""


class BallotEntry(NamedTuple):
    model: str
    first_token_s: float | None
    tokens_per_s: float | None


class VoteRecord(NamedTuple):
    model: str
    contests: int
    wins: int
    ties: int
    first_token_s: float | None
    tokens_per_s: float | None


Points = dict[tuple[str, str], float]  # What one model has scored against another.


class Votes:
    """Its calls block."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def cast(self, voter: str, ballot: str, entries: Sequence[BallotEntry], winner: str | None) -> None:
        """A ballot that is sent again replaces its vote. No winner is a tie."""
        with self._transaction(writes=True) as database:
            now = time.time()
            recent = "SELECT count(*) FROM votes WHERE voter = ? AND time BETWEEN ? AND ?"
            if database.execute(recent, (voter, now - 60, now)).fetchone()[0] >= MAX_VOTES_PER_MINUTE:
                raise RateLimited(
                    f"At most {MAX_VOTES_PER_MINUTE} votes a minute are counted. Try again shortly.",
                    headers={"retry-after": "60"},
                )
            key = (voter, ballot)
            database.execute(
                "INSERT INTO votes (voter, ballot, time, winner) VALUES (?, ?, ?, ?) "
                "ON CONFLICT (voter, ballot) DO UPDATE SET winner = excluded.winner",
                (*key, now, winner),
            )
            (vote,) = database.execute("SELECT id FROM votes WHERE voter = ? AND ballot = ?", key).fetchone()
            database.execute("DELETE FROM entries WHERE vote = ?", (vote,))
            database.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?)", [(vote, *each) for each in entries]
            )

    def withdraw(self, voter: str, ballot: str) -> None:
        with self._transaction(writes=True) as database:
            own = "FROM votes WHERE voter = ? AND ballot = ?"
            database.execute(f"DELETE FROM entries WHERE vote IN (SELECT id {own})", (voter, ballot))
            database.execute(f"DELETE {own}", (voter, ballot))

    def tally(self) -> tuple[list[VoteRecord], Points]:
        with self._transaction(writes=False) as database:
            records = [VoteRecord(*row) for row in database.execute(_RECORDS)]
            return records, {(one, other): points for one, other, points in database.execute(_POINTS)}

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[sqlite3.Connection]:
        # The journal stays SQLite's default: WAL needs shared memory, which a network volume lacks.
        try:
            if writes:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            source = self._path if writes or self._path.exists() else ":memory:"  # Looking leaves no file.
            with closing(sqlite3.connect(source, timeout=10, isolation_level=None)) as database:
                is_new = _version(database) == 0
                database.execute("BEGIN IMMEDIATE" if writes or is_new else "BEGIN")
                _prepare(database)
                yield database
                database.execute("COMMIT")
        except (OSError, sqlite3.Error) as error:
            logger.error("The votes in %s cannot be used: %s", self._path, error)
            reason = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(
                f"The file of votes cannot be used: {reason}. Check {self._path.name} in the --state folder."
            ) from None


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _prepare(database: sqlite3.Connection) -> None:
    if (version := _version(database)) > VERSION:
        raise Unavailable(
            f"The votes are in format {version}, and this Aviary knows only {VERSION}. "
            "Upgrade it, or give it another --state folder."
        )
    for statement in _SCHEMA if version == 0 else ():
        database.execute(statement)
