"""What reaches an upstream of each protocol, and what its answers become in each of ours."""

import base64
import json

import anthropic
import numpy as np
import pytest

from tests.gateway.conftest import PROTOCOLS, UPSTREAM_KEY
from tests.service.conftest import KEY
from tests.support import upstream as scripts
from tests.support.seeing import data_url, picture, saved
from tests.support.upstream import (
    WORDS,
    block_events,
    chunk,
    message_events,
    refusing,
    replying,
    saying,
    streaming,
)
from tests.support.wire import user

CHAT = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "maps.find")
]


def claude(gateway):
    return anthropic.Anthropic(base_url=gateway.service.url, api_key=KEY, max_retries=0)


def strict(words, is_wrong):
    """Refuse the bodies that a provider would, in its words, and answer the others."""
    return lambda request, body: (refusing(400, words) if is_wrong(body) else saying())(request, body)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_upstream_gets_its_own_key_and_nothing_of_the_callers(gateway, protocol):
    api = gateway.add(None, protocol, headers={"X-Title": "Aviary"})
    own = {"x-api-key": KEY, "cookie": "a=b", "x-request-id": "mine"}
    answer = api.http.post(
        CHAT, json={"model": api.model, "messages": user("Hi"), "user": "ann"}, headers=own
    )
    assert answer.json()["model"] == api.model and answer.json()["usage"]["total_tokens"] == 28
    [seen] = gateway.seen(api)
    assert seen.headers["authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert seen.headers.get("x-api-key") == (UPSTREAM_KEY if protocol == "anthropic" else None)
    assert seen.headers["x-title"] == "Aviary" and not any(
        each in str(seen) for each in (KEY, "a=b", "mine", "ann")
    )


def test_only_what_a_request_or_the_file_sets_is_sent(gateway):
    generation = {
        "generate_kwargs": {"temperature": 0.3, "top_p": 0.5},
        "default_system_message": "Be brief.",
    }
    api = gateway.add(engine={"generation": generation}, extra_body={"tier": "flex", "seed": None})
    api.chat("Hi", top_p=0.9, top_k=4, seed=1, stop="\n", max_completion_tokens=9)
    assert gateway.sent(api) == {
        "model": api.model,
        "messages": [{"role": "system", "content": "Be brief."}, *user("Hi")],
        "max_tokens": 9,
        "temperature": 0.3,
        "top_p": 0.9,
        "top_k": 4,
        "stop": ["\n"],
        "tier": "flex",
    }


def test_what_anthropics_protocol_lacks_is_refused_by_name_unless_the_file_drops_it(gateway):
    api, dropping = gateway.add(None, "anthropic"), gateway.add(None, "anthropic", drop_params=True)
    for name, value in {
        "seed": 1,
        "n": 2,
        "logprobs": True,
        "frequency_penalty": 1,
        "guided_regex": "a",
    }.items():
        assert api.chat("Hi", 400, **{name: value})["error"]["param"] == name
    assert api.chat("Hi", frequency_penalty=0, top_p=1) and len(gateway.seen(api)) == 1
    assert "only chat" in api.complete("Hi", 400)["error"]["message"]
    assert dropping.send(CHAT, messages=user("Hi"), seed=1).headers["x-aviary-ignored"] == "seed"


def test_a_server_that_refuses_an_optional_field_gets_the_request_without_it_from_then_on(gateway):
    def refuse(request, body):
        reasons = {
            "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            "reasoning_effort": "Unrecognized request argument supplied: reasoning_effort",
            "stream_options": "Extra inputs are not permitted: stream_options",
        }
        reason = next((words for name, words in reasons.items() if name in body), None)
        return (refusing(400, reason) if reason else saying())(request, body)

    api, body = gateway.add(refuse), {"messages": user("Hi"), "max_tokens": 9, "reasoning_effort": "low"}
    for _ in range(3):
        answer = api.send(CHAT, **body, stream=True)
        assert answer.headers["x-aviary-ignored"] == "reasoning_effort" and "night" in answer.text
    gateway.seen(api).clear()
    api.send(CHAT, **body, stream=True)
    assert [each.body["max_completion_tokens"] for each in gateway.seen(api)] == [9]


def call_chunk(index, arguments="", name=None, call_id=None):
    return chunk(
        tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]
    )


OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
CALL_STYLES = {
    "in turn": [call_chunk(0, "", "weather", "a"), call_chunk(0, OSLO), call_chunk(1, ROME, "weather", "b")],
    "interleaved": [
        *(call_chunk(0, OSLO[:5], "weather", "a"), call_chunk(1, ROME[:5], "weather", "b")),
        *(call_chunk(0, OSLO[5:]), call_chunk(1, ROME[5:])),
    ],
    "one index": [call_chunk(0, OSLO, "weather", "a"), call_chunk(0, ROME, "weather", "b")],
    "no index": [call_chunk(None, OSLO, "weather", "a"), call_chunk(None, ROME, "weather", "b")],
    "objects, no ids": [call_chunk(at, json.loads(each), "weather") for at, each in enumerate([OSLO, ROME])],
}


