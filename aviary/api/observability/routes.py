"""The /metrics route."""

from fastapi import Response

from aviary.api.mount import Mount
from aviary.api.observability.exposition import CONTENT_TYPE, render
from aviary.api.routing import CurrentCall, new_router
from aviary.config.service import ServiceConfig
from aviary.service.backend import Backend
from aviary.service.metrics import METRICS, WHOLE_SERVICE

_BY_TEAM = {metric.name for metric in METRICS if metric.label == "team"}

router = new_router()


@router.get("/metrics", response_class=Response)
async def metrics(call: CurrentCall) -> Response:
    """Return the whole service's metrics, in Prometheus's format. An API key sees no other team's."""
    totals, key = await call.backend.totals(), call.key
    # A removed model's series stay, so that its last counts are scraped.
    models = {model for _, model, _ in totals if model} | call.backend.models().keys()
    if key and key.allowlists:
        models.intersection_update(*key.allowlists)
    else:
        models.add(WHOLE_SERVICE)
    if key:
        totals = {
            (name, model, label): value
            for (name, model, label), value in totals.items()
            if name not in _BY_TEAM or label == key.team
        }
    return Response(render(totals, models), media_type=CONTENT_TYPE)


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return the /metrics route."""
    return Mount(routers=[router])
