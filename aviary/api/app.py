"""Assembles the HTTP application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from aviary.api import health
from aviary.api.admin import routes as admin
from aviary.api.anthropic import routes as anthropic
from aviary.api.batches import routes as batches
from aviary.api.explorer import routes as explorer
from aviary.api.gate import Gate
from aviary.api.mount import Mount
from aviary.api.observability import routes as observability
from aviary.api.ollama import routes as ollama
from aviary.api.openai import chat, completions, embeddings, fim, models, tokenize, usage
from aviary.api.openai.errors import error_body, error_response, explain_invalid
from aviary.api.openapi import DescribedApp
from aviary.api.responses import routes as responses
from aviary.api.tasks import audio, rerank
from aviary.api.tgi import routes as tgi
from aviary.api.wire.encoding import json_response
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError, InvalidRequest
from aviary.service.backend import Backend


def create_app(backend: Backend, service: ServiceConfig) -> FastAPI:
    """Build the FastAPI app with every protocol's routes, error handlers, auth middleware and CORS."""
    # FastAPI's documentation pages load scripts from a CDN.
    app = DescribedApp(title="Aviary", docs_url=None, redoc_url=None, redirect_slashes=False)
    modules = (completions, chat, fim, embeddings, rerank, audio, tokenize, models, usage, health)
    mounts = [
        Mount(
            routers=[module.router for module in modules],
            is_open=health.is_probe,
            reads_body=audio.PATHS.__contains__,
        )
    ]
    protocols = (responses, anthropic, batches, explorer, observability, tgi, ollama, admin)
    mounts += [routes.mount(backend, service) for routes in protocols]
    for mount in mounts:
        for router in mount.routers:
            app.include_router(router)

    def render(path: str, error: AviaryError) -> Response:
        """Render an error in the format of the protocol that owns `path`, by default OpenAI's."""
        claims = (mount.render_error(path, error) for mount in mounts)
        return next(filter(None, claims), None) or error_response(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        """Answer a request that failed validation, in its protocol's error format."""
        return render(request.scope["path"], explain_invalid(error.errors()))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        """Answer an unknown path or a wrong method, in OpenAI's error format."""
        message = (
            f"{error.detail}: {request.method} {request.scope['path'][:200]}. /openapi.json lists the routes."
        )
        return json_response(error_body(InvalidRequest(message), code=None), error.status_code, error.headers)

    app.add_middleware(Gate, backend=backend, service=service, mounts=mounts, render=render)
    if service.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.cors_origins,
            allow_methods=["GET", "POST", "PUT", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app