@pytest.mark.parametrize("style", CALL_STYLES)
def test_calls_come_out_in_order_however_they_were_streamed(gateway, style):
    api = gateway.add(streaming(chunk(reasoning="Hm."), *CALL_STYLES[style], chunk("stop"), "[DONE]"))
    tools = [{"name": "weather", "input_schema": CITY}]
    with claude(gateway).messages.stream(
        model=api.model, max_tokens=50, messages=user("Hi"), tools=tools
    ) as stream:
        message = stream.get_final_message()
    thought, *calls = message.content
    assert (thought.thinking, message.stop_reason) == ("Hm.", "tool_use")
    assert [call.input["city"] for call in calls] == ["Oslo", "Rome"] and calls[0].id != calls[1].id


def test_a_stream_is_read_wherever_its_packets_end(gateway):
    events = scripts.openai_events(["Ugglor ", "🦉"], scripts.USAGE)
    texts = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in events)
    content = "".join(f"event: x\r\ndata:{text}\r\n\r\n" for text in texts).encode()
    api = gateway.add(streaming(*(content[at : at + 7] for at in range(0, len(content), 7)), pause_s=0.001))
    assert api.message("Hi")["content"] == "Ugglor 🦉"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_names_and_ids_are_made_fit_for_providers_and_restored(gateway, protocol):
    def call_the_second(request, body):
        name = body["tools"][1].get("function", body["tools"][1])["name"]
        assert name.replace("_", "").isalnum()
        use = block_events(0, {"type": "tool_use", "id": "a", "name": name, "input": {}})
        events = [call_chunk(0, "", name, "a"), chunk("tool_calls")]
        return streaming(*(events if protocol == "openai" else message_events(use, reason="tool_use")))(
            request, body
        )

    api, odd = gateway.add(call_the_second, protocol), "functions.maps.find:0"
    made = {
        "role": "assistant",
        "tool_calls": [{"id": odd, "function": {"name": "maps.find", "arguments": OSLO}}],
    }
    history = [*user("Hi"), made, {"role": "tool", "tool_call_id": odd, "content": "North."}]
    choice = api.chat(history, tools=TOOLS, tool_choice=TOOLS[1], parallel_tool_calls=False)["choices"][0]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "maps.find", "arguments": "{}"}
    assert choice["finish_reason"] == "tool_calls" and "maps.find" not in json.dumps(gateway.sent(api))
    assert "maps_find" in json.dumps(gateway.sent(api)["tool_choice"])


def test_a_call_to_a_tool_that_was_not_listed_is_passed_on(gateway):
    api = gateway.add(streaming(call_chunk(0, "{}", "invented", "a"), chunk("tool_calls")))
    assert api.post("/v1/responses", input="Hi")["output"][0]["name"] == "invented"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_images_go_with_their_type_even_from_a_tools_result(gateway, protocol):
    api, content = gateway.add(None, protocol), saved(picture(0), "JPEG")
    encoded = base64.b64encode(content).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    turns = [
        *user([image, {"type": "text", "text": "And?"}]),
        {"role": "assistant", "content": [use]},
        *user([result]),
    ]
    claude(gateway).messages.create(model=api.model, max_tokens=9, messages=turns)
    sent = gateway.sent(api)["messages"]
    assert json.dumps(sent).count("image/jpeg") == json.dumps(sent).count(encoded) == 2
    roles = ["user", "assistant", *["tool"] * (protocol == "openai"), "user"]
    assert [message["role"] for message in sent] == roles and sent[0]["content"][1]["text"] == "And?"
    for url, words in {data_url(b"BM"): "PNG", "http://127.0.0.1:9/a.png": "--image-host"}.items():
        assert (
            words
            in api.chat(user([{"type": "image_url", "image_url": {"url": url}}]), 400)["error"]["message"]
        )


