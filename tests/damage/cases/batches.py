"""Uploads and batches, through their routes. Each case starts a service on a copy of one prepared state."""

import asyncio
import shutil
import time
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import openai
import pytest

from aviary.api.batches import execution
from aviary.api.batches.stored_batches import StoredBatches
from aviary.storage.store import FolderStore
from tests.damage.damages import cut, missing, snapshot
from tests.support.batches import download, jsonl, submit, text_of, wait_for
from tests.support.batches import request as row
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.service import eventually

ROWS = jsonl(row(n, prompt=f"Bird {n}", max_tokens=2, seed=n) for n in range(4))


class _HalfwayBackend(ThreadBackend):
    stops_halfway = False

    async def start(self, model, request):
        if self.stops_halfway and request.prompts[0] >= "Bird 2":
            await asyncio.Future()
        return await super().start(model, request)


def _connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@cache
def _prepare(tiny, base):
    """Leave two uploads, and two batches that are half done. Of each pair, the first will be damaged."""
    backend, state = _HalfwayBackend(model_file(tiny)), base / "batches-to-damage"
    with serving(backend, state=str(state)) as url:
        client = _connect(url)
        upload = partial(client.files.create, file=ROWS, purpose="user_data")
        # The second lasts longer, or the service's sweep could delete it while `_expiry` has moved the clock.
        files = [upload(expires_after={"anchor": "created_at", "seconds": each}) for each in (3600, 86400)]
        texts = list(map(text_of, download(client, wait_for(client, submit(client, ROWS)).output_file_id)))
        backend.stops_halfway = True
        batches = [submit(client, ROWS) for _ in "ab"]
        eventually(lambda: [each.request_counts.completed for each in client.batches.list()] == [2, 2, 4])
    backend.stops_halfway = False
    return SimpleNamespace(backend=backend, state=state, files=files, batches=batches, texts=texts)


@contextmanager
def _damaged(request, damage, pattern, *, is_about_batches=True, first=lambda state, batch: None):
    """Serve a state in which the first file that matches `pattern` is damaged."""
    made = _prepare(
        request.getfixturevalue("tiny"), request.getfixturevalue("tmp_path_factory").getbasetemp()
    )
    state = shutil.copytree(made.state, request.getfixturevalue("tmp_path") / "state")
    request.getfixturevalue("monkeypatch").setattr(execution, "_SETTLE_S", 0)
    if not is_about_batches:
        shutil.rmtree(state / "batches-v1/queue")
    first(state, made.batches[0])
    path = min(state.glob(f"batches-v1/{pattern}".format(file=made.files[0].id, batch=made.batches[0].id)))
    intact, log = path.read_bytes(), request.getfixturevalue("caplog")
    path.write_bytes(intact or b"1")  # So that an empty marker has a byte to change.
    damage(path)
    before = snapshot(path)

    def check_named_and_left():
        eventually(lambda: str(path.relative_to(state)) in log.text)
        assert snapshot(path) == before

    def restore():
        path.unlink(missing_ok=True)
        path.write_bytes(intact)

    def check_finishes(batch):
        assert list(map(text_of, download(client, wait_for(client, batch).output_file_id))) == made.texts

    with serving(made.backend, state=str(state)) as url:
        client = _connect(url)
        checks = {"check_named_and_left": check_named_and_left, "check_finishes": check_finishes}
        yield SimpleNamespace(**vars(made), **checks, client=client, restore=restore, root=state, log=log)
        assert client.files.content(made.files[1].id).content == ROWS
        if is_about_batches:
            check_finishes(made.batches[1])


def _listed(service):
    return [file.id for file in service.client.files.list(purpose="user_data", order="asc")]


def _file_record(damage, request):
    with _damaged(request, damage, "files/*/{file}", is_about_batches=False) as service:
        client, (damaged, other) = service.client, service.files
        assert _listed(service) == [other.id]
        for attempt in (client.files.retrieve, client.files.content):
            with pytest.raises(openai.APIStatusError, match=damaged.id) as refusal:
                attempt(damaged.id)
            assert refusal.value.code == ("not_found" if damage is missing else "stored_data_damaged")
        service.check_named_and_left()
        service.restore()
        assert client.files.content(damaged.id).content == ROWS


