"""Converts a Python caller's prompt and keywords, which are the HTTP routes', to a request."""

from collections.abc import Mapping, Sequence
from typing import Any

from aviary.api.openai.fields import LEGACY_MAX_TOKENS, CompletionBody, Prompts, TopLogprobs
from aviary.api.openai.messages import ChatRequest
from aviary.api.openai.validation import validated
from aviary.engine.request import Request
from aviary.errors import InvalidRequest, ModelNotFound, UnsupportedParameter

_NOT_KEYWORDS = ("model", "prompt", "messages", "stream", "stream_options")


class _Plain(CompletionBody):
    prompt: Prompts
    logprobs: TopLogprobs | None = None


class _Chat(ChatRequest):
    logprobs: TopLogprobs | None = None


def as_plain(value: Any) -> Any:
    """Convert a tensor, array, series or other iterable to a list of plain Python values.

    Texts, bytes, mappings and plain scalars are returned unchanged.
    """
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        return value
    return [item.item() if getattr(item, "ndim", None) == 0 else item for item in value]


def is_conversation(prompt: Any) -> bool:
    """Return whether a prompt is a list of messages, judging by its first item being a mapping."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_conversation(prompt: Any) -> Any:
    """Wrap a text as one user message. Return anything else unchanged."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_adapter(adapter: Any, known: Sequence[str]) -> str:
    """Return the adapter's name, or "" for None. Raise ModelNotFound if it is not `known`."""
    if adapter is not None and adapter not in known:
        listed = ", ".join(known) or "none"
        raise ModelNotFound(f"There is no adapter {adapter!r}. The model has: {listed}.", param="adapter")
    return adapter or ""


def read_request(prompt: Any, parameters: Mapping[str, Any], *, chat: bool) -> Request:
    """Validate a prompt and its parameters as the HTTP routes would, and return the request.

    `prompt` is one text or one list of token ids; for `chat`, one text or one list of messages.
    """
    for name in _NOT_KEYWORDS:
        if name in parameters:
            raise UnsupportedParameter(f"The parameter {name} does not apply here. Remove it.", param=name)
    prompt, fields = as_plain(prompt), {"model": "", **parameters}
    if chat:
        talk = validated(_Chat, fields | {"messages": as_conversation(prompt)})
        return talk.read_request(talk.logprobs)
    if is_conversation(prompt):
        raise InvalidRequest("The prompt is a list of messages. Use `chat` for those.", param="prompt")
    body = validated(_Plain, fields | {"prompt": [prompt]})
    if isinstance(prompt, int):
        raise InvalidRequest("prompt must be a text or a list of token ids.", param="prompt")
    return body.to_request(
        body.response_format.constraint(),
        prompts=body.prompt,
        choices=body.n,
        fallback_max_tokens=LEGACY_MAX_TOKENS,
        logprobs=body.logprobs,
    )
