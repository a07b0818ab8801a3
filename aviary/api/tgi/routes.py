"""TGI's routes, under /tgi/{model}, and at the root for a service with one model."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from aviary.api.mount import Mount
from aviary.api.openai import chat, completions
from aviary.api.openai.fields import MAX_JOBS
from aviary.api.routing import CurrentCall, new_router
from aviary.api.single_model import only_model, refuse_remote
from aviary.api.tgi import generate, openai_routes
from aviary.api.tgi.body import MAX_BEST_OF, MAX_STOPS, GenerateBody
from aviary.api.tgi.errors import error_response
from aviary.api.wire.encoding import Json, LazyArray, json_response
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError, InvalidRequest, ModelNotFound
from aviary.service.backend import Backend, ModelCard

MAX_TOKENIZED_BYTES = 1_000_000  # The answer is up to sixty times as large.

_BASE = "/tgi/{model:path}"
_AT_ROOT = ("/", "/generate", "/generate_stream", "/info", "/ping")  # /health and /tokenize are taken.


async def _chosen_model(request: Request, call: CurrentCall) -> ModelCard:
    """Return the model that the URL names, or else the service's only one."""
    if "model" in request.path_params:
        return call.model(request.path_params["model"])
    return only_model(call, "in the base URL, as /tgi/ID")


ChosenModel = Annotated[ModelCard, Depends(_chosen_model)]


async def generate_either_way(body: GenerateBody, card: ChosenModel, call: CurrentCall) -> Response:
    """Answer as `/generate` does, in a list of one, or with `stream` as `/generate_stream` does."""
    if body.stream:
        return await generate.stream(call, card, body, full_text=True)
    return json_response([await generate.whole(call, card, body, full_text=True)])


async def generate_whole(body: GenerateBody, card: ChosenModel, call: CurrentCall) -> Response:
    """Return `generated_text`, and `details` if they are asked for."""
    return json_response(await generate.whole(call, card, body, full_text=False))


async def generate_stream(body: GenerateBody, card: ChosenModel, call: CurrentCall) -> Response:
    """Send an event for each token. The last has `generated_text` and `details`."""
    return await generate.stream(call, card, body, full_text=False)


async def tokenize(body: GenerateBody, card: ChosenModel, call: CurrentCall) -> Response:
    """Return each token's `id` and `text`, and its `start` and `stop` in characters."""
    if len(body.inputs.encode()) > MAX_TOKENIZED_BYTES:
        raise InvalidRequest(f"At most {MAX_TOKENIZED_BYTES:,} bytes can be tokenized at once.")
    await call.admit(card.id)
    refuse_remote(card)
    spans = (await call.backend.locate_tokens(card.id, body.inputs))[-(body.parameters.truncate or 0) :]

    def describe(span: tuple[int, int, int]) -> Json:
        """Return TGI's object for a token, given its id and its offsets in the input."""
        token, start, stop = span
        return {"id": token, "text": body.inputs[start:stop], "start": start, "stop": stop}

    return json_response(LazyArray(describe, spans))


async def info(card: ChosenModel) -> Response:
    """Return the model's limits."""
    settings = card.config.deployment_config
    return json_response(
        {
            "model_id": card.id,
            "model_sha": None,
            "model_pipeline_tag": "feature-extraction" if card.task == "embed" else "text-generation",
            "max_concurrent_requests": settings.max_ongoing_requests + settings.max_queued_requests,
            "max_best_of": MAX_BEST_OF,
            "max_stop_sequences": MAX_STOPS,
            "max_input_tokens": card.max_input,
            "max_total_tokens": card.context,
            "validation_workers": 1,
            "max_client_batch_size": MAX_JOBS,
            "router": "aviary",
            "version": version("aviary-serve"),
            "sha": None,
            "docker_label": None,
        }
    )


async def health(request: Request, call: CurrentCall) -> Response:
    """Answer 200 if the model can answer, or has scaled to zero. Otherwise answer 503."""
    name = request.path_params.get("model")
    cards = [card for card in call.models() if name in (None, card.id, card.id.replace("/", "--"))]
    if name is not None and not cards:
        raise ModelNotFound("There is no such model.")  # Listing the others needs a key.
    if any(card.healthy for card in cards):
        return Response()
    return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)


def _router() -> APIRouter:
    """Return TGI's routes under each model's base URL, and some of them at the root too."""
    router = new_router()
    # The path takes any model id, so the base URL itself comes last.
    for method, path, handler in (
        ("POST", "/generate", generate_whole),
        ("POST", "/generate_stream", generate_stream),
        ("POST", "/tokenize", tokenize),
        ("POST", openai_routes.CHAT, chat.create_chat_completion),
        ("POST", openai_routes.COMPLETIONS, completions.create_completion),
        ("GET", "/v1/models", openai_routes.list_models),
        ("GET", "/info", info),
        ("GET", "/health", health),
        ("GET", "/ping", health),
        ("GET", "/", health),
        ("GET", "", health),
        ("POST", "/", generate_either_way),
        ("POST", "", generate_either_way),
    ):
        options: dict[str, Any] = {"endpoint": handler, "methods": [method]}
        router.add_api_route(
            _BASE + path,
            dependencies=[Depends(openai_routes.translate_body)],
            include_in_schema=path not in ("", "/v1/models", *openai_routes.PATHS),
            **options,
        )
        if path in _AT_ROOT and (method, path) != ("GET", "/"):
            router.add_api_route(path, include_in_schema=False, **options)
    return router


def _is_probe(path: str) -> bool:
    """Return whether `path` is one of TGI's health checks, which need no key."""
    return path == "/ping" or (path.startswith("/tgi/") and path.endswith(("/health", "/ping")))


def _render_error(path: str, error: AviaryError) -> Response | None:
    """Return an error response in TGI's format, or None for another protocol's path."""
    is_ours = path in _AT_ROOT or (path.startswith("/tgi/") and not path.endswith(openai_routes.PATHS))
    return error_response(error) if is_ours else None


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return TGI's routes, its health checks and its error format."""
    return Mount(routers=[_router()], is_open=_is_probe, render_error=_render_error)
