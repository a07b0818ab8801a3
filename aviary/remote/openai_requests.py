"""Builds an upstream request in OpenAI's protocol. Extension parameters use vLLM's names."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import json

from aviary.config.schema import ModelConfig
from aviary.engine.request import Constraint, Conversation, Request, Thinking, Tools
from aviary.remote.outgoing import (
    Image,
    Json,
    Outgoing,
    Workaround,
    callable_functions,
    messages_of,
    plain_call_id,
    read_parameters,
    split_content,
)

_ASKS_FOR_NEW_NAME = r"(?s)(unsupported|not supported).*max_completion_tokens"


def write_request(request: Request, config: ModelConfig) -> Outgoing:
    """Convert a request to the body of a chat, completion or embedding call."""
    if request.task == "embed":
        return _write_embedding(request, config)
    first, parameters = request.prompts[0], read_parameters(request, config)
    outgoing = Outgoing("/chat/completions" if isinstance(first, Conversation) else "/completions", {})
    if isinstance(first, Conversation):
        _write_chat(outgoing, first, request, config)
        if request.logprobs is not None:
            parameters |= {"logprobs": True} | (
                {"top_logprobs": request.logprobs} if request.logprobs else {}
            )
    else:
        outgoing.body["prompt"] = first if len(request.prompts) == 1 else request.prompts
        given = {"echo": request.echo or None, "suffix": request.suffix, "logprobs": request.logprobs}
        outgoing.body |= {name: value for name, value in given.items() if value is not None}
    _write_limit(outgoing, parameters.pop("max_tokens", request.fallback_max_tokens), request)
    if choices := parameters.pop("n", None):
        outgoing.body["n"] = choices
    if request.constraint:
        outgoing.body |= _write_constraint(request.constraint, first)
    if request.session:
        outgoing.body["prompt_cache_key"] = request.session
        outgoing.workarounds.append(_drop_field(outgoing.body, "prompt_cache_key"))
    outgoing.add_parameters(parameters, config)
    return outgoing


def ask_for_stream(outgoing: Outgoing, *, with_running_usage: bool) -> None:
    """Set `stream`, and ask for usage through `stream_options`, which is dropped if it is rejected.

    `with_running_usage` asks for usage in every chunk, with vLLM's `continuous_usage_stats`.
    """
    outgoing.body["stream"] = True
    running = {"continuous_usage_stats": True} if with_running_usage else {}
    outgoing.offer("stream_options", {"include_usage": True} | running)


def _drop_field(body: Json, name: str) -> Workaround:
    """Return a workaround that removes the field `name` if the upstream's error names it."""
    return Workaround(name, lambda: body.pop(name), (name,), memo=name)


def _write_limit(outgoing: Outgoing, wanted: int | None, request: Request) -> None:
    """Set `max_tokens` to the lower of `wanted` and what the caller's budget affords, if either is set.

    If the upstream rejects it, a retry renames it to `max_completion_tokens`, or drops a limit that only the
    budget set. The old name goes first, since some servers silently ignore the new one.
    """
    body = outgoing.body
    if not (limits := [limit for limit in (wanted, request.affordable_tokens) if limit is not None]):
        return

    def rename() -> None:
        """Send the limit as `max_completion_tokens`."""
        body["max_completion_tokens"] = body.pop("max_tokens", min(limits))

    def lift() -> None:
        """Remove the token limit, under either name."""
        body.pop("max_tokens", None)
        body.pop("max_completion_tokens", None)

    body["max_tokens"] = min(limits)
    outgoing.workarounds.append(Workaround(_ASKS_FOR_NEW_NAME, rename, memo="max_completion_tokens"))
    if wanted is None:  # A model that finds the budget's limit too high has a lower one of its own.
        outgoing.workarounds.append(Workaround(r"max_(completion_)?tokens|context", lift))


def _write_chat(outgoing: Outgoing, chat: Conversation, request: Request, config: ModelConfig) -> None:
    """Put a chat's messages, tools, reasoning settings and `continue_final_message` in the body."""
    messages = list(_write_messages(outgoing, messages_of(chat, config), request.param))
    outgoing.body["messages"] = messages
    if chat.tools:
        _write_tools(outgoing, chat.tools)
    if chat.ending != "turn":
        outgoing.body["add_generation_prompt"] = False
        outgoing.body["continue_final_message"] = chat.ending == "continue"
    _write_thinking(outgoing, chat.thinking)
    if with_reasoning := [message for message in messages if "reasoning_content" in message]:

        def forget_reasoning() -> None:
            """Remove `reasoning_content` from the earlier messages."""
            for message in with_reasoning:
                del message["reasoning_content"]

        outgoing.workarounds.append(
            Workaround("reasoning_content", forget_reasoning, ("messages.reasoning_content",), "history")
        )


