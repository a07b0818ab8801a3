import json

import pytest

from tests.support.wire import saying, user

FEED = {
    "type": "function",
    "name": "feed",
    "parameters": {"properties": {"seeds": {"enum": [4]}}, "required": ["seeds"]},
}


def respond(api, status=200, **body):
    return api.post("/v1/responses", status, **{"input": "owl"} | body)


def test_it_is_a_chat_with_instructions(api):
    response = respond(api, instructions="Be brief", seed=1, max_output_tokens=8, ignore_eos=True)
    chat = api.chat(
        [{"role": "system", "content": "Be brief"}, *user("owl")], seed=1, max_tokens=8, ignore_eos=True
    )
    assert response["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert response["usage"]["total_tokens"] == chat["usage"]["total_tokens"]


def test_the_stream_has_every_event_in_order(api):
    events = api.events("/v1/responses", input="owl", top_logprobs=2, **saying("<think>Hm.</think>Hoot."))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [
        event["type"].removeprefix("response.") for event in events if not event["type"].endswith(".delta")
    ]

    def item(text):
        return [
            "output_item.added",
            "content_part.added",
            f"{text}.done",
            "content_part.done",
            "output_item.done",
        ]

    assert kinds == ["created", "in_progress", *item("reasoning_text"), *item("output_text"), "completed"]
    assert (
        "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        == "Hoot."
    )
    assert [item["content"][0]["text"] for item in events[-1]["response"]["output"]] == ["Hm.", "Hoot."]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_and_its_result(api, stream):
    body = {"tools": [FEED], "tool_choice": {"type": "function", "name": "feed"}}
    response = (
        api.events("/v1/responses", input="owl", **body)[-1]["response"] if stream else respond(api, **body)
    )
    [call] = response["output"]
    assert (call["type"], call["name"], json.loads(call["arguments"])) == (
        "function_call",
        "feed",
        {"seeds": 4},
    )
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Fed."}
    second = respond(api, input=[*user("owl"), call, result], tools=[FEED], max_output_tokens=1)
    assert second["usage"]["input_tokens"] > response["usage"]["input_tokens"]


def test_structured_output(api):
    response = respond(
        api, text={"format": {"type": "json_schema", "name": "x", "schema": {"enum": ["wren"]}}}
    )
    assert (response["status"], response["output"][0]["content"][0]["text"]) == ("completed", '"wren"')
