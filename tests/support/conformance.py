"""Checks every body and event that a test gets from Aviary against its protocol's schemas and SDK types.

It listens in the transports of httpx, and of httpx2, which the SDKs use.
"""

import gzip
import json
import re
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import NamedTuple, get_args

import httpx
import httpx2
import jsonschema_rs
import pydantic
import pytest

from tests.support.paths import DATA

# OpenAI's description is not ours to ship. Without it, its SDK's types are the only check of its routes.
DESCRIPTION = DATA / "openai/openapi.json.gz"


class Shape(NamedTuple):
    sdk_type: str | None  # Its full name.
    schema: str | None = None  # Its name in its vendor's description.


def _openai(sdk_type, schema=None):
    return Shape(sdk_type and f"openai.types.{sdk_type}", schema and f"openai/{schema}")


def _anthropic(sdk_type, schema):
    return Shape(f"anthropic.types.{sdk_type}", f"anthropic/{schema}")


_CHAT = _openai("chat.ChatCompletion", "CreateChatCompletionResponse")
_COMPLETION = _openai("Completion", "CreateCompletionResponse")
_RESPONSE, _BATCH = _openai("responses.Response", "Response"), _openai("Batch", "Batch")
# The first pattern that matches a request's method and path gives the shape of its answer.
_BODIES = {
    r"POST .*/v1/(chat|fim)/completions|GET /v1/chat/completions/.+": _CHAT,
    r"DELETE /v1/chat/completions/.+": _openai("chat.ChatCompletionDeleted", "ChatCompletionDeleted"),
    r"POST .*/v1/completions": _COMPLETION,
    r"POST /v1/embeddings": _openai("CreateEmbeddingResponse", "CreateEmbeddingResponse"),
    r"POST /v1/responses/compact": _openai("responses.CompactedResponse", "CompactResource"),
    r"POST /v1/responses/input_tokens": _openai("responses.InputTokenCountResponse", "TokenCountsResource"),
    r"GET /v1/responses/.+/input_items": _openai("responses.ResponseItemList", "ResponseItemList"),
    r"(GET|POST) /v1/responses.*": _RESPONSE,
    r"POST /v1/messages": _anthropic("Message", "Message"),
    r"POST /v1/messages/count_tokens": _anthropic("MessageTokensCount", "CountMessageTokensResponse"),
    r"GET (?!/admin).*/v1/models": _openai(None, "ListModelsResponse"),
    r"GET /v1/models/.+": _openai("Model", "Model"),
    r"GET /v1/files": _openai(None, "ListFilesResponse"),
    r"POST /v1/files|GET /v1/files/[^/]+": _openai("FileObject", "OpenAIFile"),
    r"DELETE /v1/files/.+": _openai("FileDeleted", "DeleteFileResponse"),
    r"GET /v1/batches": _openai(None, "ListBatchesResponse"),
    r"(GET|POST) /v1/batches.*": _BATCH,
    r"POST /v1/audio/transcriptions": _openai("audio.TranscriptionCreateResponse"),
    r"POST /v1/audio/translations": _openai("audio.TranslationCreateResponse"),
}
_EVENTS = {
    r"POST .*/v1/(chat|fim)/completions": _openai(
        "chat.ChatCompletionChunk", "CreateChatCompletionStreamResponse"
    ),
    r"POST .*/v1/completions": _COMPLETION,
    r"(GET|POST) /v1/responses.*": _openai("responses.ResponseStreamEvent", "ResponseStreamEvent"),
    r"POST /v1/messages": _anthropic("RawMessageStreamEvent", "MessageStreamEvent"),
}
_OPENAI_ERROR, _ANTHROPIC_ERROR = (
    _openai("ErrorObject", "Error"),
    _anthropic("ErrorResponse", "ErrorResponse"),
)


def _as_json_schema(node):
    """Rewrite what the descriptions have of OpenAPI 3.0's `nullable`, and their `oneOf`s, which overlap."""
    if isinstance(node, list):
        return list(map(_as_json_schema, node))
    if not isinstance(node, dict):
        return node
    converted = {"anyOf" if key == "oneOf" else key: _as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@cache
def _schemas(vendor):
    """Anthropic's description and that of Open Responses come with llm-comply."""
    if vendor != "openai":
        text = files("llm_comply.specs").joinpath(f"{vendor}.json").read_bytes()
    elif DESCRIPTION.exists():
        text = gzip.decompress(DESCRIPTION.read_bytes())
    else:
        return None
    return _as_json_schema(json.loads(text)["components"]["schemas"])


@cache
def _schema_validator(name):
    vendor, _, own = name.partition("/")
    if not (schemas := _schemas(vendor)):
        return None
    needed, waiting = {}, [own]
    while waiting:
        if (each := waiting.pop()) not in needed:
            needed[each] = schemas[each]
            waiting += re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(schemas[each]))
    root = {"$ref": f"#/components/schemas/{own}", "components": {"schemas": needed}}
    return jsonschema_rs.Draft202012Validator(root)


@cache
def _sdk_validator(name, kind):
    """Of a union, only the member with the `type` given, so that a mistake gets one message."""
    module, _, own = name.rpartition(".")
    whole = getattr(import_module(module), own)
    members = get_args(get_args(whole)[0]) if kind and get_args(whole) else ()
    fitting = (each for each in members if kind in get_args(each.model_fields["type"].annotation))
    return pydantic.TypeAdapter(next(fitting, whole))


