"""The admin routes for models and aliases."""

from dataclasses import asdict
from typing import Annotated

from fastapi import Query, Response
from pydantic import BeforeValidator, Field

from aviary.api.admin.commands import Send, as_http_error
from aviary.api.admin.sent_files import check_sent_file
from aviary.api.openai.errors import error_body
from aviary.api.routing import new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.config.base import PositiveAmount, Section
from aviary.config.schema import ModelConfig, ModelId, equal_shares
from aviary.config.service import Label
from aviary.errors import AviaryError, InvalidRequest, ModelNotFound, NotFound
from aviary.service import control
from aviary.service.history import MOST_LINES
from aviary.service.models.models import Applied
from aviary.service.suggestions import unknown_name_message

router = new_router()


class ApplyBody(Section):
    models: Annotated[tuple[ModelConfig, ...], Field(max_length=1000)]
    force: bool = False
    prune: bool = False
    dry_run: bool = False


class RollbackBody(Section):
    name: ModelId


class AliasBody(Section):
    models: Annotated[dict[ModelId, PositiveAmount], BeforeValidator(equal_shares), Field(min_length=1)]


class NewAliasBody(AliasBody):
    name: Label


@router.get("/models")
async def list_models(send: Send) -> Response:
    """List the models, each with its settings, state, replicas and load."""
    return json_response({"data": await send(control.ListModels())})


@router.get("/models/{model_id:path}")
async def get_model(model_id: str, send: Send) -> Response:
    return json_response(await _describe_model(model_id, send))


@router.put("/models/{model_id:path}")
async def put_model(model_id: str, body: ModelConfig, send: Send, force: bool = False) -> Response:
    """Add a model or roll it over, and return when it is ready. The body is its model file."""
    if body.model_id != model_id:
        raise InvalidRequest(f"The path names {model_id!r}, and the file {body.model_id!r}. Make them agree.")
    if not body.enabled:
        raise InvalidRequest(
            "The file has `enabled: false`. To stop the model, send DELETE.", param="enabled"
        )
    applied = await _apply(ApplyBody(models=(body,), force=force), send)
    if applied.errors or applied.unsaved:
        return _respond(applied)
    outcome = {"outcome": applied.outcomes[model_id], "notes": applied.notes}
    return json_response(await _describe_model(model_id, send) | outcome)


@router.delete("/models/{model_id:path}")
async def delete_model(model_id: str, send: Send) -> Response:
    """Let a model's requests finish, and remove it."""
    return _respond(await send(control.RemoveModels((model_id,))))


@router.post("/apply")
async def apply_models(body: ApplyBody, send: Send) -> Response:
    """Apply several model files. `prune` removes the other models, and `dry_run` only returns the plan."""
    return _respond(await _apply(body, send))


@router.post("/rollback")
async def roll_back(body: RollbackBody, send: Send) -> Response:
    """Give a model or an alias what it had before its last change."""
    return _respond(await send(control.RollBack(body.name)))


@router.get("/logs")
async def read_logs(
    model: str, send: Send, limit: Annotated[int, Query(ge=1, le=MOST_LINES)] = 100, after: int = 0
) -> Response:
    """Return a model's latest log lines. To get only newer ones, send `next` back as `after`."""
    mark, lines = await send(control.ReadLogs(model, limit, after))
    return json_response({"data": lines, "next": mark})


@router.get("/aliases")
async def list_aliases(send: Send) -> Response:
    return json_response({"data": await send(control.ListAliases())})


@router.post("/aliases")
async def post_alias(body: NewAliasBody, send: Send) -> Response:
    """Point an alias at a model, or split it over several by weight."""
    await send(control.SetAlias(body.name, body.models))
    return await get_alias(body.name, send)


@router.get("/aliases/{name:path}")
async def get_alias(name: str, send: Send) -> Response:
    aliases = {alias["name"]: alias for alias in await send(control.ListAliases())}
    if name not in aliases:
        raise NotFound(unknown_name_message("alias", name[:200], aliases))
    return json_response(aliases[name])


@router.put("/aliases/{name:path}")
async def put_alias(name: Label, body: AliasBody, send: Send) -> Response:
    """Point an alias at a model, or split it over several by weight."""
    return await post_alias(NewAliasBody(name=name, models=body.models), send)


@router.delete("/aliases/{name:path}")
async def delete_alias(name: str, send: Send) -> Response:
    await send(control.RemoveAlias(name))
    return json_response({"name": name, "deleted": True})


async def _apply(body: ApplyBody, send: Send) -> Applied:
    """Have the service apply the body's enabled model files, and return the outcomes.

    Raise first if an id is repeated, or if a file uses something that --admin-allow does not permit.
    """
    configs = tuple(config for config in body.models if config.enabled)
    names = [name for config in configs for name in config.served_ids]
    if len(set(names)) < len(names):
        raise InvalidRequest("Two models or adapters have the same id. Give each its own.", param="models")
    for config in configs:
        check_sent_file(config, send.settings.admin_allow)
    return await send(
        control.ApplyModels(configs=configs, force=body.force, prune=body.prune, dry_run=body.dry_run)
    )


async def _describe_model(model_id: str, send: Send) -> Json:
    """Return one model's entry in the admin listing, or raise ModelNotFound."""
    models = {model["id"]: model for model in await send(control.ListModels())}
    if model_id not in models:
        raise ModelNotFound(unknown_name_message("model", model_id[:200], models))
    return models[model_id]


def _respond(applied: Applied) -> Response:
    """Return the results of applying model files as JSON, with an error and its status if any failed."""
    try:
        applied.raise_failure()
    except AviaryError as failure:
        error = as_http_error(failure)
        return json_response(asdict(applied) | error_body(error), error.status)
    return json_response(asdict(applied))
