"""Reads the votes that earlier releases kept in votes.sqlite3. The file is left as it is."""

import hashlib
import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from aviary.api.explorer.tally import BallotEntry, Vote

logger = logging.getLogger(__name__)

_QUERY = """
    SELECT ballot, voter, time, winner, model, first_token_s, tokens_per_s
    FROM votes JOIN entries ON vote = id
"""


def read_sqlite_votes(path: Path) -> tuple[str, list[tuple[str, Vote]]]:
    """Return the file's digest, and its votes with their ballot ids.

    A missing or damaged file gives ("", []), and a damaged one is logged.
    """
    if not os.path.lexists(path):
        return "", []
    votes: dict[tuple[str, str], Vote] = {}
    try:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        with closing(sqlite3.connect(path, timeout=10)) as database:
            if database.execute("PRAGMA integrity_check").fetchone() != ("ok",):
                raise ValueError("it fails SQLite's integrity check")
            for ballot, voter, time, winner, *entry in database.execute(_QUERY):
                votes.setdefault((voter, ballot), Vote(voter, time, winner, [])).entries.append(
                    BallotEntry(*entry)
                )
        found = [(ballot, vote) for (_, ballot), vote in votes.items()]
        return digest, msgspec.convert(msgspec.to_builtins(found), list[tuple[str, Vote]])
    except (OSError, sqlite3.Error, ValueError) as error:
        logger.error("The votes in %s are not counted: %s. Restore the file, or remove it.", path, error)
        return "", []
