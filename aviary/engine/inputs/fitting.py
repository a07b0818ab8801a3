"""Rewrites a history that is valid for OpenAI into one that a given chat template can take. Pure."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from typing import Any

from aviary.engine.formats.description import ToolFormat
from aviary.engine.formats.probing import Message, with_reasoning
from aviary.engine.formats.traits import Traits

Functions = Sequence[Mapping[str, Any]]

_TOOL_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, answer in exactly this form:
{example}

Call a function only if you need its result. Once you have the result, answer the user in plain words."""
_RESULT = "<tool_response>\n{}\n</tool_response>"
# This must not mention functions, or SmolLM2 calls one again.
_AFTER_RESULTS = "Now tell me the answer in a plain sentence."
_SCHEMA_INSTRUCTIONS = "Answer with JSON that fits this schema:\n{schema}"


def fittings(
    messages: Sequence[Message], functions: Functions, traits: Traits, layout: ToolFormat
) -> Iterator[tuple[list[Message], dict[str, Any]]]:
    """Yield (messages, template variables) for a chat template to try in turn, until one renders.

    The first suits what the template supports (`traits`). Later ones alternate roles strictly, and the last
    writes tools, calls and results as plain text in the tool format `layout`.
    """
    plain = Traits(first_system=traits.first_system)
    for own, is_strict in ((traits, False), (replace(traits, later_system=False), True), (plain, True)):
        fitted = _name_results(messages, own)
        if own.writes_calls and not own.writes_several_calls:
            fitted = _one_call_a_turn(fitted)
        fitted = [_fit_turn(message, own, layout, is_strict) for message in fitted]
        if not own.writes_results:
            fitted = _results_as_user(fitted, urges=not own.tools_variable)
        # A template that was made for tools may need a list, even an empty one.
        variables: dict[str, Any] = {"tools": []} if is_strict and traits.tools_variable else {}
        if functions and own.tools_variable:
            # Some templates list tools in a user's turn.
            if all(message["role"] == "system" for message in fitted):
                fitted.append({"role": "user", "content": ""})
            usual = (
                {"description": "", "parameters": {"type": "object", "properties": {}}} if is_strict else {}
            )
            variables[own.tools_variable] = [
                {"type": "function", "function": {**function, **usual, **function}} for function in functions
            ]
        elif functions:
            listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
            example = layout.write([("function_name", {"parameter": "value"})]).strip()
            fitted = instruct(fitted, _TOOL_INSTRUCTIONS.format(functions=listing, example=example))
        fitted = _fit_system(fitted, own)
        yield _alternate(fitted) if is_strict else fitted, variables


def add_schema_instructions(messages: Sequence[Message], schema: Mapping[str, Any]) -> list[Message]:
    """Return the messages with an instruction to answer in JSON that fits the schema."""
    return instruct(messages, _SCHEMA_INSTRUCTIONS.format(schema=json.dumps(schema, ensure_ascii=False)))


def instruct(messages: Sequence[Message], instructions: str) -> list[Message]:
    """Return the messages with instructions added to a first system or user turn, or as a new user turn.

    A new system turn would displace the template's default one.
    """
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": _join(first["content"], instructions)}, *rest]
    if first["role"] == "user":
        return [first | {"content": _join(instructions, first["content"])}, *rest]
    return [{"role": "user", "content": instructions}, *messages]


def _join(*texts: str | None) -> str:
    """Join the texts that are not empty, as paragraphs."""
    return "\n\n".join(filter(None, texts))


