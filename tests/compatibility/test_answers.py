"""The event ids and the stored answers of 26fe185 still work."""

import json
import shutil
import time
from pathlib import Path

import pytest

from tests.compatibility.record import STREAM
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.streams import read_events
from tests.support.wire import Api

RELEASE = Path(__file__).with_name("26fe185")
RECORDED = json.loads((RELEASE / "guarded.json").read_text())


@pytest.fixture(scope="module")
def backend(smol):
    return ThreadBackend(model_file(smol, "wren"))


@pytest.fixture
def api(backend, tmp_path, monkeypatch):
    real_time = time.time
    shift = int((RELEASE / "time").read_text()) + 600 - real_time()  # Before anything has expired.
    monkeypatch.setattr(time, "time", lambda: real_time() + shift)
    with serving(backend, state=str(shutil.copytree(RELEASE / "guarded-state", tmp_path / "state"))) as url:
        yield Api(url, "wren", RECORDED["keys"]["writer"])


def test_a_stream_resumes_from_its_recorded_id(api):
    ids = [line.removeprefix("id: ") for line in RECORDED["stream"] if line.startswith("id: ")]
    chunks = [json.loads(line[6:]) for line in RECORDED["stream"] if line.startswith("data: {")]
    rest = [chunk for _, chunk in read_events(api, "/v1/completions", ids[2], **STREAM)]

    def text(chunks):
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    assert (text(rest), rest[0]["id"]) == (text(chunks[3:]), chunks[0]["id"])


def test_stored_answers_open_whole_and_can_be_continued_and_deleted(api):
    first, second = RECORDED["responses"]
    paths = [f"/v1/responses/{each['id']}" for each in (first, second)]
    assert [api.get(path) for path in paths] == [first, second]
    assert api.get(f"{paths[1]}/input_items")["data"] == RECORDED["input_items"]
    assert api.get(f"/v1/chat/completions/{RECORDED['chat']['id']}") == RECORDED["chat"]

    body = {"input": "More.", "previous_response_id": second["id"], "max_output_tokens": 1, "store": True}
    third = api.post("/v1/responses", **body)
    for path in paths:
        assert api.http.delete(path).is_success
        api.get(path, 404)
    _, answered, *earlier = api.get(f"/v1/responses/{third['id']}/input_items")["data"]
    assert (answered, earlier) == (second["output"][0], RECORDED["input_items"])
