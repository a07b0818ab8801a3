"""Answers a batch's rows with the routes' own functions, and writes the answers in OpenAI's format."""

import json
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from fastapi import Response

from aviary.api.bodies import Body
from aviary.api.call import Call, RunOutput
from aviary.api.failures import as_known_error
from aviary.api.openai import chat, completions, embeddings
from aviary.api.openai.errors import error_body
from aviary.api.openai.validation import validated
from aviary.api.responses import routes as responses
from aviary.api.responses.body import ResponsesBody
from aviary.api.tasks import rerank
from aviary.api.wire.encoding import Json, read_body
from aviary.engine.request import Request
from aviary.errors import AviaryError, UnsupportedParameter
from aviary.rows.requests import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, RESPONSES, SCORE, Row
from aviary.rows.results import Outcome, error_record

ROUTES: Mapping[str, tuple[type[Body], Callable[[Any, Call], Awaitable[Response]]]] = {
    CHAT: (chat.ChatBody, chat.create_chat_completion),
    COMPLETIONS: (completions.LegacyBody, completions.create_completion),
    EMBEDDINGS: (embeddings.EmbeddingBody, embeddings.create_embeddings),
    RERANK: (rerank.RerankBody, rerank.rerank),
    SCORE: (rerank.ScoreBody, rerank.score),
    RESPONSES: (ResponsesBody, responses.create_response),
}


class Expired(AviaryError):
    code = "batch_expired"


def parse_body(url: str, body: Json) -> Body:
    """Return a row's body, validated for the route at `url`. Raise if it asks for a stream."""
    parsed = validated(ROUTES[url][0], body)
    if getattr(parsed, "stream", False):
        raise UnsupportedParameter("stream is not supported in a batch. Remove it.", param="stream")
    return parsed


class BackgroundCall(Call):
    """The call of a batch's row, whose runs give way to live requests."""

    async def start(self, model: str, request: Request, *, is_stream: bool = False) -> RunOutput:
        """Start a batch's request at background priority, so that live requests go first."""
        return await super().start(model, replace(request, background=True))


async def answer(row: Row, call: Call) -> Outcome:
    """Run one line of a batch through its API route, and return the response body or the error."""
    if row.error:
        return row.error
    call.keeps_answers = False
    try:
        with call.cleanup:
            response = await ROUTES[row.url][1](parse_body(row.url, row.body), call)
        return dict(json.loads(await read_body(response)))
    except Exception as error:
        return as_known_error(error)


def openai_record(row: Row, outcome: Outcome) -> Json:
    """Return a row's line of output in OpenAI's batch format."""
    name = secrets.token_hex(12)
    if isinstance(outcome, AviaryError) and (row.error or not row.url or isinstance(outcome, Expired)):
        response, error = None, error_record(row, outcome)  # It never reached its route.
    else:
        status, body = (
            (outcome.status.value, error_body(outcome))
            if isinstance(outcome, AviaryError)
            else (200, outcome)
        )
        response, error = {"status_code": status, "request_id": f"req_{name}", "body": body}, None
    return {"id": f"batch_req_{name}", "custom_id": row.custom_id, "response": response, "error": error}
