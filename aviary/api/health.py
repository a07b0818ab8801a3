"""Health check routes. They need no API key and wake no model."""

from fastapi.responses import JSONResponse

from aviary.api.routing import CurrentCall, new_router
from aviary.errors import ModelNotFound

router = new_router()


def is_probe(path: str) -> bool:
    """Return whether `path` is a health check route."""
    return path in ("/health", "/v1/health_check") or path.startswith("/health/")


@router.get("/health")
async def service_health(call: CurrentCall) -> JSONResponse:
    """Answer 200 if a model can answer, or all have scaled to zero. Otherwise answer 503."""
    cards = call.backend.models().values()
    # A model scaled to zero counts as healthy only if no other is starting or failing. A remote model in
    # cooldown counts, since taking this service out of rotation would not fix its upstream.
    healthy = any(card.state in ("ready", "resting") for card in cards) or (
        bool(cards) and all(card.healthy for card in cards)
    )
    return JSONResponse({"status": "ok" if healthy else "unavailable"}, 200 if healthy else 503)


@router.get("/v1/health_check")
async def health_check() -> bool:
    """The original Aviary's probe. It says that the router is up, and nothing about the models."""
    return True


@router.get("/health/{model:path}")
async def model_health(model: str, call: CurrentCall) -> JSONResponse:
    """Answer 200 if this model can answer, or has scaled to zero. Otherwise answer 503."""
    if not (card := call.backend.models().get(model)):
        raise ModelNotFound("There is no such model.", param="model")  # Listing the others needs a key.
    return JSONResponse({"status": card.state}, 200 if card.healthy else 503)
