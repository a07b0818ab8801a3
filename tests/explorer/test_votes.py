import math
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

from aviary.api.explorer import votes
from aviary.api.explorer.ratings import rate
from aviary.config.service import ApiKey, ServiceConfig, digest_key
from tests.support.local import serving
from tests.support.paths import ROOT
from tests.support.s3 import needs_s3

WREN, LARK, DODO = "birds/wren", "birds/lark", "dodo"
OLD_VOTES = ROOT / "tests/compatibility/26fe185/state/votes.sqlite3"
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
        assert not list(tmp_path.glob("state/votes*"))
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
        (vote(http, "a", WREN, headers={"origin": "http://a.test"}), 403, "--cors-origin"),
    ]
    for response, status, words in refusals:
        assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), words
    assert board(http) == {}


@pytest.fixture(params=["folder", pytest.param("bucket", marks=needs_s3)])
def state(request, tmp_path):
    return request.getfixturevalue("bucket_state") if request.param == "bucket" else tmp_path / "state"


def test_services_that_share_a_state_lose_no_vote_and_share_a_keys_limit(flock, state, monkeypatch):
    monkeypatch.setattr(votes, "_SHARDS", 2)  # So that they write the same files.
    monkeypatch.setattr(votes, "MAX_VOTES_PER_MINUTE", 40)
    with client(flock, state, keys=KEYS) as one, client(flock, state, keys=KEYS) as other:
        one.headers["x-api-key"] = other.headers["x-api-key"] = "all"
        with ThreadPoolExecutor(4) as threads:
            cast = list(threads.map(lambda n: vote((one, other)[n % 2], str(n), WREN), range(40)))
        assert {response.status_code for response in cast} == {204}
        assert [vote(http, "more", WREN).status_code for http in (one, other)] == [429, 429]
        assert vote(one, "0", DODO, (WREN, DODO), headers={"x-api-key": "narrow"}).status_code == 204
        other.delete("/explorer/api/votes/0")
        for http in (one, other):
            assert {name: row["wins"] for name, row in board(http).items()} == {WREN: 39, DODO: 1, LARK: 0}


def test_an_earlier_releases_votes_are_copied_in_once(flock, state, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (folder := ServiceConfig(state=str(state)).state_folder).mkdir()
    path = Path(shutil.copy(OLD_VOTES, folder))
    with closing(sqlite3.connect(path)) as database:
        [(tied,)] = database.execute("SELECT ballot FROM votes WHERE winner IS NULL")
        query = "SELECT avg(first_token_s), avg(tokens_per_s) FROM entries WHERE model = 'wren'"
        speeds = database.execute(query).fetchone()
    with client(flock, state) as one, client(flock, state) as other:
        wren = board(one)["wren"]
        assert (wren["contests"], wren["wins"], wren["ties"]) == (3, 2, 1)
        assert (wren["first_token_s"], wren["tokens_per_s"]) == pytest.approx(speeds)
        one.delete(f"/explorer/api/votes/{tied}")
        assert board(other)["wren"]["contests"] == 2
    assert path.read_bytes() == OLD_VOTES.read_bytes()
    path.unlink()
    with client(flock, state) as http:
        assert board(http)["wren"]["contests"] == 2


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
