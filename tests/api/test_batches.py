"""/v1/files and /v1/batches through the openai client, over real engines in this process."""

import asyncio
import json
import shutil
import time
from collections import Counter

import httpx
import openai
import pytest

from aviary.api.batches import batches, execution, runner
from aviary.config.key_file import key_file_settings
from aviary.config.service import ApiKey, digest_key
from aviary.errors import Overloaded
from aviary.storage.stores import open_store
from tests.support.batches import (
    check_flawed_rows,
    download,
    error_of,
    flawed_rows,
    jsonl,
    request,
    saved_records,
    submit,
    text_of,
    wait_for,
)
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.s3 import CREDENTIALS, needs_s3, running_s3
from tests.support.service import eventually
from tests.support.wire import user

KEYS = (ApiKey(digest=digest_key(b"wren")), ApiKey(digest=digest_key(b"owl"), models=("other",)))


class Watched(ThreadBackend):
    """Notes the requests, and holds back those past `allowance`."""

    def reset(self, allowance=float("inf"), refusals=0):
        self.started, self.held, self.allowance, self.refusals = [], 0, allowance, refusals
        self.waiting = 0

    async def start(self, model, request):
        if self.refusals:
            self.refusals -= 1
            raise Overloaded("The model's queue is full.")
        self.held += len(self.started) >= self.allowance
        self.waiting += 1
        try:
            while len(self.started) >= self.allowance:
                await asyncio.sleep(0.05)
        finally:
            self.waiting -= 1
        self.started.append(request)
        return await super().start(model, request)


@pytest.fixture(scope="module")
def models(tiny):
    return Watched(model_file(tiny, deployment={"max_ongoing_requests": 8}), model_file(tiny, "other"))


@pytest.fixture
def backend(models):
    models.reset()
    return models


def connect(url, key="wren"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def url(backend, tmp_path):
    with serving(backend, state=str(tmp_path), keys=KEYS, max_upload_bytes=200_000) as url:
        yield url


@pytest.fixture
def client(url):
    return connect(url)


def done(client, batch):
    counts = client.batches.retrieve(batch.id).request_counts
    return counts.completed + counts.failed


def test_bad_rows_become_errors_and_the_rest_are_what_the_route_gives(client, backend, tmp_path):
    backend.reset(refusals=3)
    batch = submit(client, jsonl(flawed_rows()), metadata={"flock": "wrens"})
    client.files.delete(batch.input_file_id)
    batch = wait_for(client, batch)
    results = download(client, batch.output_file_id)
    check_flawed_rows(results + download(client, batch.error_file_id))
    assert [int(record["custom_id"]) for record in results] == [n for n in range(1, 61) if n not in (11, 23)]
    assert batch.request_counts.model_dump() == {"total": 60, "completed": 58, "failed": 2}
    assert (batch.model, batch.metadata, batch.usage.output_tokens) == ("tiny", {"flock": "wrens"}, 58 * 40)
    assert all(request.background and request.tenant for request in backend.started)
    live = client.completions.create(
        model="tiny", prompt="Bird 1", max_tokens=40, seed=1, extra_body={"ignore_eos": True}
    )
    assert text_of(results[0]) == live.choices[0].text
    eventually(lambda: not [*tmp_path.glob("batches-v1/work/*"), *tmp_path.glob("batches-v1/queue/*")])


@pytest.mark.parametrize(
    ("endpoint", "body", "kind"),
    [
        ("/v1/chat/completions", {"messages": user("Hi"), "max_tokens": 4}, "chat.completion"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}, "response"),
    ],
)
def test_other_routes_in_a_file_from_windows(client, endpoint, body, kind):
    content = f"\r\n{json.dumps(request('é', endpoint, **body), ensure_ascii=False)}\r\n\r\n".encode("utf-16")
    batch = wait_for(client, submit(client, content, endpoint))
    [record] = download(client, batch.output_file_id)
    assert (record["custom_id"], record["response"]["body"]["object"]) == ("é", kind)
    assert batch.error_file_id is None and batch.usage.input_tokens > 0


