"""Ollama's routes."""

import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version

import numpy as np
from fastapi import Response

from aviary.api.call import Call
from aviary.api.chat_output import Usage, start_chat
from aviary.api.mount import Mount
from aviary.api.ollama import models
from aviary.api.ollama.answers import AnswerWriter, as_answer
from aviary.api.ollama.bodies import (
    ChatBody,
    EmbedBody,
    GenerateBody,
    GenerationBody,
    ModelBody,
    OlderEmbedBody,
    ShowBody,
)
from aviary.api.routing import CurrentCall, new_router
from aviary.api.truncation import note_truncated
from aviary.api.wire.encoding import Json, LazyArray, json_response
from aviary.api.wire.events import EventStream, Framing
from aviary.config.service import ServiceConfig
from aviary.engine.request import Conversation, Request
from aviary.errors import AviaryError, Forbidden, InvalidRequest
from aviary.service.backend import Backend, ModelCard

router = new_router()

_API_VERSION = "0.12.11"  # The release of Ollama whose fields these routes have. Clients compare with it.
_COMMANDS = {
    "POST /api/pull": "`aviary apply --model MODEL`",
    "POST /api/create": "`aviary apply --model Modelfile`",
    "POST /api/blobs/{digest}": "`aviary apply --model Modelfile`",
    "POST /api/copy": "`aviary alias NEW_NAME MODEL`",
    "DELETE /api/delete": "`aviary remove MODEL`",
    "POST /api/push": "`hf upload`, since Aviary publishes no models",
}


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return Ollama's routes and its error format."""
    return Mount(
        routers=[router], render_error=_render_error, reads_body=lambda path: path.startswith("/api/blobs/")
    )


@router.post("/api/chat")
async def ollama_chat(body: ChatBody, call: CurrentCall) -> Response:
    if not body.messages:
        return await _load_or_unload(body, call, is_chat=True)
    return await _generate(body, body.read_request(), call, is_chat=True)


@router.post("/api/generate")
async def ollama_generate(body: GenerateBody, call: CurrentCall) -> Response:
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(body, call, is_chat=False)
    can_chat = call.model(models.our_name(body.model, call)).task != "complete"
    return await _generate(body, body.read_request(can_chat=can_chat), call, is_chat=False)


@router.post("/api/embed")
async def ollama_embed(body: EmbedBody, call: CurrentCall) -> Response:
    began_ns = time.monotonic_ns()
    vectors, tokens = await _embed(body, call)
    embeddings = LazyArray(lambda vector: (vector / (np.linalg.norm(vector) or 1)).tolist(), vectors)
    times = {"total_duration": time.monotonic_ns() - began_ns, "load_duration": 0}
    return json_response({"model": body.model, "embeddings": embeddings, "prompt_eval_count": tokens} | times)


@router.post("/api/embeddings")
async def ollama_older_embed(body: OlderEmbedBody, call: CurrentCall) -> Response:
    same = EmbedBody.model_construct(
        model=body.model, input=body.prompt, options=body.options, keep_alive=body.keep_alive
    )
    vectors, _ = await _embed(same, call)
    return json_response({"embedding": vectors[0].tolist() if vectors else []})


@router.get("/api/tags")
async def ollama_list(call: CurrentCall) -> Response:
    return json_response({"models": list(map(models.describe_listed, models.listed_cards(call)))})


@router.get("/api/ps")
async def ollama_list_loaded(call: CurrentCall) -> Response:
    own = (card for card in call.models() if not (card.parent or card.config.is_remote))
    return json_response({"models": [models.describe_loaded(card) for card in own if card.state == "ready"]})


@router.post("/api/show")
async def ollama_show(body: ShowBody, call: CurrentCall) -> Response:
    if not (name := body.model or body.name):
        raise InvalidRequest("The parameter model is required.", param="model")
    return json_response(models.describe_in_full(call.model(models.our_name(name, call))))


