"""GET /v1/models."""

from dataclasses import replace

from fastapi import Response

from aviary.api.call import Call
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.service.backend import ModelCard

router = new_router()


@router.get("/v1/models")
async def list_models(call: CurrentCall) -> Response:
    models = [
        *map(describe, call.models()),
        *(_describe_alias(call, *each) for each in call.aliases().items()),
    ]
    return json_response({"object": "list", "data": models})


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, call: CurrentCall) -> Response:
    if shares := call.aliases().get(model):
        return json_response(_describe_alias(call, model, shares))
    if (card := call.model(model)).is_from_source:  # Only its replica can tell whether it exists.
        await call.backend.tokenize((await call.admit(model)).id, "", False)
    return json_response(describe(card))


def _describe_alias(call: Call, name: str, shares: dict[str, float]) -> Json:
    """Describe an alias by the model that has its largest share."""
    largest = call.backend.models()[max(shares, key=shares.__getitem__)]
    return describe(replace(largest, id=name)) | {"alias_of": shares}


def describe(card: ModelCard) -> Json:
    """Return a model's entry for /v1/models."""
    return {
        "id": card.id,
        "object": "model",
        "created": card.created,
        "owned_by": "aviary",
        "context_length": card.context,
        "max_model_len": card.context,  # vLLM's name, which some clients look for.
        "description": card.description,
        "url": card.url,
        "task": card.task,
        "parent": card.parent,
        "checkpoint": card.config.engine_config.checkpoint,
        "revision": card.revision,
        # What the original Aviary's clients read.
        "permission": [],
        "aviary_metadata": {
            "engine_config": {
                "model_id": card.id,
                "model_url": card.url,
                "model_description": card.description,
                "generation": card.config.engine_config.generation.model_dump(mode="json", exclude_none=True),
            }
        },
    }