def _write_messages(outgoing: Outgoing, messages: Sequence[Json], param: str) -> Iterator[Json]:
    """Yield chat messages in OpenAI's format. `param` is the request field that errors name.

    Only user messages may have images, so those of other roles, such as tool results, follow in a new one.
    """
    for role, run in groupby(messages, lambda message: message["role"]):
        moved: list[str | Image] = []
        for message in run:
            pieces = list(split_content(message, param))
            if role == "user" and "images" in message:
                yield {"role": role, "content": list(map(_write_part, pieces))}
                continue
            moved += [piece for piece in pieces if isinstance(piece, Image)]
            text = "".join(piece if isinstance(piece, str) else "[An image follows.]" for piece in pieces)
            yield _write_message(outgoing, message, text)
        if moved:
            yield {"role": "user", "content": list(map(_write_part, moved))}


def _write_message(outgoing: Outgoing, message: Json, text: str) -> Json:
    """Return a chat message in OpenAI's format, with `text` as its content."""
    written: Json = {"role": message["role"], "content": text}
    if message["role"] == "tool":
        return written | {"tool_call_id": plain_call_id(message.get("tool_call_id", ""))}
    written |= {name: message[name] for name in ("name", "reasoning_content") if message.get(name)}
    if calls := message.get("tool_calls"):
        written |= {"content": text or None, "tool_calls": [_write_call(outgoing, call) for call in calls]}
    return written


def _write_call(outgoing: Outgoing, call: Json) -> Json:
    """Return a tool call in OpenAI's format, with its arguments as JSON text."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.encode(arguments).decode()
    function = {"name": outgoing.name_function(name), "arguments": text}
    return {"id": plain_call_id(call["id"]), "type": "function", "function": function}


def _write_part(piece: str | Image) -> Json:
    """Return a text or an image as a content part."""
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    link = {"url": f"data:{piece.media_type};base64,{piece.base64}"}
    return {"type": "image_url", "image_url": link | ({"detail": "low"} if piece.is_low else {})}


def _write_tools(outgoing: Outgoing, tools: Tools) -> None:
    """Set the body's `tools`, `tool_choice` and `parallel_tool_calls`."""
    body = outgoing.body
    body["tools"] = [
        {"type": "function", "function": function | {"name": outgoing.name_function(function["name"])}}
        for function in callable_functions(tools)
    ]
    if tools.mode == "required" and len(tools.allowed) == 1:
        name = outgoing.name_function(tools.allowed[0])
        body["tool_choice"] = {"type": "function", "function": {"name": name}}
    elif tools.mode != "auto":
        body["tool_choice"] = tools.mode
    if not tools.parallel:
        outgoing.offer("parallel_tool_calls", False, ("parallel_tool_calls",))


def _write_thinking(outgoing: Outgoing, thinking: Thinking) -> None:
    """Add any `reasoning_effort` and `thinking_token_budget`, each dropped if the upstream rejects it."""
    if effort := thinking.effort or ("medium" if thinking.is_wanted else None):
        outgoing.offer("reasoning_effort", effort, thinking.params)
    if thinking.budget is not None:
        outgoing.offer("thinking_token_budget", thinking.budget, thinking.params)


def _write_constraint(constraint: Constraint, prompt: object) -> Json:
    """Return the body's fields for a constraint: `response_format`, or vLLM's `structured_outputs`."""
    if constraint.kind != "json":
        return {"structured_outputs": {constraint.kind: constraint.value}}
    described = prompt.answer_schema if isinstance(prompt, Conversation) else None
    if constraint.value == {"type": "object"} and not described:
        return {"response_format": {"type": "json_object"}}
    layout: Json = {"name": "answer", "schema": constraint.value, "strict": constraint.is_strict}
    layout |= {"description": described["description"]} if described and "description" in described else {}
    return {"response_format": {"type": "json_schema", "json_schema": layout}}


def _write_embedding(request: Request, config: ModelConfig) -> Outgoing:
    """Convert a request to the body of an /embeddings call."""
    outgoing = Outgoing("/embeddings", {"input": request.prompts})
    outgoing.offer("encoding_format", "base64")
    if max_tokens := request.keep_first_tokens:  # A server that cannot truncate refuses a long text.
        outgoing.offer("truncate_prompt_tokens", max_tokens, ("truncate_prompt_tokens",))
    given: Json = {"dimensions": request.dimensions, "input_type": request.input_type}
    outgoing.add_parameters({name: value for name, value in given.items() if value is not None}, config)
    return outgoing
