"""A client that repeats its request with Last-Event-ID goes on from that event, in every protocol."""

import json
import time

import openai
import pytest

from tests.agentic.conftest import KEY, OTHER_KEY
from tests.support.script import call
from tests.support.streams import read_events
from tests.support.wire import user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
ANSWER = f"<think>Héron, 鷺.</think>I will look.{call('weather', city='Oslo')}{call('weather', city='Bern')}"
CHAT = {"messages": user("Hi"), "tools": [{"type": "function", "function": FUNCTION}]}


def whole_chat(events):
    """Each choice's pieces in order, with neighbouring texts joined."""
    choices = {}
    for choice in (choice for event in events for choice in event["choices"]):
        delta, pieces = choice["delta"], choices.setdefault(choice["index"], {})
        for each in delta.pop("tool_calls", ()):
            delta[each["index"]] = "".join([each.get("id", ""), *each["function"].values()])
        delta["finish"] = choice["finish_reason"]
        delta["scored"] = "".join(entry["token"] for entry in (choice["logprobs"] or {}).get("content", ()))
        for name, text in delta.items():
            pieces[name] = pieces.get(name, "") + (text or "")
    return choices, {event["id"] for event in events}, events[-1]["usage"]["completion_tokens"]


def whole_response(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    deltas = [event for event in events if event["type"].endswith(".delta")]
    kinds = [event["type"] for event in events if event not in deltas]
    return kinds, "".join(event["delta"] for event in deltas), events[-1]["response"]["output"]


def whole_message(events):
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    blocks = [
        event.get("content_block", event["type"]) for event in events if "_block_delta" not in event["type"]
    ]
    return blocks, "".join(text for delta in deltas for name, text in delta.items() if name != "type")


USAGE = {"stream_options": {"include_usage": True}}
PROTOCOLS = {
    "chat": ("/v1/chat/completions", CHAT | USAGE, whole_chat),
    "choices": ("/v1/chat/completions", CHAT | USAGE | {"n": 2, "logprobs": True}, whole_chat),
    "responses": (
        "/v1/responses",
        {"input": "Hi", "tools": [{"type": "function"} | FUNCTION]},
        whole_response,
    ),
    "messages": (
        "/v1/messages",
        {"messages": user("Hi"), "max_tokens": 500, "tools": [{"name": "weather", "input_schema": SCHEMA}]},
        whole_message,
    ),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stream_goes_on_from_any_event_with_nothing_repeated(api, script, protocol):
    script.says(ANSWER)
    path, body, join = PROTOCOLS[protocol]
    ids, events = zip(*read_events(api, path, **body), strict=True)
    texts = list(map(json.dumps, events))
    expected = join(events)
    # Load decides how many events there are. tests/api/test_merged_deltas.py forces both few and many.
    assert len(set(ids)) == len(ids) and "Bern" in str(expected)
    for cut in sorted({0, 1, 2, *range(3, len(ids), len(ids) // 7 or 1), *range(len(ids) - 3, len(ids))}):
        rest = [event for _, event in read_events(api, path, ids[cut], **body)]
        assert join([*map(json.loads, texts[: cut + 1]), *rest]) == expected, ids[cut]


def test_a_stream_can_break_again_and_again(api, script):
    script.says(ANSWER)
    events, last = [], None
    while taken := read_events(api, "/v1/chat/completions", last, **CHAT | USAGE)[:5]:
        events, last = events + [event for _, event in taken], taken[-1][0]
    [pieces], ids, _ = (joined := whole_chat(events))[0].values(), *joined[1:]
    assert (pieces["reasoning_content"], pieces["content"], len(ids)) == ("Héron, 鷺.", "I will look.", 1)


def test_a_replica_that_kept_the_tokens_needs_no_draw_to_repeat_and_one_that_did_not_says_so(
    service, api, script
):
    script.says("Owls hunt at night, and wrens sing by day.")
    first = read_events(api, "/v1/chat/completions", messages=user("Hi"))
    script.says("Bats hunt at night, and wrens sing by day.")  # As a GPU might, in another batch.
    last = first[len(first) // 2][0]
    rest = read_events(api, "/v1/chat/completions", last, messages=user("Hi"))
    assert rest[-1][1]["choices"][0]["finish_reason"] == "stop"
    [(_, refusal)] = read_events(
        service.api("wren", OTHER_KEY), "/v1/chat/completions", last, messages=user("Hi")
    )
    assert "came out differently" in refusal["error"]["message"]


def test_an_id_that_does_not_fit_is_refused(api, script):
    script.says("Owls.")
    [(own, _), *_] = read_events(api, "/v1/chat/completions", messages=user("Hi"))

    def refusal(last, **body):
        body = {"model": "wren", "messages": user("Hi"), "stream": True} | body
        response = api.http.post("/v1/chat/completions", json=body, headers={"last-event-id": last})
        assert response.status_code == 400
        return response.json()["error"]["message"]

    assert "another request" in refusal(own, messages=user("Ho"))
    assert "another request" in refusal(own, n=2)
    assert "another request" in refusal(own, temperature=1.5)
    assert "another request" in refusal(own, store=True)
    assert "needs the request" in refusal(own, stream=False)
    assert "not the id" in refusal("7")
    assert "a day old" in refusal(f"av1.{int(time.time()) - 90_000:08x}{own[12:]}")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_client_that_does_not_ask_gets_no_ids(api, script, protocol):
    script.says(ANSWER)
    path, body, join = PROTOCOLS[protocol]
    lines = list(api.lines(path, **body))
    assert all(line.startswith(("data: ", "event: ", ": ping")) for line in lines)
    assert "Bern" in str(join([json.loads(line[6:]) for line in lines if line.startswith("data: {")]))


def test_a_reader_that_cuts_at_blank_lines_loses_nothing_to_a_keep_alive(api, script, kill_worker):
    script.says(text := "Owls hunt at night. " * 40)
    body = {"model": "wren", "messages": user("Hi"), "stream": True}
    with api.http.stream("POST", "/v1/chat/completions", json=body) as response:
        pieces = response.iter_text()
        first = next(pieces)
        kill_worker()
        parts = (first + "".join(pieces)).split("\n\n")
    chunks = [json.loads(part.removeprefix("data: ")) for part in parts[:-2] if not part.startswith(":")]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text


@pytest.mark.parametrize("headers", [{}, {"x-aviary-resumable": "1"}], ids=["plain", "ids"])
def test_openais_sdk_reads_a_stream_that_has_keep_alives(service, script, kill_worker, headers):
    script.says(text := "Owls hunt at night. " * 40)
    client = openai.OpenAI(base_url=f"{service.url}/v1", api_key=KEY, max_retries=0, default_headers=headers)
    chunks = client.chat.completions.create(model="wren", messages=user("Hi"), stream=True)
    next(chunks)
    kill_worker()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
