"""Assembles the admin API, and defines its status, audit and shutdown routes."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from aviary.api.admin import accounts, models
from aviary.api.admin.commands import Send
from aviary.api.mount import Mount
from aviary.api.routing import new_router
from aviary.api.wire.encoding import json_response
from aviary.config.base import Amount, Section
from aviary.config.service import ServiceConfig
from aviary.service import control
from aviary.service.backend import Backend

PREFIX = "/admin/v1"
READABLE_PATHS = ("/metrics", "/openapi.json")  # Outside the prefix, an admin credential opens only these.

router = new_router()


class ShutdownBody(Section):
    drain_s: Amount | None = None


@router.get("/status")
async def get_status(send: Send) -> Response:
    """Return what `aviary status --json` prints."""
    return json_response(await send(control.GetStatus()))


@router.get("/audit")
async def read_audit(
    send: Send,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str, Query(pattern=r"^[0-9a-f]{0,24}$")] = "",
) -> Response:
    """Return who changed what, newest first. For older entries, send the last one's id as `after`."""
    entries = await send(control.ReadAudit(limit + 1, after))
    return json_response({"data": entries[:limit], "has_more": len(entries) > limit})


@router.post("/shutdown")
async def shut_down(body: ShutdownBody, send: Send) -> Response:
    """Let requests finish, and stop the service."""
    await send(control.Drain(body.drain_s, then_stop=True))
    return json_response({"stopping": True})


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return the admin API's routes, or none if the service has no admin key."""
    admin = APIRouter(prefix=PREFIX, tags=["admin"])
    for part in (models.router, accounts.router, router):
        admin.include_router(part)
    return Mount(routers=[admin] if service.has_admin_routes else [])
