"""SmolLM3-3B, unscripted, reasons and uses a tool through each protocol. `make test-tool-loop` runs it."""

import json

import anthropic
import pytest

from tests.support.checkpoints import download
from tests.support.engines import model_file
from tests.support.service import Service
from tests.support.wire import user

pytestmark = pytest.mark.timeout(3000)

QUESTION = "How many degrees is it in Oslo right now?"
ABOUT = {"name": "get_temperature", "description": "Get a city's present temperature, in degrees Celsius."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
LENGTH = 1500


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    greedy = {"generate_kwargs": {"temperature": 0}}
    model = model_file(
        download("HuggingFaceTB/SmolLM3-3B"),
        "smol",
        generation=greedy,
        policy={"max_total_tokens": 4096, "max_batch_total_tokens": 4096},
    )
    with Service(tmp_path_factory.mktemp("service")) as service:
        yield service.start(model, flags=["--embedded"])


def temperature(arguments):
    assert "Oslo" in arguments["city"]
    return "17"


def test_chat(service):
    create = service.client().with_options(timeout=1500).chat.completions.create
    asked = {"model": "smol", "max_tokens": LENGTH, "reasoning_effort": "high"}
    asked["tools"] = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
    first = create(messages=user(QUESTION), **asked).choices[0].message
    [call] = first.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": temperature(json.loads(call.function.arguments)),
    }
    [last] = create(messages=[*user(QUESTION), first, result], **asked).choices
    assert first.reasoning_content and last.finish_reason == "stop" and "17" in last.message.content


def test_responses(service):
    create = service.client().with_options(timeout=1500).responses.create
    asked = {"model": "smol", "max_output_tokens": LENGTH, "reasoning": {"effort": "high"}}
    asked["tools"] = [{"type": "function", "parameters": SCHEMA} | ABOUT]
    first = create(input=QUESTION, **asked)
    thought, *_, call = first.output
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": temperature(json.loads(call.arguments)),
    }
    last = create(input=[result], previous_response_id=first.id, **asked)
    assert thought.type == "reasoning" and last.status == "completed" and "17" in last.output_text


def test_messages(service):
    create = anthropic.Anthropic(base_url=service.url, api_key="none", timeout=1500).messages.create
    asked = {"model": "smol", "max_tokens": LENGTH, "thinking": {"type": "adaptive"}}
    asked["tools"] = [ABOUT | {"input_schema": SCHEMA}]
    first = create(messages=user(QUESTION), **asked)
    thought, *_, call = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": temperature(call.input)}
    last = create(
        messages=[*user(QUESTION), {"role": "assistant", "content": first.content}, *user([result])], **asked
    )
    assert thought.type == "thinking" and last.stop_reason == "end_turn" and "17" in last.content[-1].text
