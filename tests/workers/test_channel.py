import asyncio
import pickle
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from aviary.config.schema import SamplingDefaults
from aviary.deployers.ray.replica.outbox import MERGE_FROM_STREAMS, MERGE_WINDOW_S, Outbox
from aviary.engine.request import Constraint, Conversation, Delta, Job, PromptImage, Request, Sampling
from aviary.errors import Overloaded
from aviary.workers import wire
from aviary.workers.channel import connect, listen
from aviary.workers.messages import Submit, fold, unfold


def test_only_a_caller_with_the_secret_is_heard():
    async def scenario():
        async def echo(channel):
            async for message in channel:
                channel.send(message)

        server, address = await listen("127.0.0.1", echo)
        with pytest.raises(ConnectionError):
            await connect(replace(address, secret=b"wrong"))
        channel = await connect(address)
        channel.send(large := "x" * 5_000_000)
        assert await anext(aiter(channel)) == large
        channel.close()
        server.close()

    asyncio.run(scenario())


def test_a_recorded_handshake_cannot_be_played_again():
    async def scenario():
        heard = []

        async def attend(channel):
            heard.append(channel)

        async def greet(reply=None):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            fresh = address.answer(await reader.readexactly(32))[1]
            writer.write(reply or fresh)
            answer = await reader.read(32)
            writer.close()
            return fresh, answer

        server, address = await listen("127.0.0.1", attend)
        recorded, answer = await greet()
        assert (len(answer), (await greet(recorded))[1], len(heard)) == (32, b"", 1)
        server.close()

    asyncio.run(scenario())


@pytest.mark.parametrize("odd", [1, 10**40, -(2**64), "half \ud83d", float("inf"), b"\xff"])
def test_a_request_arrives_as_it_was_sent(odd):
    chat = Conversation(messages=({"role": "user", "content": "é", "more": [{"odd": odd}]},))
    constraint = Constraint("json", {"maximum": odd}, "schema")
    request = Request(prompts=(chat, "owl", (1, 2)), sampling=SamplingDefaults(seed=3), constraint=constraint)
    assert wire.decode(wire.encode(("ticket", request))) == ("ticket", request)


def test_an_error_keeps_its_kind_and_its_headers():
    error = wire.decode(wire.encode(Overloaded("Full.", param="n", headers={"retry-after": "1"})))
    assert (type(error), str(error), error.param, error.headers) == (
        Overloaded,
        "Full.",
        "n",
        {"retry-after": "1"},
    )


@pytest.mark.parametrize("name", ["os:system", "aviary.workers.wire:encode", "aviary.cli.__main__:app"])
def test_a_message_is_data_and_can_name_no_code(name):
    for payload in (msgspec.msgpack.encode((name, ["true"])), pickle.dumps(print)):
        with pytest.raises(msgspec.DecodeError):
            wire.decode(payload)


def test_the_choices_of_a_prompt_send_its_image_once():
    image = PromptImage(bytes(100_000), b"digest", (range(1, 3),), (1, 2))
    first = Job(prompt=(1, 2, 3), sampling=Sampling(max_tokens=4), images=(image,))
    jobs = {choice: replace(first, choice=choice, generated=(choice,)) for choice in range(1, 9)}
    jobs[9] = replace(first, prompt=(4,), images=(), choice=1)
    payload = wire.encode(Submit("ticket", fold(jobs)))
    assert len(payload) < 110_000 and unfold(wire.decode(payload).jobs) == jobs


def test_under_load_tokens_share_a_message_but_a_first_or_last_one_never_waits(monkeypatch):
    monkeypatch.setattr("aviary.deployers.ray.replica.outbox.time", SimpleNamespace(monotonic=lambda: 1000.0))

    class Recorder(list):
        send = list.append

    async def scenario():
        outbox = Outbox(sent := Recorder())

        def step(token, **delta):
            for stream in range(MERGE_FROM_STREAMS):
                outbox.add(("ticket", stream), Delta([token], **delta), first=token == 0)
            outbox.end_step()
            return [news.deltas[0][1].tokens for news in sent]

        assert [step(token) for token in range(3)] == [[[0]]] * 3
        await asyncio.sleep(2 * MERGE_WINDOW_S)  # The loop runs its timers in order.
        assert step(3, finish="stop") == [[0], [1, 2], [3]]

    asyncio.run(scenario())
