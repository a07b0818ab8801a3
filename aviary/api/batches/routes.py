"""OpenAI's /v1/files and /v1/batches."""

from pathlib import Path

from fastapi import APIRouter

from aviary.api.batches.batches import batch_routes
from aviary.api.batches.files import file_routes
from aviary.api.batches.runner import BatchRunner
from aviary.api.batches.stored_batches import StoredBatches
from aviary.api.batches.stored_files import StoredFiles
from aviary.api.mount import Mount
from aviary.config.service import ServiceConfig
from aviary.service.backend import Backend
from aviary.storage.stores import open_store


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return the file and batch routes, with a runner that works through the queued batches."""
    store = open_store(service.state_location)
    folder = None if service.state_location.startswith("s3://") else Path(service.state_location)
    files, batches = StoredFiles(store, folder), StoredBatches(store)
    runner = BatchRunner(files, batches, backend, service)
    routers = [
        file_routes(files),
        batch_routes(files, batches, runner.wake),
        APIRouter(lifespan=runner.lifespan),
    ]
    return Mount(routers=routers, reads_body=_is_not_json, open_file=files.open)


def _is_not_json(path: str) -> bool:
    """Return whether a POST to `path` has a form or no body, so that middleware must not parse JSON."""
    return path == "/v1/files" or (path.startswith("/v1/batches/") and path.endswith("/cancel"))
