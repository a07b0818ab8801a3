"""The HTTP application over real engines in this process. It starts in a second, as it needs no Ray."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import uvicorn

from aviary.api.app import create_app
from aviary.api.backend import ModelCard
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.engine.footprint import estimate_footprint
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.loading import load_engine
from aviary.workers.engine_loop import EngineLoop
from aviary.workers.messages import Cancel, Submit
from tests.support.service import eventually

_tickets = map(str, count())


class _Model:
    def __init__(self, config):
        folder = Path(config.engine_config.source)
        self.intake, self.runs = InputProcessor(config, folder), {}
        self.engine = load_engine(config, folder, self.intake.tokenizer.vocabulary, threads=1)
        self.loop = EngineLoop(self.engine, self._deliver)
        self.card = ModelCard(
            id=config.model_id,
            created=0,
            context=self.engine.limits.context,
            description=config.engine_config.model_description,
            url=config.engine_config.model_url,
            state="ready",
            healthy=True,
            config=config,
            max_input=self.engine.limits.max_input,
            task=estimate_footprint(config).task,
        )
        threading.Thread(target=self.loop.run, daemon=True).start()

    def _deliver(self, news):
        for (ticket, index), delta in news.deltas:
            if run := self.runs.get(ticket):
                run.loop.call_soon_threadsafe(run.news.put_nowait, (index, delta))


class _Run:
    def __init__(self, model, request):
        self.prepared = model.intake.prepare(request, model.engine.limits)
        self.loop, self.news = asyncio.get_running_loop(), asyncio.Queue()
        self._model, self._ticket = model, next(_tickets)
        model.runs[self._ticket] = self
        model.loop.receive(Submit(self._ticket, dict(enumerate(self.prepared.jobs))))

    async def deltas(self):
        unfinished = len(self.prepared.jobs)
        while unfinished:
            index, delta = await self.news.get()
            if delta.error:
                raise delta.error
            unfinished -= delta.is_last
            yield index, delta

    def close(self):
        self._model.runs.pop(self._ticket, None)
        self._model.loop.receive(Cancel(self._ticket))


class LocalBackend:
    """Takes what `model_file` returns. It has no rate limits."""

    def __init__(self, *files):
        models = [_Model(ModelConfig.model_validate(file)) for file in files]
        self._models = {name: model for model in models for name in model.card.config.served_ids}

    def models(self):
        return {card.id: card for model in self._models.values() for card in model.card.with_adapters()}

    async def status(self):
        loads = {model.card.id: model.loop.load._asdict() for model in self._models.values()}
        return {name: {"state": "ready", "load": load, "replicas": []} for name, load in loads.items()}

    async def start(self, model, request):
        adapter = model if self.models()[model].parent else ""
        return _Run(self._models[model], replace(request, adapter=adapter))

    async def tokenize(self, model, prompt, add_special_tokens):
        return self._models[model].intake.tokenizer.tokenize(prompt, add_special_tokens=add_special_tokens)

    async def locate_tokens(self, model, text):
        return self._models[model].intake.tokenizer.locate(text)

    async def detokenize(self, model, tokens):
        return self._models[model].intake.tokenizer.vocabulary.decode(tokens, keep_special=True)

    async def admit(self, key):
        return {}

    def charge(self, key, tokens):
        pass


@contextmanager
def serving(backend, **settings):
    """Yield the URL. `settings` are a ServiceConfig's."""
    app = create_app(backend, ServiceConfig(**settings))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(60)
        assert not thread.is_alive()
