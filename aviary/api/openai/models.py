"""GET /v1/models."""

from fastapi import Response

from aviary.api.backend import ModelCard
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response

router = new_router()


@router.get("/v1/models")
async def list_models(call: CurrentCall) -> Response:
    return json_response({"object": "list", "data": [_describe(card) for card in call.models()]})


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, call: CurrentCall) -> Response:
    return json_response(_describe(call.model(model)))


def _describe(card: ModelCard) -> Json:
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
