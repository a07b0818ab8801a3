import math
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from aviary.api.explorer.ratings import rate
from aviary.api.explorer.votes import MAX_VOTES_PER_MINUTE, BallotEntry, Votes
from aviary.config.service import ApiKey, digest_key
from aviary.errors import RateLimited
from tests.support.local import serving

WREN, LARK, DODO = "birds/wren", "birds/lark", "dodo"
KEYS = (ApiKey(digest=digest_key(b"all")), ApiKey(digest=digest_key(b"narrow"), models=(WREN, DODO)))


@contextmanager
def client(flock, state, **settings):
    with serving(flock, state=str(state), **settings) as url, httpx.Client(base_url=url, timeout=60) as http:
        yield http


@pytest.fixture
def http(flock, tmp_path):
    with client(flock, tmp_path / "state") as http:
        yield http


def vote(http, ballot, winner, models=(WREN, LARK), headers=None, **measures):
    body = {"id": ballot, "winner": winner, "answers": [{"model": model} | measures for model in models]}
    return http.post("/explorer/api/votes", json=body, headers=headers)


def board(http, **options):
    return {row["model"]: row for row in http.get("/explorer/api/leaderboard", **options).json()["models"]}


def test_votes_add_up_and_outlive_the_service(flock, tmp_path):
    with client(flock, tmp_path / "state") as http:
        assert board(http) == {}
        assert not (tmp_path / "state").exists()
        assert vote(http, "a", WREN, tokens_per_s=10).status_code == 204
        vote(http, "b", LARK, (WREN, LARK, DODO), tokens_per_s=30)
        vote(http, "c", None)
        vote(http, "a", LARK, tokens_per_s=10)  # A change of mind.
    with client(flock, tmp_path / "state") as http:
        rows = board(http)
    counts = {model: (row["contests"], row["wins"], row["ties"]) for model, row in rows.items()}
    assert counts == {LARK: (3, 2, 1), WREN: (3, 0, 1), DODO: (1, 0, 0)}
    assert next(iter(rows)) == LARK
    assert rows[LARK]["rating"] > 1000 > rows[WREN]["rating"]
    assert (rows[LARK]["tokens_per_s"], rows[LARK]["first_token_s"]) == (20, None)


def test_ratings_give_the_odds_and_count_the_opponent():
    ratings = rate(["a", "b"], {("a", "b"): 100_000, ("b", "a"): 10_000})
    assert ratings == {"a": 1200, "b": 800}
    ratings = rate(list("swxy"), {("s", "w"): 50, ("x", "s"): 3, ("y", "w"): 3})
    assert ratings["x"] > ratings["y"]  # The same wins, against a stronger model.
    assert all(map(math.isfinite, rate(list("abc"), {("a", "b"): 1e7, ("b", "c"): 1e7}).values()))


def test_a_bad_vote_is_refused_and_not_counted(http):
    refusals = [
        (vote(http, "a", DODO), 400, "winner must be"),
        (vote(http, "a", WREN, (WREN, WREN)), 400, "another model"),
        (vote(http, "a", WREN, (WREN,)), 400, "at least 2"),
        (vote(http, "a", WREN, (WREN, "roc")), 404, "does not exist"),
        (vote(http, "a" * 65, WREN), 400, "id"),
        (vote(http, "a", WREN, tokens_per_s=-1), 400, "tokens_per_s"),
        (vote(http, "a", WREN, headers={"origin": "http://a.test"}), 400, "Another site"),
    ]
    for response, status, words in refusals:
        assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), words
    assert board(http) == {}


def test_a_key_has_a_limit_of_votes(tmp_path):
    votes, entries = Votes(tmp_path / "votes"), [BallotEntry("a", None, None), BallotEntry("b", None, None)]
    votes.cast("eager", "first", entries, "a")
    with closing(sqlite3.connect(tmp_path / "votes")) as database, database:
        copies = [(str(number),) for number in range(MAX_VOTES_PER_MINUTE - 1)]
        database.executemany("INSERT INTO votes SELECT NULL, voter, ?, time, 'a' FROM votes LIMIT 1", copies)
    with pytest.raises(RateLimited):
        votes.cast("eager", "last", entries, "a")
    votes.cast("other", "first", entries, "b")
    assert [record.wins for record in votes.tally()[0]] == [1, 1]


def test_processes_share_a_new_file(tmp_path):
    program = (
        "import sys, pathlib; from aviary.api.explorer.votes import BallotEntry as Entry, Votes\n"
        "votes, entries = Votes(pathlib.Path(sys.argv[1])), [Entry('a', 1, 1), Entry('b', 1, 1)]\n"
        "print(flush=True); input()\n"
        "for ballot in range(15): votes.tally(); votes.cast(sys.argv[2], str(ballot), entries, 'a')"
    )
    path, pipes = tmp_path / "new/votes", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    voters = [subprocess.Popen([sys.executable, "-c", program, path, name], **pipes) for name in "wxyz"]
    for voter in voters:
        voter.stdout.readline()
    for voter in voters:
        voter.stdin.write(b"\n")
    assert [voter.wait(120) for voter in voters] == [0] * 4
    assert Votes(path).tally()[1] == {("a", "b"): 60, ("b", "a"): 0}


def test_a_newer_or_damaged_file_is_named_and_left_alone(http, tmp_path):
    vote(http, "a", WREN)
    path = tmp_path / "state/votes.sqlite3"
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        database.execute("PRAGMA user_version = 2")
    for content, words in ((path.read_bytes(), "format 2"), (b"not a database" * 20, "votes.sqlite3")):
        path.write_bytes(content)
        for response in (vote(http, "b", WREN), http.get("/explorer/api/leaderboard")):
            assert response.status_code == 503
            assert words in response.json()["error"]["message"]
        assert path.read_bytes() == content


def test_the_page_is_open_and_its_data_is_not(flock, tmp_path):
    everything, narrow = ({"authorization": f"Bearer {key}"} for key in ("all", "narrow"))
    with client(flock, tmp_path, keys=KEYS) as http:
        for path in ("/explorer", "/explorer/", "/explorer/static/app.js"):
            page = http.get(path, follow_redirects=True)
            assert page.status_code == 200
            assert "default-src 'none'" in page.headers["content-security-policy"]
            assert "unsafe" not in page.headers["content-security-policy"]
        assert http.get(path, headers={"if-none-match": page.headers["etag"]}).status_code == 304
        for name in ("..%2Froutes.py", "..%2Fapi%2Fmodels", "missing.js"):
            assert http.get(f"/explorer/static/{name}").status_code == 404
        assert http.get("/v1/health_check").json() is True
        closed = [http.get(f"/explorer/api/{name}") for name in ("models", "leaderboard")]
        assert [response.status_code for response in (*closed, vote(http, "a", WREN))] == [401] * 3

        assert vote(http, "a", LARK, headers=everything).status_code == 204
        assert vote(http, "a", WREN, headers=narrow).status_code == 404
        assert list(board(http, headers=narrow)) == [WREN]
        listed = http.get("/explorer/api/models", headers=narrow).json()["models"]
        assert [model["id"] for model in listed] == [WREN, DODO]