def test_each_fault_of_a_row_is_named(client):
    good = request("a", prompt="Hi")
    faults = {
        "earlier line": good,
        "url must be /v1/completions": request("b", "/v1/embeddings"),
        "method must be POST": request("c") | {"method": "GET"},
        "custom_id must be": good | {"custom_id": 4},
        "stream is not supported": request("d", prompt="Hi", stream=True),
        "temprature is not known": request("e", prompt="Hi", temprature=1),
        "does not exist": request("f", prompt="Hi", model="crow"),
        "nested deeper": "[" * 5000,
        "JSON object": "[]",
    }
    batch = wait_for(client, submit(client, jsonl([good, *faults.values()]) + b'{"\xe9": 1}'))
    errors = list(map(error_of, download(client, batch.error_file_id)))
    for line, (words, error) in enumerate(zip([*faults, "not valid UTF-8"], errors, strict=True), 2):
        assert words in error["message"] and error.get("line", line) == line
    assert batch.request_counts.completed == 1


def test_a_file_with_no_runnable_row_fails_the_batch(client, monkeypatch):
    monkeypatch.setattr(batches, "MAX_LINES", 5)
    unknown = jsonl([request(1, prompt="Hi", model="crow")])
    for content, code in {
        b"\n": "empty_file",
        unknown: "model_not_found",
        b"\n" * 6: "too_many_requests",
    }.items():
        batch = client.batches.retrieve(submit(client, content).id)
        assert (batch.status, batch.errors.data[0].code) == ("failed", code)
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_lists_page_and_files_can_be_deleted_meanwhile(client):
    made = [submit(client, b"") for _ in range(5)]
    assert [batch.id for batch in client.batches.list(limit=2)] == [batch.id for batch in reversed(made)]
    files = [batch.input_file_id for batch in made]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == files
    assert list(client.files.list(purpose="batch_output")) == []
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == files[::-1]
    assert list(client.files.list()) == []


def check_a_page_costs_a_page(backend, state, monkeypatch):
    store, prefix = open_store(state), "batches-v1/files/everyone/"
    names = [f"file-{number << 98:032x}" for number in range(120)]
    for number, name in enumerate(names):  # As earlier releases stored them, with no index.
        shown = {"id": name, "object": "file", "bytes": 0, "created_at": 1, "filename": "f"}
        shown |= {"purpose": "batch" if number in (7, 9) else "vision", "status": "processed"}
        store.write(prefix + name, json.dumps(shown).encode())
    monkeypatch.setattr(runner.BatchRunner, "_repair_indexes", lambda _: asyncio.sleep(0))
    with serving(backend, state=state) as url:
        client = connect(url)
        assert [file.id for file in client.files.list(limit=50)] == names[::-1]
        made = [submit(client, b"") for _ in range(12)]
        client.batches.list(limit=1)
        cost, read, list_names = Counter(), type(store).read, type(store).walk

        def counted_read(self, name):
            cost["records"] += name.startswith("batches-v1/")
            return read(self, name)

        def counted_names(self, folder, **options):
            found = list_names(self, folder, **options)
            cost["names"] += len(found)
            return found

        monkeypatch.setattr(type(store), "read", counted_read)
        monkeypatch.setattr(type(store), "walk", counted_names)
        for listing, options, wanted in [
            (client.files, {"purpose": "batch", "order": "asc"}, names[7]),
            (client.files, {"purpose": "batch", "after": names[-1]}, names[9]),
            (client.files, {"after": names[60]}, names[59]),
            (client.files, {}, made[-1].input_file_id),
            (client.batches, {"after": made[5].id}, made[4].id),
        ]:
            cost.clear()
            page = listing.list(limit=1, **options)
            assert ([each.id for each in page.data], page.has_more) == ([wanted], True)
            assert cost["records"] == 2 and cost["names"] < 12


def test_a_page_costs_a_page(backend, tmp_path, monkeypatch):
    check_a_page_costs_a_page(backend, str(tmp_path), monkeypatch)


