"""Fields that other servers and newer clients send."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest

from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.script import call
from tests.support.wire import Api, user

LOOKAHEAD = {"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}


def tool(name, strict=None, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def chat(api, **body):
    return api.send("/v1/chat/completions", messages=user("Hi"), **body)


def test_an_unknown_field_is_named_in_a_header_and_once_in_the_log(service, api, script):
    script.says("Hoot.")
    for _ in range(2):
        answer = chat(api, new_this_month=1, verbosity="low", **{"a\r\nb: é": 1})
        assert answer.headers["x-aviary-ignored"] == "new_this_month, a%0D%0Ab:%20%C3%A9, verbosity"
    assert service.output.count("new_this_month") == 1


def test_near_misses_and_parameters_that_would_change_the_answer_are_all_named(api):
    error = chat(api, top_p=2, temprature=1, maxTokens=5, bad_words=["x"], audio={"voice": "x"}).json()[
        "error"
    ]
    wanted = (
        "top_p",
        "Did you mean temperature?",
        "Did you mean max_tokens?",
        "bad_words",
        "audio is not supported",
    )
    assert [words for words in wanted if words not in error["message"]] == []


def test_another_servers_parameter_is_ignored_only_where_it_asks_for_nothing(api, script):
    script.says("Hoot.")
    assert chat(api, bad_words=[], use_beam_search=False).status_code == 200
    assert chat(api, enable_thinking=False).json()["error"]["param"] == "enable_thinking"


def test_strict_requests_refuse_any_unknown_field_and_a_plain_model_names_the_effort(tiny):
    with serving(ThreadBackend(model_file(tiny)), strict_requests=True) as url:
        api = Api(url, "tiny")
        assert chat(api, new_this_month=1).json()["error"]["param"] == "new_this_month"
        assert (
            chat(api, reasoning_effort="high", max_tokens=1).headers["x-aviary-ignored"] == "reasoning_effort"
        )
        assert "x-aviary-ignored" not in chat(api, reasoning_effort="none", max_tokens=1).headers
        assert api.complete("a", 400, suffix="b")["error"]["param"] == "suffix"


def test_a_keyword_that_cannot_be_enforced_is_refused_only_by_a_strict_tool(api, script):
    script.says(call("find", name="a.b"))
    loose, strict = tool("find", name=LOOKAHEAD), tool("feed", True, seeds={"type": "integer"})
    for body in ({"tools": [loose, strict]}, {"tools": [loose], "tool_choice": "required"}):
        assert api.message("Hi", **body)["tool_calls"][0]["function"]["arguments"] == '{"name": "a.b"}'
    message = api.chat("Hi", 400, tools=[tool("find", True, name=LOOKAHEAD)])["error"]["message"]
    assert "The tool find is strict" in message and "keyword pattern" in message


class Owl(pydantic.BaseModel):
    kind: Literal["owl"]
    chicks: list["Owl"] = []


class Wren(pydantic.BaseModel):
    kind: Literal["wren"]


Size = enum.Enum("Size", {"SMALL": "small"})
PYTHON_TYPES = [
    *(
        datetime.datetime,
        datetime.date,
        datetime.time,
        datetime.timedelta,
        decimal.Decimal,
        uuid.UUID,
        bytes,
        Any,
    ),
    *(
        pathlib.Path,
        ipaddress.IPv4Address,
        ipaddress.IPv4Network,
        pydantic.AnyUrl,
        pydantic.SecretStr,
        Size,
        Owl,
    ),
    *(set[int], frozenset[str], tuple[int, str], dict[str, int], dict[Size, int], dict[int, str], int | None),
    Annotated[Owl | Wren, pydantic.Field(discriminator="kind")],
    Annotated[float, pydantic.Field(gt=0, multiple_of=0.5)],
    Annotated[dict[str, int], pydantic.Field(min_length=1)],
]
# In the shapes that zod writes.
ZOD_SCHEMAS = [
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
    {
        "type": "object",
        "propertyNames": {"type": "string", "enum": ["a"]},
        "additionalProperties": {},
        "required": ["a"],
    },
    {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"},
    {"type": "string", "format": "cuid", "pattern": r"^[cC][^\s-]{8,}$"},
    {"type": "string", "format": "base64", "contentEncoding": "base64"},
    {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
    {"type": "array", "items": [{"type": "string"}, {"type": "number"}], "minItems": 2, "maxItems": 2},
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {"oneOf": [{"type": "object", "properties": {"a": {"const": n}}} for n in (1, 2)]},
]


def test_what_pydantic_and_zod_write_for_ordinary_types_is_accepted_even_as_strict(api, script):
    script.says("")
    models = [pydantic.create_model("Answer", value=(kind, ...)) for kind in PYTHON_TYPES]
    schemas = [model.model_json_schema() for model in models]
    schemas += [
        {"type": "object", "properties": {"value": each}, "required": ["value"]} for each in ZOD_SCHEMAS
    ]
    for schema in schemas:
        layout = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
        function = {"type": "function", "function": {"name": "a", "parameters": schema, "strict": True}}
        for body in ({"response_format": layout}, {"tools": [function], "tool_choice": "required"}):
            answer = chat(api, max_tokens=12, seed=1, **body)
            assert answer.status_code == 200, (schema, answer.text)


def test_the_model_is_told_the_schema_and_thinks_before_it(api, script):
    script.says("<think>Not JSON.</think>7")
    schema = {
        "name": "a",
        "description": "A count.",
        "schema": {"type": "integer", "description": "Of owls."},
    }
    message = api.message("Hi", response_format={"type": "json_schema", "json_schema": schema})
    assert (message["reasoning_content"], message["content"]) == ("Not JSON.", "7")
    assert "Of owls." in script.last_prompt


def test_tool_choice_none_hides_the_tools(api, script):
    script.says("Hoot.")
    assert api.message("Hi", tools=[tool("feed")], tool_choice="none")["content"] == "Hoot."
    assert "feed" not in script.last_prompt


def test_a_final_message_is_continued(api, script):
    script.says(" owl.")
    turns = [*user("Hi"), {"role": "assistant", "content": "An"}]
    assert api.message(turns, continue_final_message=True, add_generation_prompt=False)["content"] == " owl."
    assert script.last_prompt.endswith("assistant\nAn")


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({}, "Auser Bsystem C"),
        ({"skip_special_tokens": False}, "A<|im_start|>user B<|im_start|>system C"),
        ({"stop": "<|im_start|>system"}, "Auser B"),
        ({"stop": "<|im_start|>"}, "A"),
        ({"stop": " B", "include_stop_str_in_output": True}, "Auser B"),
        ({"guided_choice": ["No"]}, "No"),
        ({"guided_regex": "[0-9]", "logit_bias": {}}, None),
        ({"guided_json": '{"const": 4}'}, "4"),
    ],
    ids=str,
)
def test_special_tokens_stops_and_guides(api, script, body, text):
    script.says("A<|im_start|>user B<|im_start|>system C")
    for answer in (api.text("Hi", max_tokens=99, **body), "".join(api.pieces("Hi", max_tokens=99, **body))):
        assert answer == text if text else answer.isdigit()


def test_prompt_logprobs_are_those_of_echo(api, script):
    script.says("Hoot.")
    echoed = api.complete("An owl", echo=True, logprobs=1, max_tokens=0)["choices"][0]["logprobs"][
        "token_logprobs"
    ]
    first, *scores = api.complete("An owl", prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    tokens = api.post("/tokenize", prompt="An owl")["tokens"]
    assert [
        first,
        *(each[str(token)]["logprob"] for token, each in zip(tokens[1:], scores, strict=True)),
    ] == echoed
    assert all({1, 2} <= {entry["rank"] for entry in each.values()} for each in scores)
    answer = api.chat("Hi", prompt_logprobs=0)
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]


def test_only_requests_with_one_salt_share_a_prefix(api, script):
    script.says("Hoot.")
    usages = [api.chat("Salted. " * 9, cache_salt=salt)["usage"] for salt in "aab"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, True, False]


def test_fill_in_the_middle(api, script):
    script.says("return 1<|fim_prefix|>more")
    assert api.text("def f():", suffix="# end") == "return 1"
    assert script.last_prompt.endswith("<|fim_prefix|>def f():<|fim_suffix|># end<|fim_middle|>")
    body = {"prompt": "def f():", "suffix": "# end", "random_seed": 1}
    assert api.post("/v1/fim/completions", **body)["choices"][0]["message"]["content"] == "return 1"
    chunks = api.events("/v1/fim/completions", **body)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "return 1"


def test_a_chats_custom_tool_takes_free_text(api, script):
    script.says(calls := call("patch", input='a "b"\nc') + call("feed"))
    tools = [{"type": "custom", "custom": {"name": "patch"}}, tool("feed")]
    message = api.message("Hi", tools=tools)
    patch, feed = message["tool_calls"]
    assert (patch["type"], patch["custom"]) == ("custom", {"name": "patch", "input": 'a "b"\nc'})
    assert feed["function"] == {"name": "feed", "arguments": "{}"}
    pieces = [
        each
        for chunk in api.chunks("Hi", tools=tools)
        for each in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert "".join(each["custom"]["input"] for each in pieces if each["index"] == 0) == 'a "b"\nc'
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "OK"} for each in (patch, feed)]
    forced = api.message(
        [*user("Hi"), message, *results],
        tools=tools,
        tool_choice={"type": "custom", "custom": {"name": "patch"}},
    )
    assert calls in script.last_prompt and [each["type"] for each in forced["tool_calls"]] == ["custom"]


def _shape(kind, **properties):
    return {"properties": {"kind": {"const": kind}} | properties, "required": ["kind", *properties]}


_RELEASE, _WEIGHT = _shape("release", value={"type": "string"}), _shape("weight", value={"type": "number"})
_VALUE = {"properties": {"value": {"type": "string"}}}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "kind", "value"),
    [
        ({"oneOf": [_RELEASE, _WEIGHT]}, "release", "1.10"),
        ({"oneOf": [_RELEASE, _WEIGHT]}, "release", "2"),
        ({"type": "object", "anyOf": [_RELEASE, _WEIGHT]}, "weight", 2),
        ({"$ref": "#/$defs/a", "$defs": {"a": _RELEASE}}, "release", "1.10"),
        ({"allOf": [_shape("release"), _VALUE]}, "release", "1.10"),
        (_shape("release") | {"oneOf": [_VALUE]}, "release", "true"),
        (_shape("release", value={"type": ["number", "string"]}), "release", "1.10"),
    ],
)
def test_a_tagged_argument_has_the_type_that_its_branch_of_the_schema_gives(
    api, script, schema, kind, value, strict
):
    tools = [{"type": "function", "function": {"name": "pin", "parameters": schema, "strict": strict}}]
    script.says(call("pin", kind=kind, value=value))
    [made] = api.message("Hi", tools=tools)["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"kind": kind, "value": value}
    if strict:
        script.says(call("pin", kind=kind, value=value, unknown="a"))
        assert "unknown" not in str(api.message("Hi", tools=tools, max_tokens=120)["tool_calls"])


@pytest.mark.parametrize("layout", ["hermes", "qwen3_coder", "pythonic"])
def test_a_random_model_fits_exactly_one_branch_of_a_strict_tool(tiny, layout):
    short = {"type": "string", "maxLength": 2}
    either = [{"required": ["id"]}, {"required": ["name"]}]
    schema = {"type": "object", "properties": {"id": short, "name": short}, "oneOf": either}
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema, "strict": True}}]
    with serving(ThreadBackend(model_file(tiny, generation={"tool_format": layout}))) as url:
        body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "n": 12, "seed": 1}
        choices = Api(url, "tiny").chat("Hi", **body)["choices"]
    made = [json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) for choice in choices]
    assert {tuple(arguments) for arguments in made} <= {("id",), ("name",)}


def test_a_call_that_is_cut_within_a_key_is_not_closed(api, script):
    script.says(call("feed", seeds=4, bird="owl"))
    tools = [tool("feed", seeds={"type": "integer"})]
    for length in range(8, len(api.post("/tokenize", prompt=call("feed", seeds=4))["tokens"]) + 8):
        for made in api.message("Hi", tools=tools, max_tokens=length).get("tool_calls", ()):
            assert not made["function"]["arguments"].endswith("}"), length
