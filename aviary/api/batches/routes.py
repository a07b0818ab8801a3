"""OpenAI's /v1/files and /v1/batches."""

from fastapi import APIRouter

from aviary.api.batches.batches import batch_routes
from aviary.api.batches.files import file_routes
from aviary.api.batches.runner import BatchRunner
from aviary.api.batches.state import State
from aviary.api.mount import Mount
from aviary.config.service import ServiceConfig
from aviary.service.backend import Backend
from aviary.storage.stores import open_store


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    state = State(open_store(service.state_location))
    runner = BatchRunner(state, backend, service)
    routers = [file_routes(state), batch_routes(state, runner.wake), APIRouter(lifespan=runner.lifespan)]
    return Mount(routers=routers, reads_body=_is_not_json, open_file=state.content)


def _is_not_json(path: str) -> bool:
    return path == "/v1/files" or (path.startswith("/v1/batches/") and path.endswith("/cancel"))
