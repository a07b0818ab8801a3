"""Votes, in the state folder or bucket, which routers and services may share. They hold no prompt or answer.

votes-v2/NN.json is one of 64 shards, and a vote's voter and id choose its shard. So a vote rewrites a small
file, and a tally reads only the shards that have changed since the last.
"""

import logging
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from aviary.api.explorer.tally import BallotEntry, Tally, Vote
from aviary.api.explorer.votes_sqlite import read_sqlite_votes
from aviary.errors import RateLimited
from aviary.storage.checksums import add_checksum, verify_checksum
from aviary.storage.store import Damaged, Store

logger = logging.getLogger(__name__)

MAX_VOTES_PER_MINUTE = 120  # For each key.

_FOLDER = "votes-v2"
_SHARDS = 64


class _Shard(msgspec.Struct):
    votes: dict[str, Vote] = {}  # By voter and id.
    imported: list[str] = []  # The digests of the SQLite files whose votes it has taken.


class _Summary(NamedTuple):
    """A shard's cached tally and its last minute's votes, valid while its stamp is unchanged."""

    stamp: str
    tally: Tally
    recent: list[Vote]
    imported: list[str] | None  # None if the shard is damaged.


def _shard_of(key: str) -> str:
    """Return the name of the shard file that holds the vote with this key, which is `VOTER.BALLOT_ID`."""
    return f"{zlib.crc32(key.encode(errors='replace')) % _SHARDS:02}.json"


def _decode_shard(path: str, stored: bytes | None) -> _Shard:
    """Verify and parse a shard's bytes. A missing file is an empty shard."""
    return _Shard() if stored is None else msgspec.json.decode(verify_checksum(path, stored), type=_Shard)


class Votes:
    """The stored votes. Its methods block, and must be called one at a time."""

    def __init__(self, store: Store, sqlite_path: Path) -> None:
        """Open the votes in `store`. The first use copies in an earlier release's, from `sqlite_path`."""
        self._store = store
        self._sqlite_path: Path | None = sqlite_path
        self._summaries: dict[str, _Summary] = {}

    @property
    def is_whole(self) -> bool:
        """Whether all the votes were counted at the last read, with no damaged file left out."""
        return all(summary.imported is not None for summary in self._summaries.values())

    def cast(self, voter: str, ballot: str, entries: Sequence[BallotEntry], winner: str | None) -> None:
        """Store a vote for `winner` among the compared models `entries`, or for a tie if it is None.

        It replaces the voter's earlier vote with this `ballot` id. Raise RateLimited if the voter has cast
        too many in the last minute.
        """
        self._catch_up()
        now, key = time.time(), f"{voter}.{ballot}"
        recent = (vote for summary in self._summaries.values() for vote in summary.recent)
        if sum(vote.voter == voter and abs(now - vote.time) < 60 for vote in recent) >= MAX_VOTES_PER_MINUTE:
            raise RateLimited(
                f"At most {MAX_VOTES_PER_MINUTE} votes a minute are counted. Try again shortly.",
                headers={"retry-after": "60"},
            )
        vote = Vote(voter, now, winner, list(entries))
        self._update(_shard_of(key), lambda shard: shard.votes.update({key: vote}))

    def withdraw(self, voter: str, ballot: str) -> None:
        """Remove a voter's ballot, if it exists."""
        self._catch_up()
        if (name := _shard_of(key := f"{voter}.{ballot}")) in self._summaries:
            self._update(name, lambda shard: shard.votes.pop(key, None))

    def tally(self) -> Tally:
        """Add up the votes. A damaged shard is logged, and left out."""
        self._catch_up()
        total = Tally()
        for summary in self._summaries.values():
            total.merge(summary.tally)
        return total

    def _catch_up(self) -> None:
        """Reread the shards that have changed, and the first time import any old SQLite votes."""
        self._refresh()
        if self._sqlite_path:
            self._import(self._sqlite_path)
            self._sqlite_path = None
            self._refresh()

    def _refresh(self) -> None:
        """Update the cached tally of each shard file of votes that has changed since it was last read."""
        known = self._summaries
        self._summaries = {
            name: known[name]
            if name in known and known[name].stamp == stamp
            else self._summarize(name, stamp)
            for name, stamp in self._store.stamps(_FOLDER).items()
            if name.endswith(".json")
        }

    def _summarize(self, name: str, stamp: str) -> _Summary:
        """Read a shard file of votes, and return its tally and its last minute's votes, for caching.

        `stamp` is the file's version. A damaged file is logged, and counts as empty.
        """
        path, tally = f"{_FOLDER}/{name}", Tally()
        try:
            shard = _decode_shard(path, self._store.read(path))
        except Damaged as error:
            logger.error("Some votes are not counted. %s", error)
            return _Summary(stamp, tally, [], None)
        for vote in shard.votes.values():
            tally.add(vote)
        since = time.time() - 60
        return _Summary(
            stamp, tally, [vote for vote in shard.votes.values() if vote.time > since], shard.imported
        )

    def _update(self, name: str, change: Callable[[_Shard], object]) -> None:
        """Rewrite the shard file `name` atomically, after `change` has modified its votes in place."""
        path = f"{_FOLDER}/{name}"

        def rewrite(stored: bytes | None) -> bytes:
            """Return the shard's bytes with `change` applied."""
            change(shard := _decode_shard(path, stored))
            return add_checksum(msgspec.json.encode(shard))

        self._store.update(path, rewrite)

    def _import(self, path: Path) -> None:
        """Copy an earlier release's SQLite votes into the store, once only, so withdrawals last."""
        digest, votes = read_sqlite_votes(path)
        by_shard: defaultdict[str, dict[str, Vote]] = defaultdict(dict)
        for ballot, vote in votes:
            key = f"{vote.voter}.{ballot}"
            by_shard[_shard_of(key)][key] = vote

        def merge(old_votes: dict[str, Vote], shard: _Shard) -> None:
            """Add a SQLite file's votes to a shard, unless it already has them. Existing votes are kept."""
            if digest not in shard.imported:
                shard.votes = old_votes | shard.votes
                shard.imported.append(digest)

        for name, old_votes in by_shard.items():
            imported = self._summaries[name].imported if name in self._summaries else []
            if imported is not None and digest not in imported:
                self._update(name, partial(merge, old_votes))