THOUGHTS = [
    *block_events(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Ask."},
        {"type": "signature_delta", "signature": "c2lnbmVk"},
    ),
    *block_events(1, {"type": "redacted_thinking", "data": "aGlkZGVu"}),
    *block_events(
        2, {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}, {"partial_json": OSLO}
    ),
]
AS_SIGNED = [
    {"type": "thinking", "thinking": "Ask.", "signature": "c2lnbmVk"},
    {"type": "redacted_thinking", "data": "aGlkZGVu"},
    {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
]


def test_signed_thoughts_go_back_as_they_came(gateway):
    api = gateway.add(streaming(*message_events(THOUGHTS, reason="tool_use")), "anthropic")
    said = api.post("/v1/messages", messages=user("Hi"), thinking={"type": "enabled", "budget_tokens": 2000})
    assert gateway.sent(api)["thinking"] == {"type": "enabled", "budget_tokens": 2000}
    result = user([{"type": "tool_result", "tool_use_id": "toolu_1", "content": "Cold."}])
    api.post(
        "/v1/messages", messages=[*user("Hi"), {"role": "assistant", "content": said["content"]}, *result]
    )
    assert gateway.sent(api)["messages"][1]["content"] == AS_SIGNED

    items = api.post("/v1/responses", input="Hi", reasoning={"effort": "high"})["output"]
    assert gateway.sent(api)["output_config"] == {"effort": "high"}
    output = {"type": "function_call_output", "call_id": "toolu_1", "output": "Cold."}
    api.post("/v1/responses", input=[*user("Hi"), *items, output])
    assert gateway.sent(api)["messages"][1]["content"] == AS_SIGNED
    assert gateway.sent(api)["cache_control"] == {"type": "ephemeral"}


def test_thoughts_with_no_signature_are_left_out_for_a_server_that_checks(gateway):
    api = gateway.add(
        strict("Invalid `signature` in `thinking` block", lambda body: "Hm." in str(body)), "anthropic"
    )
    history = [
        *user("Hi"),
        {"role": "assistant", "content": "Yes?", "reasoning_content": "Hm."},
        *user("Owls?"),
    ]
    assert api.message(history, reasoning_effort="low")["content"] == "".join(WORDS)
    assert gateway.sent(api)["thinking"] == {"type": "adaptive"} and len(gateway.sent(api)["messages"]) == 3


def test_schemas_are_sent_in_each_protocols_form(gateway):
    layout = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY, "strict": True}}
    first, second = (
        gateway.add(),
        gateway.add(
            strict("output_config.format.schema: is open", lambda body: "format" in body["output_config"]),
            "anthropic",
        ),
    )
    first.post(
        "/v1/messages", messages=user("Hi"), output_config={"format": {"type": "json_schema", "schema": CITY}}
    )
    assert gateway.sent(first)["response_format"]["json_schema"]["schema"] == CITY
    assert "is open" in second.chat("Hi", 400, response_format=layout)["error"]["message"]
    assert gateway.sent(second)["output_config"]["format"]["schema"] == CITY
    loose = second.send(CHAT, messages=user("Hi"), response_format={"type": "json_object"})
    assert loose.headers["x-aviary-ignored"] == "response_format" and "JSON" in gateway.sent(second)["system"]


def test_a_filtered_answer_does_not_look_whole(gateway):
    api = gateway.add(streaming(chunk(content="Owls"), chunk("content_filter")))
    assert api.chat("Hi")["choices"][0]["finish_reason"] == "content_filter"
    assert api.post("/v1/messages", messages=user("Hi"))["stop_reason"] == "refusal"
    assert api.post("/v1/responses", input="Hi")["incomplete_details"] == {"reason": "content_filter"}


def test_embeddings_are_read_in_either_encoding_and_in_their_order(gateway):
    packed = base64.b64encode(np.array([3, 4], "<f4").tobytes()).decode()
    data = [{"index": 1, "embedding": packed}, {"index": 0, "embedding": [1, 2.5]}]
    api = gateway.add(replying({"data": data, "usage": {"prompt_tokens": 6, "total_tokens": 6}}))
    answer = api.post("/v1/embeddings", input=["a", "b"], dimensions=2)
    assert [each["embedding"] for each in answer["data"]] == [[1, 2.5], [3, 4]]
    assert answer["usage"]["prompt_tokens"] == 6 and gateway.sent(api)["dimensions"] == 2
    assert "lacks" in api.post("/v1/embeddings", 502, input=["a", "b", "c"])["error"]["message"]


def test_routes_that_need_a_tokenizer_refuse_or_estimate(gateway):
    api = gateway.add()
    counted = api.send("/v1/messages/count_tokens", messages=user("When do owls hunt?"))
    assert counted.json() == {"input_tokens": 9} and "estimate" in counted.headers["x-aviary-warning"]
    assert "tokenizer" in api.post("/tokenize", 400, prompt="Hi")["error"]["message"]
    assert "tokenizer" in api.http.post(f"/tgi/{api.model}/generate", json={"inputs": "Hi"}).text
    assert "cannot rerank" in api.post("/v1/rerank", 400, query="a", documents=["b"])["error"]["message"]
    lines = api.lines(CHAT, {"x-aviary-resumable": "1"}, messages=user("Hi"))
    assert not any(line.startswith("id:") for line in lines) and len(gateway.seen(api)) == 1
