import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from aviary.engine.request import Delta
from aviary.serving.replica.outbox import MERGE_FROM_STREAMS, MERGE_WINDOW_S, Outbox
from aviary.workers.channel import connect, listen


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


def test_under_load_tokens_share_a_message_but_a_first_or_last_one_never_waits(monkeypatch):
    monkeypatch.setattr("aviary.serving.replica.outbox.time", SimpleNamespace(monotonic=lambda: 1000.0))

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
