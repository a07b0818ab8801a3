"""Builds an upstream request in Anthropic's protocol."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec import json

from aviary.config.schema import ModelConfig
from aviary.engine.request import Constraint, Conversation, Request, Thinking, Tools, own_signature
from aviary.errors import InvalidRequest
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
    unsupported,
)

REDACTED = "redacted:"  # Prefixes redacted thinking's data, which is carried as a signature.
_DEFAULT_MAX_TOKENS = 8192  # The protocol has no default.
_NAMES = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "stop": "stop_sequences"}
# No-op values, which are left out of the request.
_NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("top_p", "typical_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("ignore_eos", "watermark"), (False,)),
    "top_k": (0, -1),
}
_THINKING_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 4096}
_MIN_THINKING_BUDGET = 1024
_THOUGHTS = ("thinking", "redacted_thinking")


def write_request(request: Request, config: ModelConfig) -> Outgoing:
    """Convert a chat request to an Anthropic Messages body, or raise if it cannot be expressed."""
    if not isinstance(chat := request.prompts[0], Conversation):
        raise InvalidRequest(f"{config.model_id} can only chat. Use /v1/chat/completions.", param="model")
    if request.choices > 1 or chat.ending == "none":
        raise unsupported("n" if request.choices > 1 else "add_generation_prompt", config)
    outgoing = write_conversation(chat, config, request.param)
    given = read_parameters(request, config) | ({} if request.logprobs is None else {"logprobs": True})
    parameters = {name: value for name, value in given.items() if value not in _NEUTRAL.get(name, ())}
    wanted = parameters.pop("max_tokens", _DEFAULT_MAX_TOKENS + (chat.thinking.budget or 0))
    outgoing.body["max_tokens"] = min(wanted, request.affordable_tokens or wanted)
    outgoing.refuse_parameters([name for name in parameters if name not in _NAMES], config)
    outgoing.add_parameters({_NAMES[name]: parameters[name] for name in _NAMES.keys() & parameters}, config)
    if request.constraint:
        _write_constraint(outgoing, request.constraint, config)
    _write_thinking(outgoing, chat.thinking)
    _add_thinking_workarounds(outgoing, chat.thinking)
    # Prompt caching is opt-in, and a cache write costs extra, so a single-turn request skips it.
    if chat.tools or len(outgoing.body["messages"]) > 1:
        outgoing.offer("cache_control", {"type": "ephemeral"})
    return outgoing


def write_conversation(chat: Conversation, config: ModelConfig, param: str) -> Outgoing:
    """Return an Anthropic Messages request with only a chat's system prompt, turns and tools.

    A system message after the opening ones becomes user text. `param` is the request field that errors name.
    """
    outgoing, messages = Outgoing("/v1/messages", {}), messages_of(chat, config)
    opening = list(takewhile(lambda each: each["role"] == "system" and "images" not in each, messages[:-1]))
    if system := "\n\n".join(filter(None, (message["content"] for message in opening))):
        outgoing.body["system"] = system
    outgoing.body["messages"] = _write_turns(outgoing, messages[len(opening) :], param)
    if chat.tools:
        _write_tools(outgoing, chat.tools)
    return outgoing


def _write_turns(outgoing: Outgoing, messages: Sequence[Json], param: str) -> list[Json]:
    """Convert chat messages to Anthropic's alternating user and assistant turns of content blocks.

    `outgoing` records renamed tools, and `param` is the request field that errors name.
    """
    turns: list[Json] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = [_write_block(piece) for piece in split_content(message, param)]
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": plain_call_id(message.get("tool_call_id", ""))}
            blocks = [result | ({"content": blocks} if blocks else {})]
        elif role == "assistant":
            calls = [_write_call(outgoing, call) for call in message.get("tool_calls", ())]
            blocks = [*_write_thoughts(message), *blocks, *calls]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    for turn in turns:  # Results must come first in their turn.
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    return turns


def _write_block(piece: str | Image) -> Json:
    """Return a text or an image as a content block."""
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": piece.media_type, "data": piece.base64},
    }


def _write_thoughts(message: Json) -> list[Json]:
    """Return an earlier assistant message's reasoning as Anthropic thinking blocks.

    Reasoning that no provider has signed gets a hash of its text as its `signature`.
    """
    thought = message.get("reasoning_content")
    signed = message.get("signed_thoughts") or ([(thought, own_signature(thought))] if thought else [])
    return [
        {"type": "redacted_thinking", "data": signature.removeprefix(REDACTED)}
        if signature.startswith(REDACTED)
        else {"type": "thinking", "thinking": text, "signature": signature}
        for text, signature in signed
    ]


def _write_call(outgoing: Outgoing, call: Json) -> Json:
    """Return a tool call as a `tool_use` block."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return {
        "type": "tool_use",
        "id": plain_call_id(call["id"]),
        "name": outgoing.name_function(name),
        "input": arguments if isinstance(arguments, dict) else {"arguments": arguments},
    }


