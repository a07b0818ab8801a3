"""OpenAI's routes below a TGI base URL, where TGI differs from OpenAI."""

from typing import Any

from fastapi import Request, Response

from aviary.api.openai import models
from aviary.api.openai.validation import validated
from aviary.api.routing import CurrentCall
from aviary.api.tgi.body import Grammar
from aviary.api.wire.encoding import json_response
from aviary.engine.request import MAX_REQUEST_TOKENS

CHAT, COMPLETIONS = PATHS = ("/v1/chat/completions", "/v1/completions")


async def translate_body(model: str, request: Request, call: CurrentCall) -> None:
    """Rewrite a TGI client's chat or completion body in place, as OpenAI's routes expect it.

    It gets the URL's model, TGI's grammar is converted, and a completion's `max_tokens` defaults to the
    model's limit. Requests to other paths are left alone.
    """
    path, body = request.scope["path"], call.body
    if request.method != "POST" or not path.endswith(PATHS):
        return
    # TGI's clients put any name in the body, or none. Only an adapter's means something.
    adapters = [card.id for card in call.models() if card.parent in (model, model.replace("--", "/"))]
    body["model"] = body["model"] if body.get("model") in adapters else model
    if isinstance(shape := body.get("response_format"), dict) and "value" in shape:
        body["response_format"] = _translate_grammar(validated(Grammar, shape), body)
    if path.endswith(COMPLETIONS) and body.get("max_tokens") is None:
        limit = call.model(body["model"]).config.engine_config.generation.generate_kwargs.max_tokens
        body["max_tokens"] = MAX_REQUEST_TOKENS if limit is None else limit  # The context's end comes sooner.


def _translate_grammar(grammar: Grammar, body: dict[str, Any]) -> dict[str, Any]:
    """Return TGI's grammar as OpenAI's `response_format`. A regex goes into `body` as `guided_regex`."""
    constraint = grammar.constraint("response_format")
    if constraint.kind == "json":
        return {"type": "json_schema", "json_schema": {"schema": constraint.value}}
    body["guided_regex"] = constraint.value
    return {"type": "text"}


async def list_models(model: str, call: CurrentCall) -> Response:
    card = call.model(model)
    cards = [card, *(other for other in call.models() if other.parent == card.id)]
    return json_response({"object": "list", "data": list(map(models.describe, cards))})
