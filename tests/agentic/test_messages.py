"""/v1/messages, with Anthropic's SDK."""

import json

import anthropic
import pydantic
import pytest

from tests.agentic.conftest import OTHER_KEY
from tests.support.script import call
from tests.support.wire import user

ASK = {"model": "wren", "max_tokens": 500, "messages": user("Hi")}
FEED = {
    "name": "feed",
    "input_schema": {"type": "object", "properties": {"seeds": {"enum": [4]}}, "required": ["seeds"]},
}


def streamed(claude, **body):
    with claude.messages.stream(**ASK | body) as stream:
        return stream.get_final_message()


def test_thinking_text_and_calls_are_blocks_whole_and_streamed(claude, script):
    script.says(f"<think>Hm.</think>Feeding.{call('feed', seeds=4)}{call('feed', seeds=5)}")
    body = {"tools": [FEED], "thinking": {"type": "enabled", "budget_tokens": 100}}
    for message in (claude.messages.create(**ASK, **body), streamed(claude, **body)):
        thought, text, first, second = message.content
        assert (thought.thinking, text.text, first.input, second.input) == (
            "Hm.",
            "Feeding.",
            {"seeds": 4},
            {"seeds": 5},
        )
        assert message.stop_reason == "tool_use" and first.id != second.id and thought.signature
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Fed."} for each in (first, second)]
    turns = [
        *user("Hi"),
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    claude.messages.create(**ASK | {"messages": turns}, **body)
    assert f"<think>Hm.</think>Feeding.{call('feed', seeds=4)}" in script.last_prompt
    assert script.last_prompt.count("tool\nFed.") == 2


def test_usage_counts_cached_tokens_though_the_billing_block_changes(claude, script):
    script.says("Hoot.")

    def system(number):
        return [
            {"type": "text", "text": t} for t in (f"x-anthropic-billing-header: {number}", "Be an owl. " * 30)
        ]

    count = claude.messages.count_tokens(model="wren", messages=user("Hi"), system=system(0)).input_tokens
    first, second = (streamed(claude, system=system(number)).usage for number in (1, 2))
    assert (first.input_tokens, first.cache_read_input_tokens) == (count, 0)
    assert second.input_tokens + second.cache_read_input_tokens == count and second.input_tokens <= 16


def test_stop_reasons(claude, script):
    script.says("One. Two. Three.")
    stopped = streamed(claude, stop_sequences=["Three", " Two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One.",
        "stop_sequence",
        " Two",
    )
    assert claude.messages.create(**ASK).stop_reason == "end_turn"
    assert claude.messages.create(**ASK | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_a_last_assistant_turn_is_continued(claude, script):
    script.says(" owl.")
    message = claude.messages.create(
        **ASK | {"messages": [*user("Hi"), {"role": "assistant", "content": "An"}]}
    )
    assert message.content[0].text == " owl." and script.last_prompt.endswith("assistant\nAn")


def test_a_forced_tool_and_a_structured_output_come_after_thinking(claude, script):
    class Bird(pydantic.BaseModel):
        name: str

    script.says("<think>Hm.</think>No.")
    forced = claude.messages.create(**ASK, tools=[FEED], tool_choice={"type": "tool", "name": "feed"})
    assert [block.type for block in forced.content] == ["thinking", "tool_use"]
    assert forced.content[1].input == {"seeds": 4}
    script.says('<think>Hm.</think>{"name": "owl"}')
    assert claude.messages.parse(**ASK, output_format=Bird).parsed_output == Bird(name="owl")


def test_thinking_keeps_to_its_budget_and_can_be_turned_off(claude, script):
    script.says("<think>" + "x" * 20 + "y" * 10)
    thought, text = claude.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 11}).content
    assert (thought.thinking, text.text) == ("x" * 10, "x" * 9 + "y" * 10)
    claude.messages.create(**ASK, thinking={"type": "disabled"})
    assert script.last_prompt.endswith("<think></think>")


def test_errors_have_anthropics_shape(claude, api):
    image = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}]
    mistakes = {
        "authentication_error": lambda: claude.with_options(api_key="wrong").messages.create(**ASK),
        "not_found_error": lambda: claude.messages.create(**ASK | {"model": "dodo"}),
        "prompt is too long": lambda: claude.messages.create(**ASK | {"model": "short", "system": "x" * 300}),
        "cannot see images": lambda: claude.messages.create(**ASK | {"messages": user(image)}),
        r"messages\[0\].content\[0\] is of type": lambda: claude.messages.create(
            **ASK | {"messages": user([{"type": "container_upload", "file_id": "a"}])}
        ),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(anthropic.APIStatusError, match=words) as raised:
            mistake()
        assert raised.value.body["type"] == "error"


def test_a_hosted_tool_is_left_out_unless_it_is_forced(api, script):
    script.says("Hoot.")
    body = ASK | {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "context_management": {}}
    assert (
        api.send("/v1/messages", **body).headers["x-aviary-ignored"] == "context_management, tools:web_search"
    )
    assert "web_search" not in script.last_prompt
    assert (
        api.send("/v1/messages", **body, tool_choice={"type": "tool", "name": "web_search"}).status_code
        == 400
    )


def test_a_stream_outlives_its_worker_and_is_pinged_meanwhile(api, script, kill_worker):
    script.says(f"<think>{'x' * 40}</think>{call('feed', seeds=4)}")
    body = ASK | {"messages": user("slowly"), "tools": [FEED]}
    lines = api.lines("/v1/messages", **body)
    begun = [next(lines) for _ in range(10)]
    kill_worker()
    events = [json.loads(line[6:]) for line in [*begun, *lines] if line.startswith("data: ")]
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert "".join(delta.get("thinking", "") for delta in deltas) == "x" * 40
    assert "".join(delta.get("partial_json", "") for delta in deltas) == '{"seeds": 4}'
    assert {"type": "ping"} in events and events[-1] == {"type": "message_stop"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_thread_holds_its_system_tools_and_turns(service, claude, api, script, stream):
    script.says("<think>Hm.</think>Hoot.")
    ask = (
        (lambda **body: streamed(claude, **body))
        if stream
        else lambda **body: claude.messages.create(**ASK | body)
    )
    first = ask(system="Be an owl.", tools=[FEED], extra_body={"thread": {"type": "create"}})
    going_on = {"thread": {"type": "continue", "previous_message_id": first.id}}
    ask(messages=user("More"), extra_body=going_on)
    threaded = script.last_prompt
    turns = [*user("Hi"), {"role": "assistant", "content": first.content}, *user("More")]
    ask(system="Be an owl.", tools=[FEED], messages=turns)
    assert threaded == script.last_prompt and "<think>Hm.</think>Hoot." in threaded
    error = service.api("wren", OTHER_KEY).post("/v1/messages", 404, **ASK, **going_on)["error"]
    assert error["details"] == {"error_code": "thread_not_found"}


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "10"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "view", "path": "a", "view_range": [1, 2]},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
        ("computer_20250124", "computer", {"action": "scroll", "scroll_amount": 3}),
    ],
)
def test_a_tool_that_the_client_runs_is_a_function_to_the_model(api, script, kind, name, arguments):
    script.says(call(name, **arguments))
    body = ASK | {"tools": [{"type": kind, "name": name}], "tool_choice": {"type": "tool", "name": name}}
    answer = api.send("/v1/messages", **body)
    [block] = answer.json()["content"]
    assert (block["name"], block["input"]) == (name, arguments) and "x-aviary-ignored" not in answer.headers


def test_thinking_between_tools_is_thinking_turned_off(api, script):
    script.says("Hoot.")
    api.post("/v1/messages", **ASK, thinking={"type": "between_tools"})
    assert script.last_prompt.endswith("<think></think>")


def test_system_turns_and_summaries_change_what_the_model_sees(api, script):
    script.says("Hoot.")
    ring = {"type": "tool_definition", "definition": {"name": "ring", "input_schema": {"type": "object"}}}
    changes = [
        {"type": "tool_addition", "tool": ring},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "feed"}},
    ]
    turns = [
        *user("Forgotten."),
        {"role": "assistant", "content": [{"type": "compaction", "content": "Summed up."}]},
        {"role": "system", "content": "Cleared.", "clear_at": "next_user_message"},
        *user("Hi"),
        {"role": "system", "content": changes},
        {"role": "system", "content": "Standing.", "clear_at": "next_user_message"},
    ]
    api.post("/v1/messages", **ASK | {"messages": turns, "tools": [FEED]})
    words = ("Forgotten.", "Summed up.", "Cleared.", "Standing.", '"feed"', '"ring"')
    assert [each for each in words if each in script.last_prompt] == ["Summed up.", "Standing.", '"ring"']
