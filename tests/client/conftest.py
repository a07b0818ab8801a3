import asyncio
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from aviary.config.service import ApiKey, digest_key
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving

KEY = "sk-client"


@pytest.fixture(scope="session")
def backend(tiny, other_tiny):
    short = {"generate_kwargs": {"max_tokens": 20, "temperature": 0, "ignore_eos": True}}
    return ThreadBackend(
        model_file(tiny, "birds/wren", generation=short, model_description="Small and loud."),
        model_file(other_tiny, "lark", generation=short),
    )


@pytest.fixture(scope="session")
def url(backend):
    with serving(backend, keys=(ApiKey(digest=digest_key(KEY.encode())),)) as url:
        yield url


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, url):
    for name in (
        "OPENAI_API_BASE",
        "OPENAI_BASE_URL",
        "OPENAI_API_KEY",
        "GPT4_API_KEY",
        "AVIARY_EVALUATOR_KEY",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"AVIARY_URL": url, "AVIARY_TOKEN": KEY, "AVIARY_SILENT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def endless_runs(backend, monkeypatch):
    """Makes each answer stall in place of ending. It is the list of the runs that have not been closed."""
    runs, start = [], backend.start

    async def keep(*arguments):
        runs.append(run := await start(*arguments))
        run.close = lambda close=run.close: (close(), runs.remove(run))
        run.deltas = lambda deltas=run.deltas: stall(deltas())
        return run

    async def stall(deltas):
        async for index, delta in deltas:
            yield index, replace(delta, finish=None)
        await asyncio.Future()

    monkeypatch.setattr(backend, "start", keep)
    return runs


@pytest.fixture
def stranger():
    """Another server. Its `reply` takes a request's body, and returns a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            server.heard.append((self.path, self.headers["authorization"], body))
            status, text = server.reply(body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.heard = f"http://127.0.0.1:{server.server_port}", []
        server.says = lambda text: (200, json.dumps({"choices": [{"message": {"content": text}}]}))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
