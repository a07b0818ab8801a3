"""A server on loopback that speaks OpenAI's and Anthropic's protocols, and misbehaves when it is told to."""

import asyncio
import json
import socket
import threading
from collections import defaultdict
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web

WORDS = ["Owls", " hunt", " at", " night", "."]
PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 21, 8, 7  # No estimate comes out as these.
USAGE = {
    "prompt_tokens": PROMPT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
}
DIE, STALL = object(), threading.Event()  # Among a stream's events. STALL is never set.


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def openai_events(words, usage):
    ending = [{"choices": [], "usage": usage}] * bool(usage)
    return [
        chunk(role="assistant"),
        *(chunk(content=word) for word in words),
        chunk("stop"),
        *ending,
        "[DONE]",
    ]


def block_events(index, block, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def message_events(blocks, usage=USAGE, reason="end_turn"):
    counts = _anthropic_usage(usage)
    return [
        {
            "type": "message_start",
            "message": {"content": [], "usage": counts and counts | {"output_tokens": 1}},
        },
        *blocks,
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": counts},
        {"type": "message_stop"},
    ]


def _anthropic_usage(usage):
    cached = usage and usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return usage and {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": usage["completion_tokens"],
    }


def streaming(*events, pause_s=0):
    """Send these events. Bytes go as they are. At a `threading.Event`, send pings until it is set."""

    async def answer(request, body):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            if event is DIE:
                await asyncio.sleep(0.05)
                request.transport.abort()
                break
            if isinstance(event, threading.Event):
                while not event.is_set():
                    await response.write(b": ping\n\n")
                    await asyncio.sleep(0.05)
                continue
            text = event if isinstance(event, str | bytes) else json.dumps(event)
            await response.write(text if isinstance(text, bytes) else f"data: {text}\n\n".encode())
            await asyncio.sleep(pause_s)
        return response

    return answer


def replying(content, status=200, headers=None):
    async def answer(request, body):
        if isinstance(content, str):
            return web.Response(text=content, status=status, headers=headers, content_type="text/html")
        return web.json_response(content, status=status, headers=headers)

    return answer


def refusing(status, message="No.", **headers):
    return replying(
        {"error": {"message": message}}, status, {k.replace("_", "-"): v for k, v in headers.items()}
    )


async def silent(request, body):
    await asyncio.sleep(3600)


async def hanging_up(request, body):
    request.transport.abort()
    return web.Response()


def saying(words=WORDS, usage=USAGE, *, then=None, pause_s=0):
    """Answer in the request's protocol. A stream does `then` after its words, in place of ending."""

    async def answer(request, body):
        is_anthropic, text = request.path.endswith("/messages"), "".join(words)
        if body.get("stream") or then:
            deltas = ({"type": "text_delta", "text": word} for word in words)
            blocks = block_events(0, {"type": "text", "text": ""}, *deltas)
            events = message_events(blocks, usage) if is_anthropic else openai_events(words, usage)
            cut = events[: len(words) + 1 + is_anthropic] + list(then) if then else events
            return await streaming(*cut, pause_s=pause_s)(request, body)
        await asyncio.sleep(pause_s)
        if is_anthropic:
            content = [{"type": "text", "text": text}]
            return web.json_response(
                {"content": content, "stop_reason": "end_turn", "usage": _anthropic_usage(usage)}
            )
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return web.json_response({"id": "1", "model": body["model"], "choices": [choice], "usage": usage})

    return answer


class Upstream:
    """`scripts` has what it does for each model, and `seen` the requests for each."""

    def __init__(self):
        self.scripts, self.seen = defaultdict(saying), defaultdict(list)
        self.unfinished = 0

    @asynccontextmanager
    async def listening(self):
        application = web.Application(client_max_size=1 << 26)
        application.router.add_post("/{path:.*}", self._answer)
        runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await web.SockSite(runner, listener, backlog=2048).start()
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _answer(self, request):
        body = await request.json()
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.seen[body["model"]].append(Seen(request.path, headers, body))
        self.unfinished += 1
        try:
            return await self.scripts[body["model"]](request, body)
        finally:
            self.unfinished -= 1


def remote_file(url, name, protocol="openai", /, engine=None, top=None, **remote):
    """Return the model file for a model of the server at `url`."""
    section = {"url": url + "/v1" * (protocol == "openai"), "protocol": protocol} | remote
    return {"engine_config": {"model_id": name, "remote": section} | (engine or {})} | (top or {})
