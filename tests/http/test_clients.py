"""Real clients, unchanged but for the base URL and the model."""

import asyncio
import json
import subprocess
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.conformance import check_answer
from tests.support.service import eventually
from tests.support.wire import user

QUESTION = {
    "model": SMOL,
    "messages": user("What is the capital of France?"),
    "temperature": 0,
    "max_tokens": 20,
}


class Sighting(pydantic.BaseModel):
    """Report a bird."""

    bird: Literal["owl", "wren"]
    flying: bool


def test_the_sdk_lists_chats_and_streams(service):
    client = service.client()
    assert SMOL in [model.id for model in client.models.list()]
    whole = client.chat.completions.create(**QUESTION).choices[0].message.content
    chunks = client.chat.completions.create(stream=True, **QUESTION)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert "Paris" in whole
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="dodo", prompt="owl")


def test_two_models_answer_side_by_side_through_the_async_sdk(service):
    order = []

    async def ask(client, model, max_tokens):
        async for chunk in await client.completions.create(
            model=model, prompt="owl", max_tokens=max_tokens, stream=True, extra_body={"ignore_eos": True}
        ):
            order.append(chunk.model)

    async def both():
        async with service.client(kind=openai.AsyncOpenAI) as client:
            long = asyncio.create_task(ask(client, "slow", 2000))
            await asyncio.to_thread(eventually, lambda: order)
            await ask(client, SMOL, 40)
            await asyncio.to_thread(eventually, lambda: order[-1] == "slow")
            assert long.cancel()  # It was still running.
            await asyncio.wait([long])

    asyncio.run(both())
    assert SMOL in order


def test_parse_and_the_stream_helpers(service):
    client, body = service.client(), {"model": "tiny", "messages": user("owl"), "response_format": Sighting}
    assert isinstance(client.chat.completions.parse(**body).choices[0].message.parsed, Sighting)
    with client.chat.completions.stream(**body) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Sighting)
    body = {"model": "tiny", "input": "owl", "text_format": Sighting}
    assert isinstance(client.responses.parse(**body).output_parsed, Sighting)
    with client.responses.stream(**body) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Sighting)


def test_langchain_calls_a_tool_and_sends_its_result(service):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=SMOL, base_url=f"{service.url}/v1", api_key="none", temperature=0, max_tokens=60)
    question = HumanMessage("I saw an owl flying.")
    answer = model.bind_tools([Sighting], tool_choice="Sighting").invoke([question])
    [call] = answer.tool_calls
    assert Sighting(**call["args"]).bird in ("owl", "wren")
    turns = [question, answer, ToolMessage("Noted.", tool_call_id=call["id"])]
    assert "".join(chunk.content for chunk in model.stream(turns))


def test_the_printed_curl_line_works(service):
    [line] = [line for line in service.output.splitlines() if "curl" in line]
    printed = subprocess.run(line, shell=True, capture_output=True, check=True, env=service.env).stdout
    check_answer("POST /v1/chat/completions", 200, "application/json", printed)
    assert json.loads(printed)["choices"][0]["message"]["content"]


def test_status_shows_the_models_and_workers(service):
    [worker] = service.report("status")["models"][SMOL]["replicas"][0]["workers"]
    assert set(worker) == {"rank", "pid", "node", "kernels", "weight_bytes"}
    bits = 12.1 if worker["kernels"] in ("avx2", "avx512", "amx") else 16
    assert worker["weight_bytes"] == pytest.approx(134.5e6 * bits / 8, rel=0.01)
    [row] = [
        line.split() for line in service.command("status").splitlines() if SMOL in line and "ready" in line
    ]
    assert {"ready", str(worker["pid"]), worker["kernels"]} <= set(row)
