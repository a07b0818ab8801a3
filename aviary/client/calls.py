"""The requests that clients make, and the text in their answers."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from aviary.client.endpoint import Endpoint, Json

Prompt = str | list[Json]  # A text is continued as it is; messages go through the chat format.


def list_models(endpoint: Endpoint) -> list[Json]:
    """Return the model cards from GET /v1/models."""
    cards = endpoint.call("/models").get("data")
    if not isinstance(cards, list) or not all(isinstance(card, dict) and "id" in card for card in cards):
        raise endpoint.foreign()
    return cards


def describe_model(endpoint: Endpoint, model: str) -> Json:
    """Return one model's card from GET /v1/models/MODEL."""
    return endpoint.call(f"/models/{quote(model, errors='replace')}")


def as_prompt(text: str, *, chat: bool = True) -> Prompt:
    """Wrap a text as one user message, or without `chat` return it unchanged."""
    return [{"role": "user", "content": text}] if chat else text


def complete(endpoint: Endpoint, model: str, prompt: Prompt, options: Json) -> Json:
    """Send a completion or chat request, and return the whole answer."""
    answer = endpoint.call(*_request(endpoint, model, prompt, options))
    if not answer.get("choices"):
        raise endpoint.foreign()
    return answer


def stream(endpoint: Endpoint, model: str, prompt: Prompt, options: Json) -> Iterator[Json]:
    """Send a streaming completion or chat request, and yield its chunks.

    Each has a choice: the server's separate usage chunk is merged into the last.
    """
    streaming = {"stream_options": {"include_usage": True}} | options | {"stream": True}
    last = None
    for chunk in endpoint.events(*_request(endpoint, model, prompt, streaming)):
        if not chunk.get("choices"):
            last = last and last | {"usage": chunk.get("usage")}
            continue
        if last:
            yield last
        last = chunk if chunk["choices"][0].get("finish_reason") else None
        if not last:
            yield chunk
    if last:
        yield last


def text_of(answer: Json) -> str:
    """Return the first choice's text in a whole answer or a chunk, from either route, or ""."""
    choice = answer["choices"][0]
    message = choice.get("message") or choice.get("delta") or {}
    return str(choice.get("text") or message.get("content") or "")


def _request(endpoint: Endpoint, model: str, prompt: Prompt, options: Json) -> tuple[str, Json]:
    """Return the path and body of a chat request for messages, or of a completion for a text.

    For a text without `max_tokens`, the model's own limit is fetched from the server.
    """
    body = {name: value for name, value in options.items() if value is not None} | {"model": model}
    if not isinstance(prompt, str):
        return "/chat/completions", body | {"messages": prompt}
    if "max_tokens" not in body and (limit := _output_limit(describe_model(endpoint, model))):
        body["max_tokens"] = limit  # This route would stop at 16.
    return "/completions", body | {"prompt": prompt}


def _output_limit(card: Json) -> int | None:
    """Return a model's default `max_tokens`, or else its context length, from its card."""
    settings: Any = card
    for key in ("aviary_metadata", "engine_config", "generation", "generate_kwargs"):
        settings = settings.get(key) or {}
    limit: int | None = settings.get("max_tokens") or card.get("context_length")
    return limit