@pytest.mark.parametrize("change", ["revoked", "expired", "narrowed"])
def test_a_running_batch_follows_its_key(backend, tmp_path, change):
    def write_keys(first):
        (tmp_path / "new").write_text(json.dumps({"keys": [first, "owl"]}))
        (tmp_path / "new").replace(path)

    path = tmp_path / "keys.yaml"
    write_keys("wren")
    backend.reset(allowance=2)
    with serving(backend, state=str(tmp_path), **key_file_settings(path)) as url:
        batch = submit(client := connect(url), jsonl(request(n, prompt="Hi") for n in range(6)))
        eventually(lambda: backend.held == 4)
        limits = {"expired": {"expires": "2020-01-01"}, "narrowed": {"models": ["other"]}}
        write_keys({"key": "wren", **limits[change]} if change in limits else "crow")
        eventually(lambda: not backend.waiting)
        backend.allowance = 100
        if change == "narrowed":
            assert wait_for(client, batch).request_counts.failed >= 4 and len(backend.started) == 2
            return
        wait_for(other := connect(url, "owl"), submit(other, jsonl([request(1, prompt="Hi")])))
        assert len(backend.started) == 2 + 1
        write_keys("wren")
        eventually(lambda: client._client.get("models", headers=client.auth_headers).is_success)
        submit(client, b"")  # It wakes the runner.
        assert wait_for(client, batch).request_counts.completed == 6


def test_large_rows_run_a_few_at_a_time(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "_MAX_BYTES_IN_FLIGHT", 25_000)
    backend.reset(allowance=0)
    with serving(backend, state=str(tmp_path)) as url:
        rows = [request(n, prompt="Hi", max_tokens=1, user="x" * 10_000) for n in range(9)]
        batch = submit(client := connect(url), jsonl([*rows, "[" + "[]," * 100_000 + "[]]"]))
        eventually(lambda: backend.held and client.batches.retrieve(batch.id).status == "in_progress")
        assert backend.held == 3
        backend.allowance = 100
        [refused] = download(client, wait_for(client, batch).error_file_id)
    assert "more than 100,000 objects and arrays" in refused["error"]["message"]


def test_files_leave_room_on_the_states_disk(client, monkeypatch):
    file = client.files.create(file=b"x", purpose="batch")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**12, 0, 10**9 + 1000))
    assert client.files.create(file=b"x" * 1000, purpose="batch").bytes == 1000
    with pytest.raises(openai.InternalServerError, match=r"507.*nearly full"):
        client.files.create(file=b"x" * 1001, purpose="batch")
    assert client.files.delete(file.id).deleted


def test_files_and_batches_belong_to_their_key(url, client):
    batch, stranger = submit(client, jsonl([request(1, prompt="Hi")])), connect(url, "owl")
    for attempt in (stranger.files.retrieve, stranger.files.content, stranger.files.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(batch.input_file_id)
    for attempt in (stranger.batches.retrieve, stranger.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            attempt(batch.id)
    with pytest.raises(openai.NotFoundError):
        stranger.batches.create(
            input_file_id=batch.input_file_id, endpoint="/v1/completions", completion_window="24h"
        )
    assert list(stranger.files.list()) == list(stranger.batches.list()) == []
    with pytest.raises(openai.AuthenticationError):
        submit(connect(url, "crow"), b"")
    own = submit(stranger, jsonl([request(1, prompt="Hi", model="other"), request(2, prompt="Hi")]))
    [refused] = download(stranger, wait_for(stranger, own).error_file_id)
    assert error_of(refused)["code"] == "model_not_found"


def test_uploads_are_checked(url, client):
    assert client.files.create(file=("../é\n.jsonl", b"x" * 200_000), purpose="batch").bytes == 200_000
    for size in (200_001, 400_000):
        with pytest.raises(openai.APIStatusError, match="limit of 200,000 bytes"):
            client.files.create(file=b"x" * size, purpose="batch")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.files.create(file=b"x", purpose="fine-tune")
    http = httpx.Client(base_url=url, headers={"authorization": "Bearer wren"}, trust_env=False)
    form = {"content-type": "multipart/form-data; boundary=b"}
    opening = b'--b\r\ncontent-disposition: form-data; name="file"; filename="f"\r\n\r\n'
    assert http.post("/v1/files", headers=form, content=iter([opening, b"x" * 300_000])).status_code == 413
    assert http.post("/v1/files", headers=form, content=b"not a form").status_code == 400
    assert http.post("/v1/files", json={"purpose": "batch"}).status_code == 400
    assert http.get("/v1/files/%2e%2e/content").status_code == 404
    assert http.get("/v1/batches?limit=0").json()["error"]["param"] == "limit"
    assert len(list(client.files.list())) == 1


def test_cancelling_keeps_the_finished_rows_and_a_batch_sends_only_a_few_ahead(client, backend):
    backend.reset(allowance=5)
    batch = submit(client, jsonl(request(n, prompt="Hi") for n in range(100)))
    eventually(lambda: done(client, batch) == 5)
    assert backend.held == 8 + 3
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = wait_for(client, batch, "cancelled")
    assert len(download(client, batch.output_file_id)) == 5
    assert client.batches.cancel(batch.id).status == "cancelled"


def test_batches_of_one_model_do_not_hold_up_those_of_another(client, backend):
    backend.reset(allowance=0)
    made = [
        submit(client, jsonl([request(1, prompt="Hi", model=model)])) for model in [*["tiny"] * 5, "other"]
    ]
    eventually(lambda: client.batches.retrieve(made[5].id).status == "in_progress")
    assert client.batches.retrieve(made[4].id).status == "validating"
    client.batches.cancel(made[4].id)
    wait_for(client, made[4], "cancelled")


def test_batches_and_files_expire(client, backend, monkeypatch):
    backend.reset(allowance=2)
    lifetime = {"anchor": "created_at", "seconds": 3600}
    file = client.files.create(file=b"x", purpose="batch", expires_after=lifetime)
    batch = submit(client, jsonl(request(n, prompt="Hi") for n in range(6)), output_expires_after=lifetime)
    eventually(lambda: done(client, batch) == 2)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_401)
    batch = wait_for(client, batch, "expired")
    assert [each["error"]["code"] for each in download(client, batch.error_file_id)] == ["batch_expired"] * 4
    output = client.files.retrieve(batch.output_file_id)
    assert output.expires_at == output.created_at + 3600
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)