def _file_content(damage, request):
    with _damaged(request, damage, "contents/*/{file}", is_about_batches=False) as service:
        client, name = service.client, service.files[0].id
        as_batch = partial(client.batches.create, endpoint="/v1/completions", completion_window="24h")
        for attempt in (partial(client.files.content, name), partial(as_batch, input_file_id=name)):
            with pytest.raises(openai.InternalServerError, match=f"{name} is damaged"):
                attempt()
        service.check_named_and_left()
        assert client.files.delete(name).deleted and _listed(service) == [service.files[1].id]


def _expiry(damage, request):
    with _damaged(request, damage, "expiries/*.{file}", is_about_batches=False) as service:
        name, now = service.files[0].id, time.time
        assert service.client.files.content(name).content == ROWS
        with pytest.MonkeyPatch.context() as patch, pytest.raises(openai.NotFoundError):
            patch.setattr(time, "time", lambda: now() + 3601)
            service.client.files.retrieve(name)
        assert not list(service.root.glob(f"batches-v1/contents/*/{name}"))


def _index(pattern, damage, request):
    with _damaged(request, damage, f"index/files/*/{pattern}", is_about_batches=False) as service:
        eventually(lambda: _listed(service) == [file.id for file in service.files])


def _batch_record(damage, request):
    with _damaged(request, damage, "batches/*/{batch}") as service:
        client, (damaged, other) = service.client, service.batches
        listed = [batch.id for batch in client.batches.list()]
        assert (len(listed), listed[0]) == (2, other.id)
        with pytest.raises(openai.APIStatusError, match=damaged.id):
            client.batches.retrieve(damaged.id)
        service.check_named_and_left()
        service.restore()
        submit(client, b"")  # It wakes the runner.
        service.check_finishes(damaged)


def _lease(damage, request):
    with _damaged(request, damage, "queue/*.{batch}") as service:
        service.client.batches.retrieve(service.batches[0].id)
        submit(service.client, b"")
        service.check_finishes(service.batches[0])


def _part(damage, request):
    with _damaged(request, damage, "work/{batch}/parts/*") as service:
        service.check_finishes(service.batches[0])
        may_look_whole = damage in (missing, cut)  # A cut may fall between two rows.
        assert may_look_whole or f"{service.batches[0].id}/parts/" in service.log.text


def _input(damage, request):
    with _damaged(request, damage, "work/{batch}/input") as service:
        batch = wait_for(service.client, service.batches[0], "failed")
        assert batch.errors.data[0].code == "stored_data_damaged"
        assert list(map(text_of, download(service.client, batch.output_file_id))) == service.texts[:2]
        eventually(lambda: not list(service.root.glob(f"batches-v1/queue/*{batch.id}")))
        service.check_named_and_left()


def _cancel(damage, request):
    def cancel(state, batch):
        batches = StoredBatches(FolderStore(state))
        batches.cancel(batches.read("everyone", batch.id))

    with _damaged(request, damage, "work/{batch}/cancel", first=cancel) as service:
        if damage is missing:  # Nothing else records the request until a router has seen it.
            return service.check_finishes(service.batches[0])
        batch = wait_for(service.client, service.batches[0], "cancelled")
        assert list(map(text_of, download(service.client, batch.output_file_id))) == service.texts[:2]
        return None


CASES = {
    "batches-v1 file's record": _file_record,
    "batches-v1 file's content": _file_content,
    "batches-v1 expiry": _expiry,
    "batches-v1 index entry": partial(_index, "user_data.asc/*/*/*"),
    "batches-v1 index mark": partial(_index, "complete"),
    "batches-v1 batch's record": _batch_record,
    "batches-v1 lease": _lease,
    "batches-v1 part": _part,
    "batches-v1 input": _input,
    "batches-v1 cancel": _cancel,
}
