"""Streams read through the openai client, and steady load made of them."""

import json
import threading
import time
from collections import defaultdict
from concurrent.futures import wait
from itertools import count
from typing import NamedTuple

from tests.support.faults.sitecustomize import STALLING_PRIORITY
from tests.support.service import eventually
from tests.support.wire import user

# With this delay, so many tokens take over a minute unless they are hurried.
SLOW_STEP_S, LONG = 0.03, 2000


class Streamed(NamedTuple):
    texts: dict  # By choice. Tool calls are spelt out.
    finishes: dict
    usage: tuple
    pause_s: float  # The longest between two chunks.

    def same_answer(self, other):
        return self[:3] == other[:3]


def stream(client, model="tiny", *, prompt="owl", disturb=None, **body):
    """Call `disturb` once ten tokens have come."""
    body = {"seed": 731, "max_tokens": 200, "ignore_eos": True} | body
    texts, finishes, usage, pause_s, last = defaultdict(str), {}, None, 0, None
    chunks = client.chat.completions.create(
        model=model,
        messages=user(prompt),
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body=body,
    )
    for chunk in chunks:
        pause_s, last = max(pause_s, time.monotonic() - (last or time.monotonic())), time.monotonic()
        for choice in chunk.choices:
            calls = [
                (call.function.name or "") + call.function.arguments for call in choice.delta.tool_calls or ()
            ]
            texts[choice.index] += (choice.delta.content or "") + "".join(calls)
            finishes[choice.index] = choice.finish_reason
        usage = None if chunk.choices else (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
        if disturb and chunk.usage.completion_tokens >= 10:
            assert not any(finishes.values())
            disturb()
            disturb = None
    assert disturb is None
    return Streamed(dict(texts), finishes, usage, pause_s)


def read_events(api, path, last_id=None, **body):
    """Return each event but the pings, with its id."""
    events, event_id = [], None
    headers = {"last-event-id": last_id} if last_id else {"x-aviary-resumable": "1"}
    for line in api.lines(path, headers, **body):
        if line.startswith("id: "):
            event_id = line[4:]
        elif line.startswith("data: {") and (event := json.loads(line[6:])).get("type") != "ping":
            events.append((event_id, event))
    return events


def stream_through_failover(client, model, disturb, **body):
    """It cannot end before `disturb` has made it lose its worker, which must be one `with_faults`."""
    return stream(client, model, disturb=disturb, priority=STALLING_PRIORITY, **body)


def hurry_once_draining(command, is_draining, hurry):
    """Keep `LONG` streams slow until `command`, a future, has been seen to wait for them."""
    try:
        eventually(lambda: command.done() or is_draining(), 50)  # The streams cannot end this soon.
        assert not wait([command], 3).done, command.result()
    finally:
        hurry.touch()


class SteadyLoad:
    """Clients that call `ask(number)` over and over, for as long as the `with` block lasts."""

    def __init__(self, ask, clients=3):
        self.answers, self.errors = [], []
        self._ask, self._numbers, self._stopping = ask, count(), threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _run(self):
        while not self._stopping.is_set():
            try:
                self.answers.append(self._ask(next(self._numbers)))
            except Exception as error:
                self.errors.append(error)
                time.sleep(0.1)