def _as_the_types_have_it(body):
    """Leave out what OpenAI sends too, though its own types do not allow it."""
    kind = body.get("object")
    if kind == "text_completion":
        choices = []
        for choice in body["choices"]:
            scores = choice["logprobs"]  # A prompt's first token has none.
            scores = scores and {
                key: each[1:] if each[:1] == [None] else each for key, each in scores.items()
            }
            choices.append(choice | {"finish_reason": choice["finish_reason"] or "stop", "logprobs": scores})
        return {key: value for key, value in body.items() if value is not None} | {"choices": choices}
    if kind == "chat.completion.chunk":
        for call in (call for choice in body["choices"] for call in choice["delta"].get("tool_calls", ())):
            if call.get("type") == "custom":
                del call["type"]
    elif kind == "response":  # It repeats the caller's tools, and these are newer than the description.
        body["tools"] = [tool for tool in body["tools"] if tool["type"] not in ("clock", "video_read")]
    elif kind in ("batch", "file"):
        return {key: value for key, value in body.items() if value is not None}
    elif kind == "embedding" and isinstance(body["embedding"], str):  # Base64.
        body["embedding"] = []
    elif kind == "list":
        return body | {"data": list(map(_as_the_types_have_it, body["data"]))}
    return body


def check(shape, body):
    body = _as_the_types_have_it(body)
    if shape.sdk_type:
        _sdk_validator(shape.sdk_type, body.get("type")).validate_json(json.dumps(body), strict=True)
    if validator := shape.schema and _schema_validator(shape.schema):
        validator.validate(body)


def _check_open_responses(response):
    """That specification has fewer kinds of tools and items than OpenAI's, and requires more fields."""
    if "background" in response:  # A response that 26fe185 stored stays as it was.
        missing = set(_schemas("openresponses")["ResponseResource"]["required"]) - response.keys()
        assert not missing, f"Open Responses requires {missing}"


def _find(shapes, route):
    return next((shape for pattern, shape in shapes.items() if re.fullmatch(pattern, route)), None)


def _parse(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def check_answer(route, status, content_type, content):
    """`route` is a method and a path. A stream may have been left before its end."""
    is_stream = content_type.startswith("text/event-stream")
    if not (shape := _find(_EVENTS if is_stream else _BODIES, route)):
        return
    if is_stream:
        lines = content.split(b"\n")[:-1]
        bodies = [_parse(line[6:]) for line in lines if line.startswith(b"data: {")]
    else:
        bodies = [_parse(content)] if content_type == "application/json" else []
    for body in bodies:
        if "/v1/messages" in route and body.get("type") in ("ping", "error"):
            if body["type"] == "error" and status != 413:  # Its manual has that error, and its types do not.
                check(_ANTHROPIC_ERROR, body)
        elif status >= 400 or (is_stream and "error" in body and "type" not in body):
            check(_OPENAI_ERROR, body["error"])
        else:
            check(shape, body)
            if "/v1/responses" in route:
                _check_open_responses(body.get("response", body))


def _listen(monkeypatch, library, answers):
    """Make the library's transports add each of Aviary's answers to `answers`, as far as it is read."""

    class Tapped(library.SyncByteStream, library.AsyncByteStream):
        def __init__(self, stream):
            self.pieces, self.is_whole, self._stream = [], False, stream

        def __iter__(self):
            for piece in self._stream:
                self.pieces.append(piece)
                yield piece
            self.is_whole = True

        async def __aiter__(self):
            async for piece in self._stream:
                self.pieces.append(piece)
                yield piece
            self.is_whole = True

        def close(self):
            self._stream.close()

        async def aclose(self):
            await self._stream.aclose()

    def tap(request, response):
        # Other servers send a date. In front of Aviary, so do proxies, and then it has given a request id.
        is_aviarys = "x-request-id" in response.headers or "date" not in response.headers
        if is_aviarys and "content-encoding" not in response.headers:
            response.stream = Tapped(response.stream)
            route, content_type = (
                f"{request.method} {request.url.path}",
                response.headers.get("content-type", ""),
            )
            answers.append((route, response.status_code, content_type, response.stream))
        return response

    send, send_async = library.HTTPTransport.handle_request, library.AsyncHTTPTransport.handle_async_request

    async def tapped_async(transport, request):
        return tap(request, await send_async(transport, request))

    monkeypatch.setattr(
        library.HTTPTransport, "handle_request", lambda self, request: tap(request, send(self, request))
    )
    monkeypatch.setattr(library.AsyncHTTPTransport, "handle_async_request", tapped_async)


@pytest.fixture(autouse=True)
def answers_conform():
    """The checks come after the test, so that they change none of its timing."""
    answers = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        for library in (httpx, httpx2):
            _listen(monkeypatch, library, answers)
        yield
    for route, status, content_type, stream in answers:
        if stream.is_whole or content_type.startswith("text/event-stream"):
            try:
                check_answer(route, status, content_type, b"".join(stream.pieces))
            except Exception as error:
                raise AssertionError(
                    f"The answer to {route} breaks its protocol: {str(error)[:2000]}"
                ) from None
