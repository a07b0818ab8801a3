"""The Explorer's votes, and the file in which earlier releases kept them."""

import shutil

import pytest

from aviary.api.explorer.tally import BallotEntry
from aviary.api.explorer.votes import Votes
from aviary.storage.store import Damaged, FolderStore
from tests.damage.damages import changed_byte, missing, snapshot
from tests.support.paths import ROOT

ENTRIES = [BallotEntry("heron", 0.25, 100), BallotEntry("owl", 0.5, 50)]


def _open(state):
    return Votes(FolderStore(state), state / "votes.sqlite3")


def _wins(votes):
    return {row["model"]: row["wins"] for row in votes.tally().rows()}


def _shard(damage, request):
    state, log = map(request.getfixturevalue, ("tmp_path", "caplog"))
    (votes := _open(state)).cast("key", "first", ENTRIES, "heron")
    [path] = state.glob("votes-v2/*.json")
    votes.cast("key", "second", ENTRIES, "owl")
    intact = path.read_bytes()
    damage(path)
    before = snapshot(path)
    assert _wins(votes) == {"heron": 0, "owl": 1}
    if damage is not missing:
        assert f"votes-v2/{path.name}" in log.text and not votes.is_whole
        with pytest.raises(Damaged):
            votes.cast("key", "first", ENTRIES, "owl")
    assert snapshot(path) == before
    path.unlink(missing_ok=True)
    path.write_bytes(intact)
    assert _wins(votes) == {"heron": 1, "owl": 1} and votes.is_whole


def _sqlite(damage, request):
    state, log = map(request.getfixturevalue, ("tmp_path", "caplog"))
    shutil.copy(ROOT / "tests/compatibility/26fe185/state/votes.sqlite3", path := state / "votes.sqlite3")
    damage(path)
    before = snapshot(path)
    (votes := _open(state)).cast("key", "first", ENTRIES, "heron")
    wins = _wins(votes)
    assert wins == {"heron": 1, "owl": 0} or (
        damage is changed_byte and wins["wren"] == 2
    )  # In unused space.
    assert damage is missing or "wren" in wins or str(path) in log.text
    assert snapshot(path) == before


CASES = {"votes-v2": _shard, "votes.sqlite3": _sqlite}
