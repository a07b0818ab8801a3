"""From a Python caller's prompt and keywords to the internal request. They are those of the HTTP routes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from aviary.api.batches.validation import validated
from aviary.api.openai.fields import CompletionBody, Prompts, TopLogprobs
from aviary.api.openai.messages import (
    MAX_TOOLS,
    Messages,
    TemplateOptions,
    Tool,
    ToolChoice,
    read_conversation,
    read_tools,
)
from aviary.config.base import Count
from aviary.engine.request import Request
from aviary.errors import InvalidRequest, ModelNotFound, UnsupportedParameter

_DEFAULT_MAX_TOKENS = 16  # As on /v1/completions.
_NOT_KEYWORDS = ("model", "prompt", "messages", "stream", "stream_options")


class _Plain(CompletionBody):
    prompt: Prompts
    logprobs: TopLogprobs | None = None


class _Chat(CompletionBody):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: TopLogprobs | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = Field(default_factory=dict)


def as_plain(value: Any) -> Any:
    """Tensors, arrays, series and other iterables become lists, and their scalars numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        return value
    return [item.item() if getattr(item, "ndim", None) == 0 else item for item in value]


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_conversation(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_adapter(adapter: Any, known: Sequence[str]) -> str:
    if adapter is not None and adapter not in known:
        listed = ", ".join(known) or "none"
        raise ModelNotFound(f"There is no adapter {adapter!r}. The model has: {listed}.", param="adapter")
    return adapter or ""


def read_request(prompt: Any, parameters: Mapping[str, Any], *, chat: bool) -> Request:
    """`prompt` is one text or one list of token ids; for `chat`, one text or one list of messages."""
    for name in _NOT_KEYWORDS:
        if name in parameters:
            raise UnsupportedParameter(f"The parameter {name} does not apply here. Remove it.", param=name)
    prompt, fields = as_plain(prompt), {"model": "", **parameters}
    body: _Chat | _Plain
    if chat:
        body = validated(_Chat, fields | {"messages": as_conversation(prompt)})
        tools = read_tools([tool.function for tool in body.tools], body.tool_choice, body.parallel_tool_calls)
        conversation = read_conversation(body.messages, tools, body.chat_template_kwargs)
        own: dict[str, Any] = {"prompts": (conversation,), "param": "messages"}
        own["max_tokens"] = body.max_completion_tokens
    elif is_conversation(prompt):
        raise InvalidRequest("The prompt is a list of messages. Use `chat` for those.", param="prompt")
    else:
        body = validated(_Plain, fields | {"prompt": [prompt]})
        if isinstance(prompt, int):
            raise InvalidRequest("prompt must be a text or a list of token ids.", param="prompt")
        own = {"prompts": body.prompt, "fallback_max_tokens": _DEFAULT_MAX_TOKENS}
    return body.to_request(body.response_format.constraint(), choices=body.n, logprobs=body.logprobs, **own)
