"""What /v1/responses keeps, and its kinds of tools."""

import pytest

from tests.agentic.conftest import KEY, KEYS, OTHER_KEY
from tests.support.script import call
from tests.support.service import Service
from tests.support.wire import user


def respond(api, status=200, **body):
    return api.post("/v1/responses", status, **{"input": "Hi"} | body)


def stored_files(service):
    return {path.stem for path in service.folder.glob("data/aviary/responses-v2/resp_*")}


def test_a_conversation_goes_on_from_an_id_or_a_reference_and_only_store_true_is_written(
    service, api, script
):
    script.says("<think>Hm.</think>Hoot.")
    before = stored_files(service)
    first = respond(api, instructions="Only once.")
    second = respond(api, input="More", previous_response_id=first["id"], store=True)
    wanted = script.last_prompt
    assert (
        "Hi<|im_end|><|im_start|>assistant\n<think>Hm.</think>Hoot." in wanted and "Only once" not in wanted
    )
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    unkept = respond(api, input=[*user("Hi"), *references, *user("More")], store=False)
    assert script.last_prompt == wanted and stored_files(service) - before == {second["id"]}
    assert [api.get(f"/v1/responses/{each['id']}") for each in (first, second)] == [first, second]
    assert respond(api, 404, previous_response_id=unkept["id"])["error"]["param"] == "previous_response_id"

    assert api.get(f"/v1/responses/{second['id']}/input_items")["data"][0]["content"][0]["text"] == "More"
    pages = service.client(KEY).responses.input_items.list(second["id"], order="asc", limit=1)
    assert [item.type for item in pages] == ["message", "reasoning", "message", "message"]
    for each in (first, second):
        service.api("wren", OTHER_KEY).get(path := f"/v1/responses/{each['id']}", 404)
        respond(service.api("wren", OTHER_KEY), 404, previous_response_id=each["id"])
        assert service.api("wren", OTHER_KEY).http.delete(path).status_code == 404
        assert api.http.delete(path).json()["deleted"]
        api.get(path, 404)
    assert stored_files(service) == before
    api.get("/v1/responses/..%2Fvotes.sqlite3", 404)


def test_what_was_stored_opens_after_a_restart(tmp_path, script):
    script.says("Hoot.")
    with Service(tmp_path, KEYS).start(script.model(), flags=["--embedded"]) as service:
        api = service.api("wren", KEY)
        response = api.events("/v1/responses", input="Hi", store=True)[-1]["response"]
        chat = api.chunks("Hi", store=True)[0]["id"]
    with Service(tmp_path, KEYS).start(script.model(), flags=["--embedded"]) as service:
        for path in (f"/v1/responses/{response['id']}", f"/v1/chat/completions/{chat}"):
            service.api("wren", OTHER_KEY).get(path, 404)
        api = service.api("wren", KEY)
        assert api.get(f"/v1/responses/{response['id']}") == response
        assert api.get(f"/v1/chat/completions/{chat}")["choices"][0]["message"]["content"] == "Hoot."


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_go_out_and_come_back(api, script, stream):
    inner = {
        "type": "function",
        "name": "feed",
        "output_schema": {},
        "defer_loading": True,
        "allowed_callers": ["direct"],
    }
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "birds", "description": "", "tools": [inner]},
    ]
    script.says(calls := call("patch", input='a "b"\nc') + call("birds.feed", seeds=4))
    body = {"input": "Hi", "tools": tools}
    patch, feed = (api.events("/v1/responses", **body)[-1]["response"] if stream else respond(api, **body))[
        "output"
    ]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", 'a "b"\nc')
    assert (feed["namespace"], feed["name"], feed["arguments"]) == ("birds", "feed", '{"seeds": 4}')
    results = [
        {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "OK"}
        for each in (patch, feed)
    ]
    respond(api, input=[*user("Hi"), patch, feed, *results], tools=tools)
    assert calls in script.last_prompt


def test_a_hosted_tool_is_left_out_unless_it_is_forced(api, script):
    script.says("Hoot.")
    body = {
        "input": "Hi",
        "tools": [{"type": "web_search"}],
        "reasoning": {"summary": "auto"},
        "client_metadata": {},
    }
    answer = api.send("/v1/responses", **body, text={"verbosity": "low"})
    assert answer.headers["x-aviary-ignored"] == "client_metadata, tools:web_search, text.verbosity"
    assert answer.status_code == 200 and "web_search" not in script.last_prompt
    for choice in ({"type": "web_search"}, "required"):
        assert respond(api, 400, **body, tool_choice=choice)["error"]["param"] == "tool_choice"


def test_truncation_leaves_out_the_oldest_turns(api, script):
    script.says("Hoot.")
    turns = [{"role": role, "content": f"<{n}>"} for n in range(30) for role in ("user", "assistant")][:-1]
    body = {"model": "short", "input": turns, "instructions": "Kept.", "max_output_tokens": 10}
    assert respond(api, 400, **body)["error"]["code"] == "context_length_exceeded"
    assert 150 < respond(api, **body, truncation="auto")["usage"]["input_tokens"] <= 190
    assert "Kept.<|im_end|><|im_start|>user" in script.last_prompt and "<29>" in script.last_prompt


