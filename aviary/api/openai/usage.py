"""GET /v1/usage: the caller's own."""

from datetime import date

from fastapi import Response

from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import json_response
from aviary.service.usage import today

router = new_router()


@router.get("/v1/usage")
async def own_usage(call: CurrentCall, since: date | None = None, until: date | None = None) -> Response:
    key = call.key
    rows = await call.backend.usage(
        key.tenant if key else "", str(since or f"{today()[:7]}-01"), str(until or today())
    )
    limits = {"tokens_per_month": key and key.tokens_per_month, "expires": key and key.expires}
    return json_response({"object": "list", "data": rows} | limits, headers={"cache-control": "no-store"})
