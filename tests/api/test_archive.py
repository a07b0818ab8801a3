"""What stored and held answers cost, and what deleting, expiring and resuming do to them."""

import time
import tracemalloc

import pytest

from aviary.api.answer_files import RETENTION_S, delete_expired
from aviary.service.held_answers import HELD_S, HeldAnswers
from aviary.storage.stores import open_store
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.streams import read_events
from tests.support.wire import Api, user


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=16384, num_hidden_layers=1)
    return ThreadBackend(model_file(folder))


@pytest.fixture
def api(backend, tmp_path):
    with serving(backend, state=str(tmp_path)) as url:
        yield Api(url, "tiny")


@pytest.fixture
def wait(monkeypatch):
    """Move the clock on by so many seconds."""
    real_time, waited = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real_time() + sum(waited))
    return waited.append


def converse(api, texts, previous=None, **body):
    """Return the ids of a turn for each text."""
    ids = [previous]
    for text in texts:
        turn = {"input": text, "previous_response_id": ids[-1], "max_output_tokens": 1} | body
        ids.append(api.send("/v1/responses", **turn).raise_for_status().json()["id"])
    return ids[1:]


def asked(api, response_id):
    """Return the user's texts in a response's conversation."""
    items, page = [], {"has_more": True, "last_id": ""}
    while page["has_more"]:
        page = api.get(f"/v1/responses/{response_id}/input_items?order=asc&limit=100&after={page['last_id']}")
        items += page["data"]
    return [item["content"][0]["text"] for item in items if item["role"] == "user"]


def stored(folder):
    return b"".join(path.read_bytes() for path in (folder / "responses-v2").rglob("*") if path.is_file())


def test_200_stored_turns_take_room_in_proportion_to_their_text(api, tmp_path):
    texts = [f"<{n}>" for n in range(200)]
    ids = converse(api, texts, store=True)
    assert max(stored(tmp_path).count(text.encode()) for text in texts) == 2
    assert [asked(api, ids[turn - 1]) for turn in (1, 16, 17, 200)] == [texts[:n] for n in (1, 16, 17, 200)]


def test_200_held_turns_take_room_in_proportion_to_their_text():
    held, lines = HeldAnswers(), [f"{n:1000}".encode() for n in range(200)]
    tracemalloc.start()
    for turn in range(1, 201):
        held.put("owl", str(turn), b"\n".join(lines[:turn]), now=turn)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 2 * 200 * 1000
    held.put("owl", "199", None, now=HELD_S + 100)
    wanted = [None, b"\n".join(lines[:101]), None, b"\n".join(lines)]
    assert [held.get("owl", name, HELD_S + 100) for name in ("100", "101", "199", "200")] == wanted


def test_held_turns_share_their_earlier_items(api, backend, monkeypatch):
    contents, remember = {}, backend.remember

    async def note(owner, name, content):
        contents[name] = content
        await remember(owner, name, content)

    monkeypatch.setattr(backend, "remember", note)
    converse(api, [f"<{n}>" for n in range(10)])
    held = HeldAnswers()
    for name, content in contents.items():
        held.put("owl", name, content, now=0)
    assert sum(b"<0>" in line.text for line in held._lines.values()) == 1


def test_a_flood_displaces_only_its_own_held_answers():
    held = HeldAnswers(10_000)
    held.put("polite", "a", b"kept", now=0)
    for number in range(100):
        held.put("flood", str(number), b"%1000d" % number, now=1)
    assert [held.get("flood", name, 2) for name in ("0", "99")] == [None, b"%1000d" % 99]
    assert [held.get("polite", "a", now) for now in (HELD_S - 1, HELD_S)] == [b"kept", None]


@pytest.mark.parametrize("stores", [[True], [None], [True, None, None]], ids=["stored", "held", "mixed"])
def test_deleting_earlier_turns_changes_no_later_one_and_deleting_all_leaves_nothing(api, tmp_path, stores):
    texts, ids = [f"<{n}>" for n in range(19)], [None]
    for turn, text in enumerate(texts):
        ids += converse(api, [text], ids[-1], store=stores[turn % len(stores)])
    [branch] = converse(api, ["<branch>"], ids[3], store=stores[0])
    for each in ids[1:-1]:
        assert api.http.delete(f"/v1/responses/{each}").is_success
        api.get(f"/v1/responses/{each}", 404)
        api.get(f"/v1/responses/{each}/input_items", 404)
    [last] = converse(api, ["<last>"], ids[-1], store=stores[0])
    assert (asked(api, last), asked(api, branch)) == ([*texts, "<last>"], [*texts[:3], "<branch>"])
    for each in (ids[-1], branch, last):
        assert api.http.delete(f"/v1/responses/{each}").is_success
    assert [path.name for path in tmp_path.glob("responses-v2/**/*")] in ([], ["links"])


def test_an_expired_turn_stays_for_as_long_as_a_later_one_needs_it(api, tmp_path, wait):
    first, _ = converse(api, ["<first>", "<second>"], store=True)
    converse(api, ["<alone>"], store=True)
    wait(RETENTION_S / 2)
    [later] = converse(api, ["<later>"], first, store=True)
    wait(RETENTION_S / 2 + 10)
    delete_expired(open_store(str(tmp_path)))
    api.get(f"/v1/responses/{first}", 404)
    assert asked(api, later) == ["<first>", "<later>"]
    assert b"<second>" not in stored(tmp_path) and b"<alone>" not in stored(tmp_path)
    wait(RETENTION_S / 2)
    delete_expired(open_store(str(tmp_path)))
    assert [path.name for path in tmp_path.glob("responses-v2/**/*")] == ["links"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "owl", "store": True}),
        ("/v1/responses", {"input": "owl"}),
        ("/v1/chat/completions", {"messages": user("owl"), "store": True}),
    ],
    ids=["stored", "held", "chat"],
)
def test_a_resumed_stream_neither_rewrites_nor_revives_its_answer(api, tmp_path, path, body):
    body = body | {"max_tokens": 20, "ignore_eos": True}
    (first_id, first), *_ = read_events(api, path, **body)
    own = f"{path}/{first.get('response', first)['id']}"
    answer = api.get(own)

    def resume(**changes):
        again = {"model": "tiny", "stream": True} | body | changes
        return api.http.post(path, json=again, headers={"last-event-id": first_id})

    assert [resume(temperature=2).status_code, resume().status_code] == [400, 200]
    assert api.get(own) == answer
    assert api.http.delete(own).is_success
    assert (refusal := resume()).status_code == 400 and "deleted" in refusal.text
    api.get(own, 404)
    assert b"owl" not in stored(tmp_path)
