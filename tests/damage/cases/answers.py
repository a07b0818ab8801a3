"""Stored responses and chat completions. A damaged one is refused and named, and costs only what needs it."""

import json
from contextlib import contextmanager
from functools import cache

from tests.damage import damages
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.wire import Api


@cache
def _backend(checkpoint):
    return ThreadBackend(model_file(checkpoint))


@contextmanager
def _serving(request):
    state = request.getfixturevalue("tmp_path")
    with serving(_backend(request.getfixturevalue("tiny")), state=str(state)) as url:
        yield Api(url, "tiny"), state


def _respond(api, status=200, **body):
    return api.post("/v1/responses", status, input="Owl 1234", max_output_tokens=2, store=True, **body)


def _assert_refused(request, damage, file, ask):
    """`ask` takes the status that it must get."""
    damage(file)
    before = damages.snapshot(file)
    ask(404 if damage is damages.missing else 503)
    assert damages.snapshot(file) == before
    assert damage is damages.missing or file.name in request.getfixturevalue("caplog").text


def response(damage, request):
    with _serving(request) as (api, state):
        damaged, other = _respond(api), _respond(api)
        [file] = state.glob(f"responses-v2/{damaged['id']}.*")

        def ask(status):
            api.get(f"/v1/responses/{damaged['id']}", status)
            _respond(api, status, previous_response_id=damaged["id"])

        _assert_refused(request, damage, file, ask)
        assert api.get(f"/v1/responses/{other['id']}") == other


def earlier_turn(damage, request):
    with _serving(request) as (api, state):
        first = _respond(api)
        second = _respond(api, previous_response_id=first["id"])
        [file] = state.glob(f"responses-v2/{first['id']}.*")
        _assert_refused(
            request, damage, file, lambda _: _respond(api, 503, previous_response_id=second["id"])
        )
        assert api.get(f"/v1/responses/{second['id']}") == second


def chat_completion(damage, request):
    with _serving(request) as (api, state):
        name = api.chat("Owl", max_tokens=2, store=True)["id"]
        [file] = state.glob(f"responses-v2/{name}.*")
        _assert_refused(request, damage, file, lambda status: api.get(f"/v1/chat/completions/{name}", status))


def first_format(damage, request):
    """That format has no checksum, so it cannot show a changed byte that leaves it JSON."""
    with _serving(request) as (api, state):
        answer = _respond(api)
        [written] = state.glob("responses-v2/*")
        written.unlink()
        (file := state / "responses-v1" / written.name).parent.mkdir()
        file.write_text(json.dumps({"response": answer, "input": []}))
        path = f"/v1/responses/{answer['id']}"
        assert api.get(path) == answer
        if damage is not damages.changed_byte:
            _assert_refused(request, damage, file, lambda status: api.get(path, status))


CASES = {
    "responses-v2": response,
    "responses-v2 earlier turn": earlier_turn,
    "responses-v2 chat completion": chat_completion,
    "responses-v1": first_format,
}