def _write_tools(outgoing: Outgoing, tools: Tools) -> None:
    """Set the body's `tools` and `tool_choice`."""
    outgoing.body["tools"] = [
        {name: function[name] for name in ("description", "strict") if function.get(name)}
        | {"name": outgoing.name_function(function["name"])}
        | {"input_schema": {"type": "object"} | function.get("parameters", {})}
        for function in callable_functions(tools)
    ]
    choice: Json = {"type": "any" if tools.mode == "required" else tools.mode}
    if tools.mode == "required" and len(tools.allowed) == 1:
        choice = {"type": "tool", "name": outgoing.name_function(tools.allowed[0])}
    if not tools.parallel and tools.mode != "none":
        choice["disable_parallel_tool_use"] = True
    if choice != {"type": "auto"}:
        outgoing.body["tool_choice"] = choice


def _write_constraint(outgoing: Outgoing, constraint: Constraint, config: ModelConfig) -> None:
    """Ask for output that fits a JSON schema, and raise for any other kind of constraint.

    If the upstream rejects a schema that is not strict, the retry puts it in the system prompt.
    """
    if constraint.kind != "json":
        raise unsupported(constraint.param, config)
    body = outgoing.body
    options = body.setdefault("output_config", {})
    options["format"] = {"type": "json_schema", "schema": constraint.value}

    def only_describe() -> None:
        """Move the schema from `output_config` into the system prompt."""
        del options["format"]
        asked = f"Answer only with JSON that fits this schema:\n{json.encode(constraint.value).decode()}"
        body["system"] = f"{body.get('system', '')}\n\n{asked}".lstrip()

    if not constraint.is_strict:  # Anthropic enforces only schemas whose objects are closed.
        outgoing.workarounds.append(Workaround("output_config|schema", only_describe, (constraint.param,)))


def _write_thinking(outgoing: Outgoing, thinking: Thinking) -> None:
    """Set the body's thinking mode and effort, with workarounds for models that lack them."""
    body, effort = outgoing.body, thinking.effort
    if effort == "none":
        return outgoing.offer("thinking", {"type": "disabled"})
    if effort:
        options = body.setdefault("output_config", {})
        options["effort"] = "low" if effort == "minimal" else effort
        outgoing.workarounds.append(
            Workaround("effort", lambda: options.pop("effort"), thinking.params, ("effort", effort))
        )

    def think_within_budget() -> None:
        """Replace adaptive thinking with `budget_tokens`, for a model that rejects adaptive thinking.

        The budget follows the effort, up to half of `max_tokens`, but is never below Anthropic's minimum.
        """
        half: int = body["max_tokens"] // 2
        budget = min(_THINKING_BUDGETS.get(effort or "", half), half)
        body["thinking"] = {"type": "enabled", "budget_tokens": max(budget, _MIN_THINKING_BUDGET)}

    # In Anthropic's own protocol, an effort does not turn thinking on.
    if thinking.budget is not None:
        body["thinking"] = {"type": "enabled", "budget_tokens": thinking.budget}
    elif thinking.is_wanted or (effort and thinking.params != ("output_config.effort",)):
        body["thinking"] = {"type": "adaptive"}
        outgoing.workarounds.append(Workaround("adaptive", think_within_budget, memo="adaptive"))
    return None


def _add_thinking_workarounds(outgoing: Outgoing, thinking: Thinking) -> None:
    """Register edits for a retry if the upstream rejects the request's thinking or its signatures.

    The first drops the thinking blocks that no provider signed. The second drops all, and turns thinking off.
    """
    body = outgoing.body

    def is_unsigned(block: Json) -> bool:
        """Return whether this is a thinking block whose signature Aviary made up, as no provider gave one."""
        return bool(block["type"] == "thinking" and block["signature"] == own_signature(block["thinking"]))

    def leave_out(thoughts: list[Json]) -> None:
        """Remove these blocks from the turns, and any turn that is then empty."""
        unwanted = set(map(id, thoughts))
        for turn in body["messages"]:
            turn["content"] = [block for block in turn["content"] if id(block) not in unwanted]
        body["messages"] = [turn for turn in body["messages"] if turn["content"]]

    def do_without_thinking() -> None:
        """Remove all thinking blocks, and the request for thinking."""
        leave_out(thoughts)
        body.pop("thinking", None)

    thoughts = [block for turn in body["messages"] for block in turn["content"] if block["type"] in _THOUGHTS]
    if unsigned := list(filter(is_unsigned, thoughts)):
        ignored = ("messages.reasoning_content",)
        outgoing.workarounds.append(Workaround("signature", lambda: leave_out(unsigned), ignored, "unsigned"))
    if thoughts or "thinking" in body:
        outgoing.workarounds.append(Workaround("signature|thinking", do_without_thinking, thinking.params))