def _name_results(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Return the messages with function names on tool results, and call ids in the template's format."""
    fitted: list[Message] = []
    calls: dict[str, Message] = {}
    for message in messages:
        if given := message.get("tool_calls"):
            ids = {
                "any": [call["id"] for call in given],
                "short": [_short_id(call["id"]) for call in given],
                "named": [
                    f"functions.{c['function']['name']}:{at}" for at, c in enumerate(given, len(calls))
                ],
            }[traits.ids]
            message = message | {
                "tool_calls": [call | {"id": own} for call, own in zip(given, ids, strict=True)]
            }
            calls |= zip((call["id"] for call in given), message["tool_calls"], strict=True)
        elif message["role"] == "tool" and (call := calls.get(message.get("tool_call_id", ""))):
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        fitted.append(message)
    return fitted


def _short_id(given: str) -> str:
    """Return a call id of nine letters and digits, as Mistral's templates need. Others are hashed."""
    is_fit = len(given) == 9 and given.isascii() and given.isalnum()
    return given if is_fit else sha256(given.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Split each turn with several calls into one for each, followed by that call's own result."""
    fitted: list[Message] = []
    waiting: list[Message] = []
    results: defaultdict[str | None, deque[Message]] = defaultdict(deque)  # Tool results, by their call's id.
    for message in [*messages, {"role": ""}]:
        if message["role"] == "tool" and waiting:
            results[message.get("tool_call_id")].append(message)
            continue
        for turn in waiting:
            own = results[turn["tool_calls"][0]["id"]]
            fitted += [turn, own.popleft()] if own else [turn]
        fitted += chain.from_iterable(results.values())
        waiting.clear()
        results.clear()
        if len(calls := message.get("tool_calls", ())) > 1:
            turns = [message, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            waiting = [turn | {"tool_calls": [call]} for turn, call in zip(turns, calls, strict=True)]
        else:
            fitted.append(message)
    return fitted[:-1]


def _fit_turn(message: Message, traits: Traits, layout: ToolFormat, is_strict: bool) -> Message:
    """Return a message with its tool calls and reasoning in the form that the chat template takes.

    Calls that it cannot render become text in the format `layout`. `is_strict` is for a retry: reasoning is
    dropped where templates may refuse it, and an empty one is added where they may demand it.
    """
    message, calls = dict(message), message.get("tool_calls")
    thought = message.pop("reasoning_content", None)
    if calls and not traits.writes_calls:
        written = layout.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        message["content"] = "\n".join(filter(None, [message["content"], written.strip()]))
        del message["tool_calls"]
    elif calls:
        message["tool_calls"] = [_fit_arguments(call, as_text=traits.arguments_as_text) for call in calls]
        message["content"] = None if traits.null_beside_calls else message["content"]
    must_drop_thought = is_strict and calls and message["content"]
    if thought and traits.reasoning_key and not must_drop_thought:
        return with_reasoning(message, traits.reasoning_key, thought)
    if is_strict:  # Some templates demand this key in every assistant turn.
        return message | {"reasoning_content": ""} if message["role"] == "assistant" else message
    return message | {"reasoning_content": thought} if thought else message


def _fit_arguments(call: Message, *, as_text: bool) -> Message:
    """Return a call with its arguments as JSON text if `as_text`, or else as an object.

    Text, as from a cut-off call, is not parsed: it becomes the object's one member, "arguments".
    """
    given = call["function"]["arguments"]
    if as_text:
        given = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    elif not isinstance(given, dict):
        given = {"arguments": given}
    return call | {"function": call["function"] | {"arguments": given}}


def _results_as_user(messages: list[Message], *, urges: bool) -> list[Message]:
    """Turn each run of tool results into one user message. `urges` appends a request to answer now."""
    fitted: list[Message] = []
    results: list[str] = []
    for message in [*messages, {"role": ""}]:
        if message["role"] == "tool":
            results.append(_RESULT.format(message["content"]))
            continue
        if results:
            fitted.append({"role": "user", "content": "\n".join(results + [_AFTER_RESULTS] * urges)})
        fitted.append(message)
        results = []
    return fitted[:-1]


def _fit_system(messages: list[Message], traits: Traits) -> list[Message]:
    """Merge leading system messages, and turn those that the template cannot take into user text.

    A later one stays in its place, so that the turns before it are still found in the prefix cache.
    """
    if traits.later_system and traits.first_system:
        return messages
    count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    rest = [
        message | {"role": "user"} if message["role"] == "system" else message for message in messages[count:]
    ]
    if not count:
        return rest
    text = _join(*(message["content"] for message in messages[:count]))
    if traits.first_system:
        return [messages[0] | {"content": text}, *rest]
    return instruct(rest, text) if rest else [{"role": "user", "content": text}]


def _alternate(messages: list[Message]) -> list[Message]:
    """Return the messages with roles that alternate, by merging runs of one role and adding filler turns.

    The user speaks first, and the assistant speaks between tool results and the user.
    """
    runs: list[list[Message]] = []  # Each run of messages becomes one turn.
    for message in messages:
        role, before = message["role"], runs[-1][-1] if runs else {"role": "system"}
        are_texts = isinstance(before.get("content"), str) and isinstance(message["content"], str | None)
        if role == before["role"] in ("user", "assistant") and are_texts and "tool_calls" not in before:
            runs[-1].append(message)
            continue
        if before["role"] == "system" and role not in ("system", "user"):
            runs.append([{"role": "user", "content": ""}])
        elif before["role"] == "tool" and role == "user":
            runs.append([{"role": "assistant", "content": "OK."}])
        runs.append([message])
    fitted = list(map(_as_one_turn, runs))
    return [*fitted, {"role": "user", "content": ""}] if fitted[-1]["role"] == "system" else fitted


def _as_one_turn(run: list[Message]) -> Message:
    """Merge consecutive messages of one role into one, with their contents as paragraphs."""
    if len(run) == 1:
        return run[0]
    fields = {key: value for message in run for key, value in message.items()}
    return fields | {"content": _join(*(message["content"] for message in run))}
