"""The admin routes for keys, teams and usage."""

from typing import Annotated

from fastapi import Query, Response

from aviary.api.admin.commands import Send
from aviary.api.openai.usage import UsageQuery, usage_response
from aviary.api.routing import new_router
from aviary.api.wire.encoding import json_response
from aviary.config.key_file import PLACEHOLDER, KeyEntry
from aviary.config.service import Label, Quota, Team, digest_key, new_secret
from aviary.errors import InvalidRequest, NotFound
from aviary.service import control
from aviary.service.suggestions import unknown_name_message

router = new_router()


class KeyBody(KeyEntry):
    name: Label


class EveryonesUsageQuery(UsageQuery):
    key_id: str | None = None
    team: str | None = None


@router.get("/keys")
async def list_keys(send: Send) -> Response:
    """List the keys from every source, revoked ones too, with what each has used this month."""
    return json_response({"data": await send(control.ListKeys())})


@router.post("/keys")
async def add_key(body: KeyBody, send: Send) -> Response:
    """Issue a key. With no `key` or `key_sha256` in the body, one is made, and shown only here."""
    if body.key and PLACEHOLDER.fullmatch(body.key):
        raise InvalidRequest(
            "key looks like a placeholder. Send the key itself, or leave it out.", param="key"
        )
    secret = None if body.key_sha256 else body.key or new_secret()
    digest = digest_key(secret.encode()) if secret else bytes.fromhex(str(body.key_sha256))
    added = await send(control.AddKey(body.with_digest(digest)))
    return json_response({"key": secret} | added, headers={"cache-control": "no-store"})


@router.get("/keys/{name:path}")
async def get_key(name: str, send: Send) -> Response:
    """Return the latest key of this name."""
    keys = {key["name"]: key for key in await send(control.ListKeys()) if key["name"]}
    if name not in keys:
        raise NotFound(unknown_name_message("key named", name[:200], keys))
    return json_response(keys[name])


@router.delete("/keys/{name:path}")
async def revoke_key(name: str, send: Send) -> Response:
    """Refuse a key from now on."""
    await send(control.RevokeKey(name))
    return json_response({"name": name, "deleted": True})


@router.get("/teams")
async def list_teams(send: Send) -> Response:
    return json_response({"data": await send(control.ListTeams())})


@router.post("/teams")
async def add_team(body: Team, send: Send) -> Response:
    """Make a team, whose keys share its models, rate limits and budgets."""
    await send(control.SetTeam(body, must_be_new=True))
    return await get_team(body.name, send)


@router.get("/teams/{name:path}")
async def get_team(name: str, send: Send) -> Response:
    teams = {team["name"]: team for team in await send(control.ListTeams())}
    if name not in teams:
        raise NotFound(unknown_name_message("team", name[:200], teams))
    return json_response(teams[name])


@router.put("/teams/{name:path}")
async def put_team(name: Label, body: Quota, send: Send) -> Response:
    """Make a team, or replace its limits. What it has used this month stays."""
    await send(control.SetTeam(Team(name=name, **body.model_dump(exclude_unset=True))))
    return await get_team(name, send)


@router.delete("/teams/{name:path}")
async def remove_team(name: str, send: Send) -> Response:
    await send(control.RemoveTeam(name))
    return json_response({"name": name, "deleted": True})


@router.get("/usage")
async def read_usage(query: Annotated[EveryonesUsageQuery, Query()], send: Send) -> Response:
    """Return everyone's requests, tokens and cost, by day, key and model."""
    return usage_response(await send(control.ReadUsage(query.as_filter())))
