"""A client that checks every body and event against the SDK's types and OpenAI's description."""

import gzip
import json
from functools import cache

import httpx
import jsonschema
import pydantic
from openai import types
from openai.types import chat, responses

from tests.support.paths import DATA

# OpenAI's OpenAPI description is not ours to ship. Without it, tests/http/test_wire.py is skipped.
DESCRIPTION = DATA / "openai/openapi.json.gz"

_SHAPES = {
    "chat.completion": (chat.ChatCompletion, "CreateChatCompletionResponse"),
    "chat.completion.chunk": (chat.ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    "text_completion": (types.Completion, "CreateCompletionResponse"),
    "embeddings": (types.CreateEmbeddingResponse, "CreateEmbeddingResponse"),
    "model": (types.Model, "Model"),
    "response": (responses.Response, "Response"),
    "items": (responses.ResponseItemList, "ResponseItemList"),
    "event": (responses.ResponseStreamEvent, "ResponseStreamEvent"),
    "error": (types.ErrorObject, "Error"),
}


def _allow_marked_nulls(node):
    """The description says it is OpenAPI 3.1, but still has 3.0's `nullable`."""
    if isinstance(node, list):
        return list(map(_allow_marked_nulls, node))
    if not isinstance(node, dict):
        return node
    converted = {
        "anyOf" if key == "oneOf" else key: _allow_marked_nulls(value) for key, value in node.items()
    }
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@cache
def _components():
    return _allow_marked_nulls(json.loads(gzip.decompress(DESCRIPTION.read_bytes()))["components"])


@cache
def _checkers(kind):
    sdk_type, name = _SHAPES[kind]
    checkers = [pydantic.TypeAdapter(sdk_type).validate_python]
    if DESCRIPTION.exists():
        schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
        checkers.append(jsonschema.Draft202012Validator(schema).validate)
    return checkers


def _without_legacy_nulls(body):
    """OpenAI sends these nulls too, though its types leave them out."""
    choices = []
    for choice in body["choices"]:
        logprobs = choice["logprobs"] and {
            name: values[1:] if values[:1] == [None] else values
            for name, values in choice["logprobs"].items()
        }
        choices.append(choice | {"finish_reason": choice["finish_reason"] or "stop", "logprobs": logprobs})
    return {key: value for key, value in body.items() if value is not None} | {"choices": choices}


def check_shape(body):
    checked, kind = body, body.get("object")
    if "sequence_number" in body:
        kind = "event"
    elif body.get("error") and body.get("type") != "error":
        checked, kind = body["error"], "error"
    elif kind == "text_completion":
        checked = _without_legacy_nulls(body)
    elif kind == "list" and "has_more" in body:
        kind = "items"
    elif kind == "list" and "usage" not in body:
        return body | {"data": list(map(check_shape, body["data"]))}
    elif kind == "list" and not isinstance(body["data"][0]["embedding"], str):
        kind = "embeddings"
    for check in _checkers(kind) if kind in _SHAPES else ():
        check(checked)
    return body


def _parse(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return check_shape(json.loads(text, parse_constant=refuse))


def user(text):
    return [{"role": "user", "content": text}]


def raw_post(body, key="none"):
    text = json.dumps(body)
    headers = f"host: aviary\r\nauthorization: Bearer {key}\r\ncontent-length: {len(text)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode()


class Api:
    def __init__(self, url, model=None, key=None):
        self.model = model
        headers = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, limits=limits, trust_env=False)

    def get(self, path, status=200):
        response = self.http.get(path)
        assert response.status_code == status, response.text
        return _parse(response.text)

    def send(self, path, **body):
        return self.http.post(path, content=json.dumps({"model": self.model} | body))

    def post(self, path, status=200, **body):
        response = self.send(path, **body)
        assert response.status_code == status, response.text
        return _parse(response.text)

    def lines(self, path, headers=None, **body):
        body = {"model": self.model, "stream": True} | body
        with self.http.stream("POST", path, json=body, headers=headers) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            yield from filter(None, response.iter_lines())

    def events(self, path, **body):
        data = [line.removeprefix("data: ") for line in self.lines(path, **body) if line.startswith("data: ")]
        if path not in ("/v1/responses", "/v1/messages"):
            assert data.pop() == "[DONE]"
        return list(map(_parse, data))

    def complete(self, prompt, status=200, **body):
        return self.post("/v1/completions", status, prompt=prompt, **body)

    def chat(self, messages, status=200, **body):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.post("/v1/chat/completions", status, messages=messages, **body)

    def text(self, prompt, **body):
        return self.complete(prompt, **body)["choices"][0]["text"]

    def message(self, messages, **body):
        return self.chat(messages, **body)["choices"][0]["message"]

    def pieces(self, prompt, **body):
        return [
            chunk["choices"][0]["text"] for chunk in self.events("/v1/completions", prompt=prompt, **body)
        ]

    def chunks(self, messages, **body):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.events("/v1/chat/completions", messages=messages, **body)


def saying(text):
    """The parameters that make any model write exactly this."""
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 200}
