import json
import re

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.wire import saying, user


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [function("feed", seeds={"type": "integer", "minimum": 1, "maximum": 9}), function("ring")]
FEED = {"type": "function", "function": {"name": "feed"}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "bird", "schema": schema}}


def names_in(message):
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def test_a_bad_schema_is_refused_and_whitespace_is_bounded(api):
    assert (
        api.chat("owl", 400, response_format=schema_format({"type": "feather"}))["error"]["param"]
        == "response_format"
    )
    newline = token_of(api, "\n")
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    [choice] = api.chat(
        "owl", response_format=schema_format(schema), logit_bias={newline: 100}, max_tokens=50
    )["choices"]
    assert json.loads(choice["message"]["content"]) in ({"ok": True}, {"ok": False})
    assert choice["finish_reason"] == "stop"


def token_of(api, text):
    [token] = api.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    return token


def test_json_object(api):
    eager_to_close = {token_of(api, text): 6 for text in '"}]'}
    body = {"response_format": {"type": "json_object"}, "logit_bias": eager_to_close, "n": 16, "seed": 0}
    objects = [json.loads(choice["message"]["content"]) for choice in api.chat("owl", **body)["choices"]]
    assert all(isinstance(each, dict) for each in objects)
    assert any(objects)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-c]{3}-[0-9]{2}"}, r"[a-c]{3}-\d\d"),
        ({"choice": ["wren", 'la"rk\\']}, r'wren|la"rk\\'),
        ({"grammar": 'start: "(" NUMBER ")"\nNUMBER: /[0-9]{1,3}/'}, r"\(\d{1,3}\)"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
    ids=["regex", "choice", "lark", "gbnf", "json"],
)
def test_extensions(api, constraint, pattern):
    for choice in api.complete("owl", structured_outputs=constraint, n=4, max_tokens=30)["choices"]:
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "constraint", [{"regex": "("}, {"grammar": "start: nothing"}, {"regex": "a" * 300_000}]
)
def test_a_bad_constraint_is_refused_by_name(api, constraint):
    [kind] = constraint
    assert (
        api.complete("owl", 400, structured_outputs=constraint)["error"]["param"]
        == f"structured_outputs.{kind}"
    )


def test_streamed_parallel_calls(service, api):
    body = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 500}
    body["temperature"] = 2  # Every allowed token then has a fair chance.
    body["seed"] = next(
        seed for seed in range(200) if names_in(api.message("owl", seed=seed, **body)) == ["feed", "ring"]
    )
    chunks = [chunk["choices"][0] for chunk in api.chunks("owl", **body)]
    deltas = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
    calls = [[delta for delta in deltas if delta["index"] == index] for index in (0, 1)]
    assert [(call[0]["type"], call[0]["function"]["name"]) for call in calls] == [
        ("function", "feed"),
        ("function", "ring"),
    ]
    assert calls[0][0]["id"] != calls[1][0]["id"]
    arguments = [json.loads("".join(delta["function"]["arguments"] for delta in call)) for call in calls]
    assert [list(each) for each in arguments] == [["seeds"], []]
    assert chunks[-1]["finish_reason"] == "tool_calls"

    with service.client().chat.completions.stream(model="tiny", messages=user("owl"), **body) as stream:
        rebuilt = stream.get_final_completion().choices[0].message
    whole = api.message("owl", **body)
    assert rebuilt.content is whole["content"] is None
    assert [call.function.arguments for call in rebuilt.tool_calls] == [
        c["function"]["arguments"] for c in whole["tool_calls"]
    ]


def test_a_call_that_is_cut_is_never_complete(api):
    body = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    whole = api.chat("owl", max_tokens=200, **body)
    assert whole["choices"][0]["finish_reason"] == "tool_calls"
    for limit in range(1, whole["usage"]["completion_tokens"]):
        [choice] = api.chat("owl", max_tokens=limit, **body)["choices"]
        chunks = [chunk["choices"][0] for chunk in api.chunks("owl", max_tokens=limit, **body)]
        assert choice["finish_reason"] == chunks[-1]["finish_reason"] == "length"
        assert not choice["message"]["content"]
        assert not any(chunk["delta"].get("content") for chunk in chunks)


def test_the_second_turn_is_rendered_with_arguments_as_a_mapping(api, tiny):
    ours = api.message("owl", tools=TOOLS, tool_choice=FEED, max_tokens=200)
    [call] = ours["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Fed."}
    mapped = {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"function": {"name": "feed", "arguments": json.loads(call["function"]["arguments"])}}
        ],
    }
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        [*user("owl"), mapped, result], tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    turns = [*user("owl"), ours, result]
    assert ours["content"] is None
    assert api.post("/tokenize", messages=turns, tools=TOOLS)["tokens"] == expected
    assert api.chat(turns, tools=TOOLS, max_tokens=1)["usage"]["prompt_tokens"] == len(expected)


def test_every_form_of_tool_choice(api):
    body = {"tools": TOOLS, "max_tokens": 300, "logit_bias": {6: 100}, "seed": 0}  # The model wants to call.
    only_ring = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ring"}}]}
    assert names_in(api.message("owl", tool_choice=FEED, **body)) == ["feed"]
    assert set(
        names_in(
            api.message("owl", tool_choice={"type": "allowed_tools", "allowed_tools": only_ring}, **body)
        )
    ) == {"ring"}
    assert names_in(api.message("owl", tool_choice="none", **body)) == []
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    assert set(names_in(api.message("owl", **body | {"tools": strict}))) == {"feed"}
    assert api.message("owl", tools=strict, max_tokens=9, logit_bias={50: 100})["content"]
    assert api.chat("owl", 400, tools=TOOLS[1:], tool_choice=FEED)["error"]["param"] == "tool_choice"


def test_a_template_that_knows_no_tools_gets_the_generic_format(api):
    body = {"model": SMOL, "tools": TOOLS, "temperature": 0}
    message = api.message("Feed the owl 4 seeds.", tool_choice=FEED, max_tokens=60, **body)
    assert 1 <= json.loads(message["tool_calls"][0]["function"]["arguments"])["seeds"] <= 9
    turns = [*user("Feed it."), message, {"role": "tool", "tool_call_id": "x", "content": "Fed."}]
    tokens = api.post("/tokenize", model=SMOL, messages=turns, tools=TOOLS)["tokens"]
    prompt = api.post("/detokenize", model=SMOL, tokens=tokens)["prompt"]
    assert all(words in prompt for words in ('"name": "ring"', "<tool_call>", "<tool_response>\nFed."))


def test_a_think_block_is_returned_apart(api):
    body = saying("<think>\nOwls hoot.</think>\n\nHoot.")
    message, deltas = (
        api.message("owl", **body),
        [chunk["choices"][0]["delta"] for chunk in api.chunks("owl", **body)],
    )
    for field, text in (("reasoning_content", "Owls hoot."), ("content", "Hoot.")):
        assert message[field] == "".join(delta.get(field, "") for delta in deltas) == text
