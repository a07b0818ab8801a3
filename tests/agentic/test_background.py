"""Responses that go on without their client."""

import asyncio

import openai
import pytest

from aviary.api.responses import background
from tests.agentic.conftest import KEY, OTHER_KEY
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving, shared_loop
from tests.support.service import eventually
from tests.support.wire import Api

SLOWLY = {"model": "wren", "input": "slowly", "background": True}


def ended(client, response):
    return eventually(lambda: (now := client.responses.retrieve(response.id)).status != "in_progress" and now)


@pytest.mark.parametrize("store", [True, False])
def test_it_is_polled_to_its_end_and_then_continued(service, api, script, store):
    script.says("Owls hunt at night.")
    client = service.client(KEY)
    begun = client.responses.create(**SLOWLY, store=store)
    assert (begun.status, begun.background, begun.output) == ("in_progress", True, [])
    whole = ended(client, begun)
    assert (whole.status, whole.output_text) == ("completed", "Owls hunt at night.")
    assert client.responses.cancel(begun.id).status == "completed"
    api.post("/v1/responses", input="More", previous_response_id=begun.id)
    assert "Owls hunt at night." in script.last_prompt
    api.get(f"/v1/responses/{begun.id}?stream=true", 400)


def test_its_stream_can_be_left_and_taken_up_again(service, script):
    script.says(text := "Owls hunt at night. " * 3)
    client = service.client(KEY)
    with client.responses.create(**SLOWLY, stream=True) as stream:
        events = [next(stream) for _ in range(6)]
    name = events[0].response.id
    events += client.responses.retrieve(name, stream=True, starting_after=events[-1].sequence_number)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == text
    assert events[-1].response == client.responses.retrieve(name)
    assert list(client.responses.retrieve(name, stream=True)) == events


def test_cancelling_or_deleting_it_stops_its_work(service, api, script):
    script.says("Owls hunt at night. " * 500)
    client = service.client(KEY)
    stream = client.responses.create(**SLOWLY, stream=True)
    cancelled, deleted = next(stream).response, client.responses.create(**SLOWLY, store=True)
    assert service.api("wren", OTHER_KEY).http.post(f"/v1/responses/{cancelled.id}/cancel").status_code == 404
    error = api.post("/v1/responses", 400, input="More", previous_response_id=cancelled.id)["error"]
    assert "has not ended" in error["message"]
    assert client.responses.cancel(cancelled.id).status == "cancelled"
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)
    client.responses.delete(deleted.id)
    eventually(lambda: service.model("wren")["load"]["running"] == 0)
    api.get(f"/v1/responses/{deleted.id}", 404)

    script.says("Hoot.")
    with pytest.raises(openai.BadRequestError, match="Only a background response"):
        client.responses.cancel(client.responses.create(model="wren", input="Hi").id)


def test_one_whose_router_is_gone_has_failed(tiny, tmp_path, monkeypatch):
    async def stall(run, cleanup):
        with cleanup:
            await asyncio.Future()

    monkeypatch.setattr(background._Run, "run", stall)
    with serving(ThreadBackend(model_file(tiny)), state=str(tmp_path)) as url:
        api = Api(url, "tiny")
        path = f"/v1/responses/{api.post('/v1/responses', input='Hi', background=True, store=True)['id']}"
        assert api.get(path)["status"] == "in_progress"
        for task in [*background._running]:
            shared_loop().call(_cancel(task))
        monkeypatch.setattr(background, "SILENT_S", 0)
        response = api.get(path)
    assert response["status"] == "failed" and "Send its request again" in response["error"]["message"]


async def _cancel(task):
    task.cancel()
