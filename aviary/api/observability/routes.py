"""`/metrics`."""

from fastapi import Response

from aviary.api.mount import Mount
from aviary.api.observability.exposition import CONTENT_TYPE, render
from aviary.api.observability.observed import ObservedBackend
from aviary.api.routing import CurrentCall, new_router
from aviary.config.service import ServiceConfig
from aviary.service.backend import Backend


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    if not isinstance(backend, ObservedBackend):
        return Mount()
    router = new_router()

    @router.get("/metrics", response_class=Response)
    async def metrics(call: CurrentCall) -> Response:
        """The whole service's, in Prometheus's format."""
        totals = await backend.read_totals()
        # A removed model's stay, so that its last counts are scraped.
        models = {model for _, model, _ in totals} | backend.models().keys()
        if call.key and call.key.models is not None:
            models &= set(call.key.models)
        return Response(render(totals, models), media_type=CONTENT_TYPE)

    return Mount(routers=[router])
