"""POST /tokenize and /detokenize, in vLLM's shape."""

from typing import Annotated

from fastapi import Response
from pydantic import Field, StrictInt
from pydantic_core import to_json

from aviary.api.bodies import Body
from aviary.api.openai.messages import ChatFields, Messages
from aviary.api.routing import CurrentCall, new_router
from aviary.api.single_model import refuse_remote
from aviary.api.wire.encoding import json_response
from aviary.engine.request import MAX_REQUEST_TOKENS, Conversation
from aviary.errors import InvalidRequest

router = new_router()


class TokenizeBody(Body, ChatFields):
    model: str
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None


class DetokenizeBody(Body):
    model: str
    tokens: Annotated[list[StrictInt], Field(max_length=MAX_REQUEST_TOKENS, fail_fast=True)]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, call: CurrentCall) -> Response:
    """Return the tokens of a `prompt` or of `messages`, their `count`, and `max_model_len`."""
    prompt: str | Conversation
    if body.messages and body.prompt is None:
        prompt = body.read_conversation(body.messages)
    elif body.prompt is not None and not body.messages:
        prompt = body.prompt
    else:
        raise InvalidRequest("Send either prompt or messages.", param="prompt")
    card = await call.admit(body.model)
    prompt = prompt if isinstance(prompt, str) else await call.with_images(prompt)
    refuse_remote(card)
    tokens = await call.backend.tokenize(card.id, prompt, body.add_special_tokens)
    # The standard encoder would first make a text of each of millions of tokens.
    answer = to_json({"tokens": tokens, "count": len(tokens), "max_model_len": card.context})
    return Response(answer, media_type="application/json")


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, call: CurrentCall) -> Response:
    """Return the text of `tokens`, as `prompt`."""
    card = await call.admit(body.model)
    refuse_remote(card)
    return json_response({"prompt": await call.backend.detokenize(card.id, tuple(body.tokens))})