def restart_halfway(backend, state):
    """Return the finished batch's records."""
    with serving(backend, state=state) as url:
        backend.reset(allowance=30)
        batch = submit(client := connect(url), jsonl(flawed_rows(4)))
        eventually(lambda: done(client, batch) == 31)
    backend.reset(allowance=0)
    with serving(backend, state=state) as first:
        # Routers that write the lease at the same moment may both begin, which repeats a few rows.
        eventually(lambda: backend.waiting)
        with serving(backend, state=state) as second:
            client = connect(second)
            submit(client, b"")  # It wakes the second runner, while the first holds the lease.
            backend.allowance = 100
            batch = wait_for(connect(first), batch)
            assert [file.purpose for file in client.files.list()] == ["batch_output"] * 2 + ["batch"] * 2
            check_flawed_rows(download(client, batch.output_file_id) + download(client, batch.error_file_id))
    assert len(backend.started) == 29


def test_after_a_restart_one_of_two_routers_goes_on(backend, tmp_path):
    restart_halfway(backend, str(tmp_path))


def test_a_router_that_has_lost_its_lease_stops(client, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "LEASE_S", 1)
    backend.reset(allowance=2)
    batch = submit(client, jsonl(request(n, prompt="Hi") for n in range(6)))
    eventually(lambda: done(client, batch) == 2)
    [lease] = tmp_path.glob("batches-v1/queue/[0-9a-f]*")
    before = saved_records(tmp_path / f"batches-v1/work/{batch.id}/parts")

    def lease_to_another(seconds):
        (tmp_path / "new").write_text(json.dumps(["another", time.time() + seconds]))
        (tmp_path / "new").replace(lease)

    def has_stopped():
        lease_to_another(30)  # A renewal under way may undo this.
        return not backend.waiting

    eventually(has_stopped)
    lease_to_another(0)
    eventually(lambda: backend.held == 8)  # It has taken the batch again, since the other did not renew.
    backend.allowance = 100
    results = download(client, wait_for(client, batch).output_file_id)
    assert len(results) == 6 and all(record in results for record in before)


@needs_s3
@pytest.mark.slow
def test_the_state_can_live_on_s3(backend, tmp_path, monkeypatch):
    with running_s3(tmp_path) as (port, _):
        for name, value in (CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
            monkeypatch.setenv(name, value)
        restart_halfway(backend, "s3://private/state")
        check_a_page_costs_a_page(backend, "s3://private/pages", monkeypatch)
        with serving(backend, state="s3://absent") as url, pytest.raises(openai.InternalServerError):
            connect(url).files.list()