def test_a_stream_outlives_its_worker(service, script, kill_worker):
    script.says(f"<think>{'x' * 40}</think>Hoot.")
    with service.client(KEY).responses.stream(model="wren", input="slowly") as stream:
        for _ in range(8):
            next(stream)
        kill_worker()
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_text) == ("x" * 40, "Hoot.")


SHELL_RESULT = [{"stdout": "Done.", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
PATCH = {"type": "update_file", "path": "1.10", "diff": "@@\n-a\n+b"}


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "wanted", "result"),
    [
        ("shell", {"commands": ["ls"]}, "action", {"commands": ["ls"]}, {"output": SHELL_RESULT}),
        (
            "local_shell",
            {"command": ["ls"]},
            "action",
            {"type": "exec", "command": ["ls"]},
            {"output": "Done."},
        ),
        ("apply_patch", PATCH, "operation", PATCH, {"status": "failed", "output": "Done."}),
        ("computer", {"actions": [CLICK]}, "actions", [CLICK], {"output": {"type": "computer_screenshot"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tool_that_the_client_runs_is_a_function_to_the_model(
    api, script, tool, arguments, field, wanted, result
):
    script.says(written := call(tool, **arguments))
    body = {"tools": [{"type": tool}]}
    first = api.events("/v1/responses", input="Hi", **body)[-1]["response"]
    [item] = first["output"]
    given = item[field] if isinstance(wanted, list) else {key: item[field][key] for key in wanted}
    assert (item["type"], item["status"], given) == (f"{tool}_call", "completed", wanted)
    output = {"type": f"{tool}_call_output", "call_id": item["call_id"]} | result
    second = api.send("/v1/responses", input=[output], previous_response_id=first["id"], **body)
    assert "x-aviary-ignored" not in second.headers
    assert f"{written}<|im_end|><|im_start|>tool" in script.last_prompt
    assert tool == "computer" or "Done." in script.last_prompt
    assert len(api.get(f"/v1/responses/{second.json()['id']}/input_items")["data"]) == 3
    assert respond(api, **body, max_output_tokens=len(tool) + 8)["output"] == []


def test_items_add_and_remove_tools_for_all_later_turns(api, script):
    def function(name):
        return {"type": "function", "name": name}

    def offered(previous, *items):
        body = {"previous_response_id": previous, "tools": [function("own")]}
        response = respond(api, input=[*items, *user("Hi")], **body)
        listing = script.last_prompt.partition("<|im_end|>")[0]
        return response["id"], [name for name in ("own", "added", "found") if f'"{name}"' in listing]

    script.says(call("added"))
    last, names = offered(
        None, {"type": "additional_tools", "role": "developer", "tools": [function("added")]}
    )
    assert names == ["own", "added"] and api.get(f"/v1/responses/{last}")["output"][0]["name"] == "added"
    script.says("Hoot.")
    last, names = offered(last, {"type": "tool_search_output", "call_id": "a", "tools": [function("found")]})
    assert names == ["own", "added", "found"]
    last, names = offered(last, {"type": "configuration_update", "tools": {"remove": [function("own")]}})
    assert names == ["added", "found"]
    change = {"type": "configuration_update", "tools": {"replace": [{"reference": function("own")}]}}
    assert offered(last, change | {"reasoning": {"effort": "none"}})[1] == ["own"]
    assert script.last_prompt.endswith("<think></think>")


def test_a_summary_that_is_asked_for_is_the_reasoning(api, script):
    script.says("<think>Hm.</think>Hoot.")
    events = api.events("/v1/responses", input="Hi", reasoning={"summary": "auto"})
    assert [each["delta"] for each in events if each["type"].endswith("summary_text.delta")] == ["Hm."]
    assert events[-1]["response"]["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm."}]


def test_a_compacted_conversation_goes_on_from_its_summary(service, api, script):
    script.says("They like owls.")
    turns = [{"role": "developer", "content": "Be brief."}, *user("Launch on Tuesday.")]
    turns.append({"role": "assistant", "content": "A long answer. " * 20})
    client = service.client(KEY)
    compacted = client.responses.compact(model="wren", input=turns)
    assert "A long answer." in script.last_prompt and "Summarize" in script.last_prompt
    later = [*(item.to_dict() for item in compacted.output), *user("When?")]
    response = respond(api, input=later)
    words = ("Be brief.", "Launch on Tuesday.", "A long answer.", "They like owls.", "When?")
    assert [each in script.last_prompt for each in words] == [True, True, False, True, True]
    counted = client.responses.input_tokens.count(model="wren", input=later)
    assert counted.input_tokens == response["usage"]["input_tokens"] < compacted.usage.input_tokens

    triggered = api.events("/v1/responses", input=[*turns, {"type": "compaction_trigger"}])[-1]["response"]
    assert [item["type"] for item in triggered["output"]] == ["compaction"]
    respond(api, input="When?", previous_response_id=triggered["id"])
    assert [each in script.last_prompt for each in words] == [True, False, False, True, True]
    cut = later[0] | {"encrypted_content": later[0]["encrypted_content"][:-8]}
    assert "cut or changed" in respond(api, 400, input=[cut, *user("When?")])["error"]["message"]