@router.get("/api/version")
async def ollama_version() -> Response:
    return json_response({"version": _API_VERSION, "aviary": version("aviary-serve")})


def _refusing_route(command: str) -> Callable[[], Awaitable[Response]]:
    """Return a handler for /api/pull and the like, which answers 403 and suggests the CLI `command`."""

    async def refuse_change() -> Response:
        raise Forbidden(f"Callers cannot change this service's models. Its operator can use {command}.")

    return refuse_change


for _route, _command in _COMMANDS.items():
    _method, _path = _route.split()
    router.add_api_route(_path, _refusing_route(_command), methods=[_method], include_in_schema=False)


async def _generate(body: GenerationBody, request: Request, call: Call, *, is_chat: bool) -> Response:
    """Run a chat or a completion, and answer with one object or a stream of JSON lines."""
    began_ns, name = time.monotonic_ns(), models.our_name(body.model, call)
    call.wants_ids = False  # Lines of JSON have no ids.
    if isinstance(request.prompts[0], Conversation):
        chat = await start_chat(call, name, request, is_stream=body.stream)
        answer, usage = aiter(chat), chat.usage
    else:
        output = await call.start(name, request, is_stream=body.stream)
        answer, usage = as_answer(output), lambda: Usage.of(output)
    _report_ignored_keep_alive(body, call.model(name), call)
    shown = body.model if call.served == name or name in call.aliases() else call.served
    writer = AnswerWriter(shown, began_ns, is_chat=is_chat)
    if not body.stream:
        return json_response(await writer.whole(answer, usage))
    framing = Framing(_error_body, ping=writer.take_chunk(), is_json_lines=True)
    return EventStream(writer.chunks(answer, usage), framing, call.service.keep_alive_s)


async def _embed(body: EmbedBody, call: Call) -> tuple[list[np.ndarray], int]:
    """Embed the input, and return the vectors and the token count. An empty one only loads the model."""
    if not body.input:
        await _keep_loaded(body, call)
        return [], 0
    output = await call.start(name := models.our_name(body.model, call), body.read_request())
    vectors = [np.frombuffer(whole.embedding, "<f4") for whole in await output.whole()]
    note_truncated(call.headers, output.prepared)
    _report_ignored_keep_alive(body, call.model(name), call)
    return vectors, output.prepared.prompt_tokens


async def _load_or_unload(body: GenerationBody, call: Call, *, is_chat: bool) -> Response:
    """Handle a request with no prompt, which Ollama's clients send to load or unload a model."""
    await _keep_loaded(body, call)
    empty = AnswerWriter(body.model, 0, is_chat=is_chat).take_chunk()
    return json_response(empty | {"done": True, "done_reason": "unload" if body.keep_alive == 0 else "load"})


async def _keep_loaded(body: ModelBody, call: Call) -> None:
    """Check the API key's limits, and load the model. An on-demand one stays loaded for `keep_alive`.

    A remote model is left alone, and so is an unloaded one if `keep_alive` is 0.
    """
    card = await call.admit(models.our_name(body.model, call))
    _report_ignored_keep_alive(body, card, call)
    if not (card.config.is_remote or (body.keep_alive == 0 and card.state == "idle")):
        await call.backend.keep_loaded(card.id, body.keep_alive)


def _report_ignored_keep_alive(body: ModelBody, card: ModelCard, call: Call) -> None:
    """Report `keep_alive` as ignored, unless the model is on demand and allows that duration."""
    config = card.config
    if body.keep_alive is None:
        return
    is_honoured = config.deployment_config.on_demand and body.keep_alive <= config.autoscaling.idle_delay_s
    if not is_honoured:
        call.ignore("keep_alive")


def _error_body(error: AviaryError) -> Json:
    """Return an error in Ollama's format."""
    return {"error": str(error)}


def _render_error(path: str, error: AviaryError) -> Response | None:
    """Return an error response in Ollama's format, or None for another protocol's path."""
    return (
        json_response(_error_body(error), error.status, error.headers) if path.startswith("/api/") else None
    )
