"""A batch's rows: how they are read from OpenAI's format, answered by the routes, and written back."""

import json
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

from fastapi import Response

from aviary.api.batches.journal import Finished, Usage
from aviary.api.batches.lines import Line, json_line
from aviary.api.bodies import Body
from aviary.api.call import Call, RunOutput
from aviary.api.openai import chat, completions, embeddings
from aviary.api.openai.errors import error_body
from aviary.api.openai.validation import validated
from aviary.api.responses import routes as responses
from aviary.api.responses.body import ResponsesBody
from aviary.api.tasks import rerank
from aviary.api.wire.encoding import Json, read_body
from aviary.engine.request import Request
from aviary.errors import AviaryError, InvalidRequest, UnsupportedParameter

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
ROUTES: Mapping[str, tuple[type[Body], Callable[[Any, Call], Awaitable[Response]]]] = {
    CHAT: (chat.ChatBody, chat.create_chat_completion),
    COMPLETIONS: (completions.LegacyBody, completions.create_completion),
    EMBEDDINGS: (embeddings.EmbeddingBody, embeddings.create_embeddings),
    "/v1/rerank": (rerank.RerankBody, rerank.rerank),
    "/v1/score": (rerank.ScoreBody, rerank.score),
    "/v1/responses": (ResponsesBody, responses.create_response),
}
MAX_ID_LENGTH = 512

_CUSTOM_ID = re.compile(rf'"custom_id"\s*:\s*"([^"\\\udcff]{{1,{MAX_ID_LENGTH}}})"')


class InputEntry(NamedTuple):
    """What a file holds for one row."""

    line: int
    value: Any
    error: AviaryError | None = None  # It could not be read, and `value` is what could be saved.


class Expired(AviaryError):
    code = "batch_expired"


class Row(NamedTuple):
    position: int  # Among the rows, from 0.
    line: int | None
    custom_id: str | None
    url: str
    body: Json
    error: AviaryError | None = None  # It cannot be run.


Shape = Callable[[Row, Json | AviaryError], Json]  # From a row's answer to its record.


def read_entries(lines: Iterable[Line], *, allow_nan: bool = False) -> Iterator[InputEntry]:
    for line in lines:
        if line.is_blank:
            continue
        try:
            yield InputEntry(line.number, line.json(allow_nan=allow_nan))
        except InvalidRequest as error:
            found = _CUSTOM_ID.search(line.text)
            yield InputEntry(line.number, {"custom_id": found[1]} if found else {}, error)


def read_requests(entries: Iterable[InputEntry], endpoint: str | None = None) -> Iterator[Row]:
    """A repeated id is left out of its record, so that each id is found once."""
    seen: set[bytes] = set()
    for position, (line, value, error) in enumerate(entries):
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_LENGTH:
            custom_id = None
        elif (digest := blake2b(custom_id.encode(), digest_size=12).digest()) in seen:
            message = f"The custom_id {custom_id!r} is on an earlier line. Give each request its own."
            custom_id, error = None, error or InvalidRequest(message, param="custom_id")
        else:
            seen.add(digest)
        if error := error or _find_fault(value, custom_id, [endpoint] if endpoint else list(ROUTES)):
            yield Row(position, line, custom_id, "", {}, error)
        else:
            yield Row(position, line, custom_id, value["url"], value["body"])


def _find_fault(value: Any, custom_id: str | None, urls: list[str]) -> InvalidRequest | None:
    if not isinstance(value, dict):
        return InvalidRequest("A request must be a JSON object with custom_id, method, url and body.")
    demands = {
        "custom_id": (custom_id is not None, f"a string of 1 to {MAX_ID_LENGTH} characters"),
        "method": (str(value.get("method", "POST")).upper() == "POST", "POST"),
        "url": (value.get("url") in urls, " or ".join(urls)),
        "body": (isinstance(value.get("body"), dict), "a JSON object"),
    }
    for name, (is_met, wanted) in demands.items():
        if not is_met:
            return InvalidRequest(f"{name} must be {wanted}.", param=name)
    if unknown := sorted(value.keys() - demands.keys()):
        name = unknown[0][:100]
        return UnsupportedParameter(f"{name} is not known here. Move it into body, or remove it.", param=name)
    return None


def parse_body(url: str, body: Json) -> Body:
    parsed = validated(ROUTES[url][0], body)
    if getattr(parsed, "stream", False):
        raise UnsupportedParameter("stream is not supported in a batch. Remove it.", param="stream")
    return parsed


class BackgroundCall(Call):
    async def start(self, model: str, request: Request, *, is_stream: bool = False) -> RunOutput:
        return await super().start(model, replace(request, background=True))


async def answer(row: Row, call: Call) -> Json:
    """Return what the row's route would over HTTP, or raise its error."""
    if row.error:
        raise row.error
    call.keeps_answers = False
    with call.cleanup:
        response = await ROUTES[row.url][1](parse_body(row.url, row.body), call)
    return dict(json.loads(await read_body(response)))


def error_record(row: Row, error: AviaryError) -> Json:
    return {"code": error.code, "message": str(error), "param": error.param, "line": row.line}


def openai_record(row: Row, outcome: Json | AviaryError) -> Json:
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


def finish(row: Row, outcome: Json | AviaryError, shape: Shape = openai_record) -> Finished:
    failed = isinstance(outcome, AviaryError)
    usage = Usage() if isinstance(outcome, AviaryError) else _read_usage(outcome["usage"])
    return Finished(row.position, failed, usage, json_line(shape(row, outcome)))


def _read_usage(usage: Json) -> Usage:
    given, made = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    return Usage(
        usage[f"{given}_tokens"],
        usage.get(f"{made}_tokens", 0),
        usage.get(f"{given}_tokens_details", {}).get("cached_tokens", 0),
        usage.get(f"{made}_tokens_details", {}).get("reasoning_tokens", 0),
    )
